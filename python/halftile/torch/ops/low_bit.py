"""Linear layers on integer and 4-bit weights, with the gradients of their inputs."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

from ... import _elementwise, _products
from ..._types import Math
from ..quantized.groups import Groups, as_operand

SLAB = 2**20  # the weights that are decoded at a time


def _across(x: Tensor, w: Groups, bias: Tensor | None, math: Math) -> Tensor:
    """`x @ w`, which sums across the groups. The kernels sum only along them."""
    sums, step = None, max(SLAB // w.columns, 1)
    for start in range(0, w.shape[0], step):
        stop = min(start + step, w.shape[0])
        values = _elementwise.cast(as_operand(*w.narrow(0, start, stop).arguments()), "float32")
        sums = _products.linear(
            x[..., start:stop], values.t(), bias, add=sums, out=sums, out_dtype="float32", math=math
        )
        bias = None
    return cast(Tensor, sums).to(x.dtype)


@torch.library.custom_op("halftile::low_bit_linear", mutates_args=(), device_types="cpu")
def low_bit_linear(
    x: Tensor,
    bias: Tensor | None,
    math: str,
    transposed: bool,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    tensor_scale: Tensor | None,
    format: str,
    columns: int,
    group: int,
) -> Tensor:
    """`x @ w.T + bias`, or `x @ w + bias` if `transposed`. The rest is `Groups.arguments`."""
    if transposed:
        w = Groups(codes, scale, format, 1, columns, group, zero, tensor_scale)
        return _across(x, w, bias, cast(Math, math))
    operand = as_operand(codes, scale, zero, tensor_scale, format, columns, group)
    return _products.linear(x, operand, bias, math=cast(Math, math))


@low_bit_linear.register_fake
def _result(x: Tensor, bias: object, math: str, transposed: bool, *weight: Any) -> Tensor:
    codes, *_, columns, _ = weight
    return x.new_empty((*x.shape[:-1], columns if transposed else codes.shape[0]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.math, ctx.transposed = inputs[2:4]
    ctx.save_for_backward(*inputs[4:8])
    ctx.form = inputs[8:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    for_x, for_bias, *others = ctx.needs_input_grad
    weight = *ctx.saved_tensors, *ctx.form
    return (
        low_bit_linear(grad, None, ctx.math, not ctx.transposed, *weight) if for_x else None,
        grad.reshape(-1, grad.shape[-1]).sum(0) if for_bias else None,
        *[None] * len(others),
    )


low_bit_linear.register_autograd(_backward, setup_context=_remember)
