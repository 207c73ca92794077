"""A direct call for transformers' "sdpa" attention function.

That function's way to the dispatcher copies grouped keys and values wherever there is a mask, and
takes several percent of a small decoder's time. It keeps its name, and still serves every call
but the plain ones of an accelerated module. A function that a program registers is left alone.
"""

from __future__ import annotations

from functools import cache, update_wrapper
from inspect import isfunction
from pkgutil import resolve_name
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from transformers import AttentionInterface
from transformers.integrations import sdpa_attention

from ._dispatch import thread
from ._formulas import home_of
from ._private import STOCK_ATTENTION, is_autocasting, is_observed, uncompiled
from ._routes import needs_gradient
from .ops.attention import attention

STOCK_FUNCTION = sdpa_attention.sdpa_attention_forward
GLOBALS = vars(sdpa_attention)
# What it calls, such as `repeat_kv`. A program may patch those too.
HELPERS = {
    name: GLOBALS[name]
    for name in STOCK_FUNCTION.__code__.co_names
    if isfunction(GLOBALS.get(name))
}


@uncompiled
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    output_attentions: bool = False,
    **_: object,
) -> Tensor | None:
    caller = thread.caller
    if (
        caller is None
        or caller.math is None
        or not (position_bias is None and softcap is None and query.ndim == 4)
        or output_attentions
        or functional.scaled_dot_product_attention is not STOCK_ATTENTION
        or not HELPERS.items() <= GLOBALS.items()
        or not isinstance(module, nn.Module)
        or is_observed(module, query)
        or is_autocasting()
        or (is_grad_enabled() and needs_gradient(query, key, value, attention_mask))
    ):
        return None
    causal = attention_mask is None and query.shape[2] > 1
    causal = causal and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    grouped = module.__dict__.get("num_key_value_groups", 1) > 1
    arguments = query, key, value, attention_mask, dropout, causal
    result = attention(caller.math, *arguments, scale=scaling, enable_gqa=grouped)
    if result is None:
        return None
    caller.ran.add("attention")
    return result.transpose(1, 2).contiguous()


class _Function:
    """Pickles as the function that it wraps, which a plain function cannot."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = None if is_dynamo_compiling() else _attend(*args, **kwargs)
        return STOCK_FUNCTION(*args, **kwargs) if result is None else (result, None)

    def __reduce__(self) -> tuple[object, ...]:
        return resolve_name, (f"{STOCK_FUNCTION.__module__}:{STOCK_FUNCTION.__name__}",)


@cache
def wrap_sdpa_function() -> None:
    current = AttentionInterface()["sdpa"]
    homes = {home_of(function).partition(".")[0] for function in (current, *HELPERS.values())}
    if current is STOCK_FUNCTION and homes == {"transformers"}:
        uncompiled(_Function.__call__, callees_too=False)
        AttentionInterface.register("sdpa", update_wrapper(_Function(), current))
