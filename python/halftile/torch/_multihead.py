"""The work of `nn.MultiheadAttention`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ._attention import attention_with_math
from ._linear import linear
from ._routes import has_kernel


def multihead(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding: Tensor | None,
    mask: Tensor | None,
    is_causal: bool,
) -> Tensor | None:
    """None for a call that is PyTorch's to answer."""
    if not (
        _is_plain_multihead(layer, query, key, value)
        and _masks_fit(layer, query, key, padding, mask, is_causal)
    ):
        return None
    math, projection = layer.halftile_math, layer.out_proj
    q, k, v = _project(layer, query, key, value)
    causal = is_causal and padding is None  # the mask is then only its picture
    added = None if causal else _added_mask(q, padding, mask)
    heads = attention_with_math(math, q, k, v, added, is_causal=causal)
    merged = heads.permute((0, 2, 1, 3) if layer.batch_first else (2, 0, 1, 3)).flatten(2)
    return linear(merged, projection.weight, projection.bias, math)


def _project(layer: Any, query: Tensor, key: Tensor, value: Tensor) -> Iterable[Tensor]:
    """Each as `[batch, heads, tokens, size]`."""
    weight, bias, math = layer.in_proj_weight, layer.in_proj_bias, layer.halftile_math
    batch, tokens = (0, 1) if layer.batch_first else (1, 0)
    if query is key and key is value:
        joint = linear(query, weight, bias, math).unflatten(-1, (3, layer.num_heads, -1))
        return joint.permute(2, batch, 3, tokens, 4).unbind()
    parts = zip((query, key, value), weight.chunk(3), [None] * 3 if bias is None else bias.chunk(3))
    return [
        linear(*part, math).unflatten(-1, (layer.num_heads, -1)).permute(batch, 2, tokens, 3)
        for part in parts
    ]


def _is_plain_multihead(layer: Any, query: Tensor, key: Tensor, value: Tensor) -> bool:
    batch = 0 if layer.batch_first else 1
    return (
        layer.in_proj_weight is not None
        and layer.bias_k is None
        and not (layer.add_zero_attn or (layer.training and layer.dropout))
        and has_kernel(query, key, value, layer.in_proj_weight)
        and query.ndim == key.ndim == 3
        and query.shape[batch] == key.shape[batch]
        and key.shape == value.shape
    )


def _masks_fit(
    layer: Any,
    query: Tensor,
    key: Tensor,
    padding: Tensor | None,
    mask: Tensor | None,
    causal: bool,
) -> bool:
    batch, axis = query.shape[0 if layer.batch_first else 1], 1 if layer.batch_first else 0
    scores = query.shape[axis], key.shape[axis]
    return (
        all(m is None or m.dtype in (torch.bool, query.dtype) for m in (padding, mask))
        and (padding is None or padding.shape == (batch, scores[1]))
        and (
            not causal
            if mask is None
            else mask.shape in (scores, (batch * layer.num_heads, *scores))
        )
    )


def _added_mask(q: Tensor, padding: Tensor | None, mask: Tensor | None) -> Tensor | None:
    """In these two masks, True hides."""
    masks = [] if padding is None else [padding[:, None, None]]
    if mask is not None:
        masks.append(mask if mask.ndim == 2 else mask.unflatten(0, q.shape[:2]))
    added = [torch.where(m, -torch.inf, 0.0) if m.dtype is torch.bool else m for m in masks]
    return sum(added[1:], added[0]) if added else None
