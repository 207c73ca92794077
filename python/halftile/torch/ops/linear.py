"""Linear layers, with their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ... import _products
from ..._scaled import Scaled
from ..._types import Math
from .._dispatch import on_pytorch
from .._private import STOCK_LINEAR, is_profiling
from .._routes import FLOAT_TYPES, are_plain_floats, has_kernel, is_watched, needs_gradient
from ..quantized.blocks import FP8_TYPES, Blocks
from ..quantized.groups import Groups
from ..quantized.storage import Joined, Storage
from ..quantized.tensor import QuantizedTensor
from .amx import FEWEST_ROWS, HAS_AMX, amx_is_faster
from .low_bit import low_bit_linear


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    math: str,
    scale: Tensor | None = None,
    block: Sequence[int] | None = None,
) -> Tensor:
    values = weight if scale is None else Scaled(weight, scale, block)
    return _products.linear(x, values, bias, math=cast(Math, math))


_operator = torch.library.custom_op("halftile::linear", _run, mutates_args=(), device_types="cpu")


@_operator.register_fake
def _result(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, ctx.math, scale, ctx.block = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight, scale)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, scale = ctx.saved_tensors
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    scales = (None, None) if scale is None else (scale.t(), ctx.block[::-1])
    product = _product if has_kernel(grad) else _operator  # the dispatcher unwraps a batch of them
    rows = _rows(grad)
    return (
        product(grad, weight.t(), None, ctx.math, *scales) if for_x else None,
        product(rows.t(), _rows(x).t(), None, ctx.math, None, None) if for_weight else None,
        rows.sum(0) if for_bias else None,
        None,
        None,
        None,
    )


_operator.register_autograd(_backward, setup_context=_remember)


class _Function(torch.autograd.Function):
    """The operator and its gradients, at a third of the dispatcher's cost."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _run(*inputs)
        _remember(ctx, inputs, output)
        return output

    backward = staticmethod(_backward)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """Takes all the operator's arguments, and the cheapest way that serves."""
    if is_watched():
        return _operator(x, weight, bias, *options)
    return (_Function.apply if needs_gradient(x, weight, bias) else _run)(x, weight, bias, *options)


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _fits(x: Tensor, weight_shape: Sequence[int], bias: Tensor | None) -> bool:
    """Whether the shapes are a linear layer's. PyTorch broadcasts or reports the others."""
    shape = x.shape
    return (
        len(shape) > 0
        and len(weight_shape) == 2
        and shape[-1] == weight_shape[1]
        and (bias is None or bias.shape == (weight_shape[0],))
    )


def linear(
    math: Math, x: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False
) -> Tensor | None:
    """`functional.linear` for any weight, which is `[K, N]` if `transposed`."""
    compiling = is_dynamo_compiling()
    if type(weight) is QuantizedTensor:  # isinstance is slow for tensors
        if weight.codes0.itemsize == 1 if compiling else weight.stored.has_codes:
            return _quantized_linear(math, x, weight, weight.dtype, bias, transposed)
        weight = weight.dequantize()
    is_plain = has_kernel(x, weight, bias) if compiling else are_plain_floats((x, weight, bias))
    if not is_plain or weight.ndim != 2:
        return None
    weight = weight.t() if transposed else weight
    if HAS_AMX and x.numel() >= FEWEST_ROWS * weight.shape[1] and _is_for_amx(math, x, weight):
        # Left to go on down, each of its parts would come back.
        return None if compiling else on_pytorch(STOCK_LINEAR, x, weight, bias)
    if compiling or is_profiling():
        fits = _fits(x, weight.shape, bias)
        return _operator(x, weight, bias, math, None, None) if fits else None
    try:  # the library checks shapes faster than Python can
        return _products.linear(x, weight, bias, math=math)
    except ValueError:
        return None


def _is_for_amx(math: Math, x: Tensor, weight: Tensor) -> bool:
    rows = prod(x.shape[:-1])
    return amx_is_faster(math, x, rows, rows * weight.numel())


def autocast_linear(
    math: Math, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False
) -> Tensor | None:
    """`linear`, for a call that autocast has not seen. It would copy a quantized weight."""
    if not torch.is_autocast_enabled("cpu"):
        return linear(math, x, weight, bias, transposed)
    if type(weight) is not QuantizedTensor or weight.codes0.itemsize > 1:
        return None
    if weight.dtype not in FLOAT_TYPES or not has_kernel(x):
        return None
    dtype = torch.get_autocast_dtype("cpu")
    bias = None if bias is None else bias.to(dtype)
    return _quantized_linear(math, x.to(dtype), weight, dtype, bias, transposed)


def _quantized_linear(
    math: Math,
    x: Tensor,
    weight: QuantizedTensor,
    dtype: torch.dtype,
    bias: Tensor | None,
    transposed: bool,
) -> Tensor | None:
    if not has_kernel(x, bias) or x.dtype is not dtype:
        return None
    if not (is_watched() or needs_gradient(x, weight, bias)):
        w = weight.stored.transposed if transposed else weight.stored
        if not isinstance(w, Joined) and (operand := w.operand) is not None:
            try:  # as in `linear`
                return _products.linear(x, operand, bias, math=math)
            except ValueError:
                pass
    if needs_gradient(weight):
        return None
    if not (weight.is_cpu and _fits(x, weight.shape[::-1] if transposed else weight.shape, bias)):
        return None
    return stored_linear(math, x, _storage(weight), bias, transposed)


def _storage(weight: QuantizedTensor) -> Storage:
    """`weight.stored`, into which torch.compile cannot see."""
    form: Any = weight.form
    if form is None:
        return weight.stored
    if weight.codes0.dtype in FP8_TYPES:
        return Blocks(weight.codes0, weight.scale0, *form)
    others: Any = *form, weight.zero0, weight.tensor_scale0
    return Groups(weight.codes0, weight.scale0, *others)


def stored_linear(
    math: Math, x: Tensor, w: Storage, bias: Tensor | None, transposed: bool
) -> Tensor:
    """For operands that halftile has a kernel for."""
    if isinstance(w, Joined):
        if w.axis != transposed:
            values = w.values().to(x.dtype)
            return _product(x, values.t() if transposed else values, bias, math, None, None)
        biases = [None] * len(w.parts) if bias is None else bias.tensor_split(w.starts[1:-1])
        results = [stored_linear(math, x, *pair, transposed) for pair in zip(w.parts, biases)]
        return torch.cat(results, -1)
    if not (is_watched() or needs_gradient(x, bias)):
        rows: Any = w.transposed if transposed else w
        if rows.operand is not None:
            return _products.linear(x, rows.operand, bias, math=math)
    w = w.transpose(0, 1) if transposed else w
    if isinstance(w, Groups):
        return low_bit_linear(x, bias, math, not w.is_by_rows, *w.arguments())
    assert isinstance(w, Blocks)
    return _product(x, w.codes, bias, math, w.scale, w.block)
