"""Attention, with PyTorch's signature and meaning."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from .. import _attention
from .._types import Math
from ._routes import has_kernel, is_plain, needs_gradient, register
from .quantized.storage import Sizes

# Bound now, so that ours may be put in its place.
TORCH_ATTENTION = functional.scaled_dot_product_attention
MAX_HEAD_SIZE = 1024
LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def _interleaved_result(q: Tensor, v: Tensor) -> Tensor | None:
    """Where the query's heads lie within its tokens, so do the result's: merging them is a view."""
    if q.is_contiguous() or q.ndim != 4 or q.stride(1) >= q.stride(2):
        return None
    (batch, heads, tokens, _), size = q.shape, v.shape[3]
    strides = tokens * heads * size, size, heads * size, 1
    return q.new_empty_strided((batch, heads, tokens, size), strides)


def _result(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    interleaved = _interleaved_result(q, v)
    return q.new_empty((*q.shape[:-1], v.shape[-1])) if interleaved is None else interleaved


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    math: str,
) -> Tensor:
    return _attention.attention(
        q,
        k,
        v,
        mask=mask,
        causal=causal,
        q_offset=0,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        math=cast(Math, math),
        out=_interleaved_result(q, v),
    )


# For a call that `can_attend` allows.
attend = register("attention", _attend, _result)


def _shapes_fit(q: Sizes, k: Sizes, v: Sizes, grouped: bool) -> bool:
    """Plain tuples, since a torch.Size is slow to slice."""
    rank = len(q)
    return (
        2 + grouped <= rank == len(k)
        and 0 not in q + k + v
        and q[:-3] == k[:-3]
        and k[:-1] == v[:-1]
        and q[-1] == k[-1] <= MAX_HEAD_SIZE >= v[-1]
        and (rank == 2 or (q[-3] % k[-3] == 0 if grouped else q[-3] == k[-3]))
    )


def _mask_fits(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    scores = (*q.shape[:-1], k.shape[-2])
    return (
        is_plain(mask)
        and mask.dtype in (torch.bool, torch.float32, q.dtype)
        and 2 <= mask.ndim <= len(scores)
        and all(size == 1 or size == full for size, full in zip(mask.shape[::-1], scores[::-1]))
    )


def can_attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, grouped: bool
) -> bool:
    """Whether halftile has a kernel for the call. PyTorch computes or refuses the others."""
    return (
        has_kernel(q, k, v)
        and not needs_gradient(q, k, v, mask)
        and _shapes_fit(tuple(q.shape), tuple(k.shape), tuple(v.shape), grouped)
        and (mask is None or _mask_fits(mask, q, k))
        and (scale is None or (isinstance(scale, float | int) and abs(scale) <= LARGEST_FLOAT32))
    )


def attention_with_math(
    math: Math,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if (
        dropout_p == 0
        and (attn_mask is None or not is_causal)
        and can_attend(query, key, value, attn_mask, scale, enable_gqa)
    ):
        return attend(query, key, value, attn_mask, is_causal, scale, None, None, math)
    return TORCH_ATTENTION(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on halftile.

    PyTorch gets the calls that halftile has no kernel for: those with dropout or gradients, under
    autocast, on other devices, in float64, or on nested tensors and subclasses.

    >>> import torch, halftile.torch as htt
    >>> q, v = torch.zeros(2, 1), torch.tensor([[2.0], [6.0]])
    >>> htt.scaled_dot_product_attention(q, q, v, is_causal=True).tolist()
    [[2.0], [4.0]]
    """
    return attention_with_math(
        "default",
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )
