"""Linear layers, with their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from .. import _products
from .._scaled import Scaled
from .._types import Math
from ._frozen import Fp8Tensor
from ._routes import (
    FLOAT_TYPES,
    MAX_RANK,
    PLAIN_CLASSES,
    has_kernel,
    is_bare,
    is_watched,
    needs_gradient,
)
from ._storage import Blocks, Joined, Storage


@torch.library.custom_op("halftile::linear", mutates_args=(), device_types="cpu")
def _operator(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    math: str,
    scale: Tensor | None = None,
    block: Sequence[int] | None = None,
) -> Tensor:
    values = weight if scale is None else Scaled(weight, scale, block)
    return _direct(x, values, bias, cast(Math, math))


@_operator.register_fake
def _result(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, ctx.math, scale, ctx.block = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight, scale)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, scale = ctx.saved_tensors
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    scales = () if scale is None else (scale.t(), ctx.block[::-1])
    rows = _rows(grad)
    return (
        _operator(grad, weight.t(), None, ctx.math, *scales) if for_x else None,
        _operator(rows.t(), _rows(x).t(), None, ctx.math) if for_weight else None,
        rows.sum(0) if for_bias else None,
        None,
        None,
        None,
    )


_operator.register_autograd(_backward, setup_context=_remember)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _fits(x: Tensor, weight_shape: Sequence[int], bias: Tensor | None) -> bool:
    """Whether the shapes are a linear layer's. PyTorch broadcasts or reports the others."""
    shape = x.shape
    return (
        0 < len(shape) <= MAX_RANK
        and len(weight_shape) == 2
        and shape[-1] == weight_shape[1]
        and (bias is None or bias.shape == (weight_shape[0],))
    )


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, math: Math, transposed: bool = False
) -> Tensor:
    """`functional.linear` for any weight, which is `[K, N]` if `transposed`."""
    if (
        is_bare(x)
        and weight.dtype is (dtype := x.dtype)
        and (bias is None or (type(bias) in PLAIN_CLASSES and bias.dtype is dtype))
    ):
        try:  # the library's checks are the cheapest, and what they refuse goes the long way
            if type(weight) in PLAIN_CLASSES:
                return _direct(x, weight.t() if transposed else weight, bias, math)
            if (
                type(weight) is Fp8Tensor
                and type(w := weight.stored) is Blocks
                and not (weight.requires_grad and torch.is_grad_enabled())
            ):
                return _direct(x, w.scaled_transposed if transposed else w.scaled, bias, math)
        except (TypeError, ValueError):
            pass
    if isinstance(weight, Fp8Tensor):
        if not needs_gradient(weight):
            return _quantized_linear(x, weight, weight.dtype, bias, math, transposed)
        weight = weight.dequantize()
    weight = weight.t() if transposed else weight
    if has_kernel(x, weight, bias) and _fits(x, weight.shape, bias):
        return _operator(x, weight, bias, math)
    return functional.linear(x, weight, bias)


def _direct(x: Tensor, weight: Tensor | Scaled[Tensor], bias: Tensor | None, math: Math) -> Tensor:
    return _products.linear(x, weight, bias, math=math)


def _quantized_linear(
    x: Tensor,
    weight: Fp8Tensor,
    dtype: torch.dtype,
    bias: Tensor | None,
    math: Math,
    transposed: bool,
) -> Tensor:
    if torch.is_autocast_enabled("cpu") and x.is_cpu and x.dtype in FLOAT_TYPES:
        dtype = torch.get_autocast_dtype("cpu")
        with torch.autocast("cpu", enabled=False):
            bias = None if bias is None else bias.to(dtype)
            return _quantized_linear(x.to(dtype), weight, dtype, bias, math, transposed)
    shape = weight.shape[::-1] if transposed else weight.shape
    if not (has_kernel(x, bias) and x.dtype is dtype and weight.is_cpu and _fits(x, shape, bias)):
        values = weight.dequantize().to(dtype)
        return functional.linear(x, values.t() if transposed else values, bias)
    if weight.block is None:
        return stored_linear(x, weight.stored, bias, math, transposed)
    # torch.compile cannot see into `stored`.
    return stored_linear(
        x, Blocks(weight.codes0, weight.scale0, weight.block), bias, math, transposed
    )


def stored_linear(
    x: Tensor, w: Storage, bias: Tensor | None, math: Math, transposed: bool
) -> Tensor:
    """For operands that halftile has a kernel for."""
    if isinstance(w, Joined):
        if w.axis != transposed:
            return linear(x, w.values().to(x.dtype), bias, math, transposed)
        biases = [None] * len(w.parts) if bias is None else bias.tensor_split(w.starts[1:-1])
        results = [stored_linear(x, *pair, math, transposed) for pair in zip(w.parts, biases)]
        return torch.cat(results, -1)
    if is_watched() or needs_gradient(x, bias):
        w = w.transpose(0, 1) if transposed else w
        return _operator(x, w.codes, bias, math, w.scale, w.block)
    return _direct(x, w.scaled_transposed if transposed else w.scaled, bias, math)
