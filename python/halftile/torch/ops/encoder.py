"""The fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` infer with.

`nn.TransformerEncoder` gives them a padded batch as a nested tensor. Its sequences are laid end to
end here, so that only attention has to tell them apart.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._types import Math
from .._dispatch import as_part
from .._private import STOCK_ATTENTION, STOCK_LINEAR
from .._routes import has_kernel

aten = torch.ops.aten  # a program's patches reach neither these nor PyTorch's fused operators

PADDING_MASK, FULL_MASK = 1, 2  # PyTorch's `mask_type`: [batch, keys], or one for each score


def _self_attention(
    x: Tensor, lengths: list[int] | None, heads: int, weights: Any, seen: Tensor | None
) -> Tensor:
    def attend(joint: Tensor) -> Tensor:
        q, k, v = joint.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        return STOCK_ATTENTION(q, k, v, seen).transpose(1, 2).flatten(2)

    joint = STOCK_LINEAR(x, *weights[:2])
    merged = torch.cat([*map(attend, joint.split(lengths, 1))], 1) if lengths else attend(joint)
    return STOCK_LINEAR(merged, *weights[2:])


def _fits(x: Tensor, width: int, weight: Tensor) -> bool:
    return x.size(-1) == width and x.dtype is weight.dtype


def _on_batch(
    run: Callable[[Tensor, list[int] | None, Tensor | None], Tensor],
    x: Tensor,
    heads: int,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor | None:
    """Gives `run` a dense batch, the lengths of any sequences joined in it, and what is seen."""
    if x.ndim != 3 or not x.numel():
        return None
    if x.is_nested:
        sequences = x.unbind()
        if mask is not None or not has_kernel(*sequences):
            return None
        lengths = [len(sequence) for sequence in sequences]
        rows = run(torch.cat(sequences)[None], lengths, None)[0]
        return torch.nested.as_nested_tensor(list(rows.split(lengths)))
    if not has_kernel(x):
        return None
    if mask is None:
        return run(x, None, None)
    batch, tokens, _ = x.shape
    shapes = (PADDING_MASK, (batch, tokens)), (FULL_MASK, (batch, heads, tokens, tokens))
    if (mask_type, mask.shape) not in shapes:
        return None
    seen = mask.logical_not()
    if not seen.any(-1).all():  # these operators give NaN for such a row, and attention gives zero
        return None
    return run(x, None, seen[:, None, None] if mask_type == PADDING_MASK else seen)


def multihead_attention(
    math: Math,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, None] | None:
    if need_weights or not query is key is value or not _fits(query, width, qkv_weight):
        return None

    def run(x: Tensor, lengths: list[int] | None, seen: Tensor | None) -> Tensor:
        weights = qkv_weight, qkv_bias, out_weight, out_bias
        return _self_attention(x, lengths, heads, weights, seen)

    out = _on_batch(run, query, heads, mask, mask_type)
    return None if out is None else (out, None)


def encoder_layer(
    math: Math, source: Tensor, width: int, heads: int, *arguments: Any
) -> Tensor | None:
    attention_weights, (use_gelu, norm_first, eps) = arguments[:4], arguments[4:7]
    first_norm, second_norm, up, down = (arguments[at : at + 2] for at in range(7, 15, 2))
    mask, mask_type = (*arguments[15:], None, None)[:2]
    activation = aten.gelu.default if use_gelu else aten.relu_.default

    def with_residual(x: Tensor, block: Callable[[Tensor], Tensor], norm: Any) -> Tensor:
        def normalize(x: Tensor) -> Tensor:
            return aten.layer_norm.default(x, (width,), norm[0], norm[1], eps)

        if norm_first:
            return block(normalize(x)).add_(x)
        return normalize(block(x).add_(x))

    def feed_forward(x: Tensor) -> Tensor:
        hidden = as_part("activation", activation, as_part("linear1", STOCK_LINEAR, x, *up))
        return as_part("linear2", STOCK_LINEAR, hidden, *down)

    def run(x: Tensor, lengths: list[int] | None, seen: Tensor | None) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            return as_part("self_attn", _self_attention, x, lengths, heads, attention_weights, seen)

        return with_residual(with_residual(x, attend, first_norm), feed_forward, second_norm)

    fits = _fits(source, width, attention_weights[0])
    return _on_batch(run, source, heads, mask, mask_type) if fits else None
