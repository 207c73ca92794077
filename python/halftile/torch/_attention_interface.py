"""halftile as one of transformers' attention functions."""

from __future__ import annotations

import inspect
import re
import sys
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from ._attention import attend, can_attend
from ._layers import Layer
from ._routes import needs_gradient

# Ours, for each stock implementation. It takes the same masks, and hands back what it cannot do.
NAMES = {"sdpa": "halftile", "eager": "halftile_eager"}
HONOURED = {"sliding_window", "position_bias", "s_aux", "softcap", "is_causal"}


class Attention(Layer):
    halftile_kind = "attention"
    halftile_unknown_options: tuple[str, ...]  # those that only the model's eager function knows

    def halftile_obstacle(self: Any) -> str | None:
        current = self.config._attn_implementation
        return None if current in NAMES.values() else _other_implementation(current)


def _other_implementation(name: str | None) -> str:
    return f"its attention implementation is {name!r}"


def _eager_function(module: nn.Module) -> Any:
    return sys.modules[type(module).forward.__module__].eager_attention_forward


def _with_window(mask: Tensor | None, window: int, q: Tensor, k: Tensor, causal: bool) -> Any:
    """transformers puts the window in any mask that it makes."""
    queries, keys = q.shape[2], k.shape[2]
    if mask is not None or keys <= window:
        return mask
    first = 0 if causal else keys - queries
    positions = torch.arange(first, first + queries, device=q.device)
    distance = positions[:, None] - torch.arange(keys, device=q.device)
    return (distance < window) & (distance >= 0 if causal else distance > -window)


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype is torch.bool else bias + mask


def _attend(
    module: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    options: dict[str, Any],
) -> Tensor | None:
    """None where halftile has no kernel."""
    window, bias = options.get("sliding_window"), options.get("position_bias")
    sinks, softcap = options.get("s_aux"), options.get("softcap")
    if not can_attend(q, k, v, mask, scale, grouped=True):
        return None
    if window is not None:
        mask = _with_window(mask, window, q, k, causal)
    if bias is not None:
        if not can_attend(q, k, v, bias, scale, grouped=True):
            return None
        mask = _with_bias(mask, bias)
    if sinks is not None and (sinks.shape != q.shape[1:2] or needs_gradient(sinks)):
        return None
    return attend(q, k, v, mask, causal, scale, softcap, sinks, module.halftile_math)


def _forward(
    is_eager: bool,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> Any:
    if (
        isinstance(module, Attention)
        and not dropout
        and not (is_eager and _wants_eager(module, options))
    ):
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        causal = bool(causal and not is_eager and attention_mask is None and query.shape[2] > 1)
        out = _attend(module, query, key, value, attention_mask, scaling, causal, options)
        if out is not None:
            return out.transpose(1, 2).contiguous(), None
    stock = _eager_function(module) if is_eager else sdpa_attention_forward
    if scaling is not None:
        options["scaling"] = scaling
    return stock(module, query, key, value, attention_mask, dropout=dropout, **options)


def _wants_eager(module: Any, options: dict[str, Any]) -> bool:
    return (
        options.get("output_attentions")
        or getattr(module.config, "output_attentions", False)
        or any(options.get(name) is not None for name in module.halftile_unknown_options)
    )


for _stock, _mask in (("sdpa", sdpa_mask), ("eager", eager_mask)):
    AttentionInterface.register(NAMES[_stock], partial(_forward, _stock == "eager"))
    AttentionMaskInterface.register(NAMES[_stock], _mask)


@cache
def _source(module_name: str) -> str:
    try:
        return inspect.getsource(sys.modules[module_name])
    except (OSError, TypeError):
        return ""


def obstacle(module: Any, names: frozenset[str]) -> str | None:
    """Why a module that takes its attention from the interface must keep the function it has."""
    current = getattr(getattr(module, "config", None), "_attn_implementation", None)
    stock = {ours: theirs for theirs, ours in NAMES.items()}.get(str(current), current)
    if stock not in NAMES:
        return _other_implementation(current)
    home = type(module).forward.__module__
    if re.search(rf'_attn_implementation (==|!=|in|not in) .*"{stock}"', _source(home)):
        return f"the model has code of its own for {stock!r} attention"
    if stock == "eager" and not ("eager_attention_forward" in names and _allows_backends(home)):
        return "the model supports only its own eager attention"
    return None


def _allows_backends(module_name: str) -> bool:
    return any(
        model._supports_sdpa or model._supports_attention_backend
        for model in vars(sys.modules[module_name]).values()
        if isinstance(model, type) and issubclass(model, PreTrainedModel)
    )


def switch_attention(module: Any) -> None:
    config = module.config
    if config._attn_implementation in NAMES:  # the public setter would reach other configs too
        config._attn_implementation_internal = NAMES[config._attn_implementation]
    module.halftile_unknown_options = ()
    if config._attn_implementation == NAMES["eager"]:
        code = inspect.unwrap(_eager_function(module)).__code__
        read = (*code.co_varnames[5 : code.co_argcount + code.co_kwonlyargcount], *code.co_consts)
        module.halftile_unknown_options = tuple(
            name
            for name in read
            if isinstance(name, str) and name.isidentifier() and name not in HONOURED
        )
