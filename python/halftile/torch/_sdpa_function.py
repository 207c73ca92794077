"""Direct calls for transformers' "sdpa" attention function, and for its stand-in in batching.

The first one's way to the dispatcher copies grouped keys and values wherever there is a mask, and
takes several percent of a small decoder's time. A model that cannot use it, such as Gemma 2 or
GPT-OSS, has "paged|eager" while it runs a continuous batch.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.nn import functional

from ._batching import attend, batching, follow_batching
from ._deferred import computed
from ._dispatch import IN_BATCHES
from ._formulas import home_of
from ._private import STOCK_ATTENTION, STOCK_MATMUL, is_autocasting, is_observed, uncompiled
from ._registry import offer
from ._routes import needs_gradient
from .ops.attention import attention


@uncompiled
def _sdpa(
    stock: Any,
    caller: Any,
    /,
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
) -> tuple[Tensor, None] | None:
    if (
        not (position_bias is None and softcap is None and query.ndim == 4)
        or output_attentions
        or functional.scaled_dot_product_attention is not STOCK_ATTENTION
        or not isinstance(module, nn.Module)
    ):
        return None
    repeats = module.__dict__.get("num_key_value_groups", 1)
    if batching.step is not None and dropout == 0:
        result = attend(caller.math, query, key, value, attention_mask, scaling, repeats)
        if result is not None:
            caller.ran.add("attention")
            return result, None
        key, value = computed(key), computed(value)
    if (
        is_observed(module, query)
        or is_autocasting()
        or (is_grad_enabled() and needs_gradient(query, key, value, attention_mask))
    ):
        return None
    causal = attention_mask is None and query.shape[2] > 1
    causal = causal and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    arguments = query, key, value, attention_mask, dropout, causal
    result = attention(caller.math, *arguments, scale=scaling, enable_gqa=repeats > 1)
    if result is None:
        return None
    caller.ran.add("attention")
    return result.transpose(1, 2).contiguous(), None


@cache
def _ignores_softcap(stock: Any) -> bool:
    """transformers' does, and its tokens are the ones to give. A later release may not."""
    x = torch.eye(2, dtype=torch.float32).view(1, 1, 2, 2)
    capped, plain = (stock(None, x, x, x, None, 1.0, softcap=cap)[0] for cap in (0.1, None))
    return capped.equal(plain)


@uncompiled
def _paged_eager(
    stock: Any,
    caller: Any,
    /,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    **options: Any,
) -> tuple[Tensor, Tensor] | None:
    step = batching.step
    if (
        step is None
        or attention_mask is None
        or scaling is None
        or options.get("dropout")
        or options.get("position_bias") is not None
        or options.get("output_attentions")
        or torch.matmul is not STOCK_MATMUL
        or home_of(functional.softmax) != functional.__name__
        or not isinstance(module, nn.Module)
        or is_observed(module, query)  # a hook would be given the weights
        or not (options.get("softcap") is None or _ignores_softcap(stock))
    ):
        return None
    repeats, sinks = getattr(module, "num_key_value_groups", 1), getattr(module, "sinks", None)
    result = attend(caller.math, query, key, value, attention_mask, scaling, repeats, sinks)
    if result is None:
        return None
    caller.ran.add(IN_BATCHES)

    def weights() -> Tensor:
        arguments = module, query, computed(key), computed(value), attention_mask, scaling
        return stock(*arguments, **options)[1]

    return result, step.defer(weights, query, (*query.shape[:3], attention_mask.shape[3]))


def wrap_attention_functions() -> None:
    offer("sdpa", _sdpa)
    offer("paged|eager", _paged_eager)
    follow_batching()
