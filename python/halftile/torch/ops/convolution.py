"""Convolution in PyTorch's order of axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from ... import _products
from ..._types import Math
from .._routes import has_kernel, register
from .amx import HAS_AMX, amx_is_faster

CHANNELS_LAST = (0, 2, 3, 1)


def _result_shape(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> tuple[int, int, int, int]:
    """`padding` is as `functional.pad` takes it."""
    (batch, _, height, width), (filters, _, rows, columns) = x.shape, weight.shape
    left, right, top, bottom = padding
    down = (top + height + bottom - dilation[0] * (rows - 1) - 1) // stride[0] + 1
    across = (left + width + right - dilation[1] * (columns - 1) - 1) // stride[1] + 1
    return batch, filters, down, across


def _result(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    channels_last: bool,
    math: str,
) -> Tensor:
    _, filters, down, across = shape = _result_shape(x, weight, stride, padding, dilation)
    inner = (1, across * filters, filters) if channels_last else (down * across, across, 1)
    return x.new_empty_strided(shape, (filters * down * across, *inner))


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    channels_last: bool,
    math: str,
) -> Tensor:
    out = _result(x, weight, bias, stride, padding, dilation, groups, channels_last, math)
    _products.conv2d(
        x.permute(CHANNELS_LAST),
        weight.permute(CHANNELS_LAST),
        bias,
        stride=stride,
        padding=(padding[2:], padding[:2]),
        dilation=dilation,
        groups=groups,
        math=cast(Math, math),
        out=out.permute(CHANNELS_LAST),
    )
    return out


_operator = register("convolution", _convolve, _result)


def _is_channels_last(tensor: Tensor) -> bool:
    """PyTorch's test: the strides grow from channels to columns, rows and batch, with any gaps."""
    shape, strides = tensor.shape, tensor.stride()
    least = strides[1]
    for axis in 1, 3, 2, 0:
        if not 0 < least <= strides[axis] or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def _for_two_axes(values: Sequence[int], is_line: bool, neutral: int) -> tuple[int, int]:
    """One value stands for all axes. A line is an image of one row."""
    return (neutral if is_line else values[0]), values[-1]


def convolution(
    math: Math,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor | None:
    rank = x.ndim
    if (
        transposed
        or not has_kernel(x, weight, bias)
        or not 3 <= rank == weight.ndim <= 4
        or not {len(stride), len(padding), len(dilation)} <= {1, rank - 2}
        or min(*stride, *dilation, groups, *x.shape, *weight.shape) < 1
        or min(padding) < 0
    ):
        return None
    if is_line := rank == 3:
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
    stride, dilation = _for_two_axes(stride, is_line, 1), _for_two_axes(dilation, is_line, 1)
    down, across = _for_two_axes(padding, is_line, 0)
    padding = across, across, down, down
    batch, filters, height, width = _result_shape(x, weight, stride, padding, dilation)
    if (
        min(height, width) < 1
        or x.shape[1] != weight.shape[1] * groups
        or filters % groups
        or (bias is not None and bias.shape != (filters,))
    ):
        return None
    rows = batch * height * width
    if HAS_AMX and groups == 1 and amx_is_faster(math, x, rows, rows * weight.numel()):
        return None
    # PyTorch makes a line contiguous first.
    channels_last = _is_channels_last(weight) or (not is_line and _is_channels_last(x))
    out = _operator(x, weight, bias, stride, padding, dilation, groups, channels_last, math)
    return out.squeeze(2) if is_line else out
