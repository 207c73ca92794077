"""Attention, with PyTorch's signature and meaning."""

from __future__ import annotations

from contextlib import nullcontext
from typing import cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.profiler import record_function

from ... import _attention
from ..._types import Math
from .._private import STOCK_ATTENTION, count_dispatch_modes
from .._routes import has_kernel, is_plain, is_transformed, is_watched, needs_gradient, register
from .amx import HAS_AMX, amx_is_faster

MAX_HEAD_SIZE = 1024
AMX_QUERIES = 128
LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def _strided_result(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor | None:
    """PyTorch's flash kernel lays its result out as the query. None stands for contiguous."""
    is_flash = (
        not q.is_contiguous()
        and q.ndim == 4
        and q.shape[3] == v.shape[3]
        and q.stride(3) == k.stride(3) == v.stride(3) == 1
        and (mask is None or mask.ndim != 3)
        and torch.backends.cuda.flash_sdp_enabled()  # the CPU heeds it too
    )
    return torch.empty_like(q) if is_flash else None


def _result(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: object) -> Tensor:
    strided = _strided_result(q, k, v, mask)
    return q.new_empty((*q.shape[:-1], v.shape[-1])) if strided is None else strided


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
        out=_strided_result(q, k, v, mask),
    )


# For a call that `can_attend` allows.
attend = register("attention", _attend, _result)


def _shapes_fit(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> bool:
    rank = q.ndim
    if not 2 + grouped <= rank == k.ndim == v.ndim:
        return False
    (*q_lead, queries, size), (*k_lead, keys, key_size) = q.shape, k.shape
    *v_lead, values, value_size = v.shape
    return (
        k_lead == v_lead
        and 0 < keys == values
        and 0 < size == key_size <= MAX_HEAD_SIZE >= value_size > 0
        and queries > 0
        and 0 not in q_lead + k_lead
        and (
            q_lead == k_lead
            or (grouped and q_lead[:-1] == k_lead[:-1] and q_lead[-1] % k_lead[-1] == 0)
        )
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
        and _shapes_fit(q, k, v, grouped)
        and (mask is None or _mask_fits(mask, q, k))
        and (scale is None or (isinstance(scale, float | int) and abs(scale) <= LARGEST_FLOAT32))
    )


def _is_for_amx(math: Math, q: Tensor, k: Tensor) -> bool:
    """On narrower heads the softmax is most of the work."""
    return (
        HAS_AMX
        and (shape := q.shape)[-2] >= AMX_QUERIES
        and shape[-1] > 64
        and amx_is_faster(math, q, shape[-2], q.numel() * k.shape[-2])
    )


def attention(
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
) -> Tensor | None:
    if (
        dropout_p == 0
        and (attn_mask is None or not is_causal)
        and can_attend(query, key, value, attn_mask, scale, enable_gqa)
        and not _is_for_amx(math, query, key)
    ):
        return attend(query, key, value, attn_mask, is_causal, scale, None, None, math)
    return None


def flash_attention(
    math: Math,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor] | None:
    """What attention becomes in a compiled graph, or with gradients. They need each row's lse."""
    if dropout_p or q.ndim != 4 or not can_attend(q, k, v, attn_mask, scale, grouped=True):
        return None
    if _is_for_amx(math, q, k):
        return None
    with record_function("halftile::attention") if is_watched() else nullcontext():
        out, lse = _attention.attention(
            q,
            k,
            v,
            mask=attn_mask,
            causal=is_causal,
            q_offset=0,
            scale=scale,
            math=math,
            out=_result(q, k, v, attn_mask),
            return_lse=True,
        )
    batch, heads, tokens = lse.shape
    theirs = lse.new_empty((batch, tokens, heads)).transpose(1, 2)
    # For a row that sees no key, PyTorch's backward pass expects zero.
    return out, theirs.copy_(lse.masked_fill_(lse.isneginf(), 0))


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
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    if not (
        needs_gradient(*arguments)
        or is_transformed()
        or torch.is_autocast_enabled("cpu")
        or (not is_dynamo_compiling() and count_dispatch_modes())
    ):
        result = attention("default", *arguments, scale=scale, enable_gqa=enable_gqa)
        if result is not None:
            return result
    return STOCK_ATTENTION(*arguments, scale=scale, enable_gqa=enable_gqa)
