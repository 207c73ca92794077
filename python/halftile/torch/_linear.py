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
from ._routes import MAX_RANK, has_kernel, is_watched, needs_gradient


@torch.library.custom_op("halftile::linear", mutates_args=(), device_types="cpu")
def linear_operator(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    math: str,
    scale: Tensor | None = None,
    block: Sequence[int] | None = None,
) -> Tensor:
    values = weight if scale is None else Scaled(weight, scale, block)
    return _products.linear(x, values, bias, math=cast(Math, math))


@linear_operator.register_fake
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
        linear_operator(grad, weight.t(), None, ctx.math, *scales) if for_x else None,
        linear_operator(rows.t(), _rows(x).t(), None, ctx.math) if for_weight else None,
        rows.sum(0) if for_bias else None,
        None,
        None,
        None,
    )


linear_operator.register_autograd(_backward, setup_context=_remember)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


def fits(x: Tensor, weight_shape: Sequence[int], bias: Tensor | None) -> bool:
    """Whether the shapes are a linear layer's. PyTorch broadcasts or reports the others."""
    shape = x.shape
    return (
        0 < len(shape) <= MAX_RANK
        and len(weight_shape) == 2
        and shape[-1] == weight_shape[1]
        and (bias is None or bias.shape == (weight_shape[0],))
    )


def dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None, math: Math) -> Tensor:
    """`torch.nn.functional.linear`."""
    if not (has_kernel(x, weight, bias) and fits(x, weight.shape, bias)):
        return functional.linear(x, weight, bias)
    if is_watched() or needs_gradient(x, weight, bias):
        return cast(Tensor, linear_operator(x, weight, bias, math))
    return _products.linear(x, weight, bias, math=math)
