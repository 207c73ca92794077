"""Convolution in PyTorch's order of axes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeAlias, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ... import _products
from ..._types import Math
from .._routes import has_kernel, is_watched, register
from .amx import HAS_AMX, amx_is_faster

Sizes: TypeAlias = Sequence[int]

CHANNELS_LAST = (0, 2, 3, 1)


class Geometry(NamedTuple):
    """The operator's arguments between its tensors and `math`."""

    stride: Sizes
    padding: Sizes  # as `functional.pad` takes it
    dilation: Sizes
    groups: int
    channels_last: bool  # of the result


def _layout(x: Sizes, weight: Sizes, geometry: Geometry) -> tuple[Sizes, Sizes]:
    """The result's shape and strides."""
    (batch, _, height, width), (filters, _, rows, columns) = x, weight
    stride, (left, right, top, bottom), dilation, _, channels_last = geometry
    down = (top + height + bottom - dilation[0] * (rows - 1) - 1) // stride[0] + 1
    across = (left + width + right - dilation[1] * (columns - 1) - 1) // stride[1] + 1
    inner = (1, across * filters, filters) if channels_last else (down * across, across, 1)
    return (batch, filters, down, across), (filters * down * across, *inner)


def _result(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    return x.new_empty_strided(*_layout(x.shape, weight.shape, Geometry(*options[:-1])))


def _fill(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, math: str
) -> Tensor:
    stride, padding, dilation, groups, _ = geometry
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
    geometry = Geometry(stride, padding, dilation, groups, channels_last)
    return _fill(_result(x, weight, bias, *geometry, math), x, weight, bias, geometry, math)


_operator = register("convolution", _convolve, _result)


def _is_channels_last(shape: Sizes, strides: Sizes) -> bool:
    """PyTorch's test: the strides grow from channels to columns, rows and batch, with any gaps."""
    least = strides[1]
    for axis in 1, 3, 2, 0:
        if not 0 < least <= strides[axis] or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def _plan(
    is_line: bool,
    shapes: tuple[Sizes, Sizes],
    strides: tuple[Sizes, Sizes],
    options: tuple[Sizes, Sizes, Sizes],
    groups: int,
) -> tuple[Geometry, tuple[Sizes, Sizes]] | None:
    """None for sizes that are empty or wrong. A line comes as an image of one row."""
    (x, weight), (stride, padding, dilation) = shapes, options
    if (
        not all(len(values) in (1, 2 - is_line) for values in options)
        or min(*stride, *dilation, groups, *x, *weight) < 1
        or min(padding) < 0
        or x[1] != weight[1] * groups
        or weight[0] % groups
    ):
        return None
    stride, dilation = ((1 if is_line else each[0], each[-1]) for each in (stride, dilation))
    down, across = 0 if is_line else padding[0], padding[-1]
    channels_last = _is_channels_last(x, strides[0]) or _is_channels_last(weight, strides[1])
    geometry = Geometry(stride, (across, across, down, down), dilation, groups, channels_last)
    layout = _layout(x, weight, geometry)
    return (geometry, layout) if min(layout[0]) > 0 else None


_remembered_plan = lru_cache(1024)(_plan)


def are_integers(*options: object) -> bool:
    """For those that PyTorch has not parsed. It refuses 1.0, which a cache would take for 1."""
    return {*map(type, options)} == {int}


def convolution(
    math: Math,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor | None:
    if transposed or not has_kernel(x, weight, bias) or not 3 <= x.ndim == weight.ndim <= 4:
        return None
    is_line, decides_layout = x.ndim == 3, x
    if is_line:  # PyTorch makes it contiguous first, which may leave odd strides on axes of one
        decides_layout = (x if x.is_contiguous() else x.new_empty(x.shape)).unsqueeze(2)
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
    sizes, options = weight.shape, (tuple(stride), tuple(padding), tuple(dilation))
    plan = (_plan if is_dynamo_compiling() else _remembered_plan)(
        is_line, (x.shape, sizes), (decides_layout.stride(), weight.stride()), options, groups
    )
    if plan is None or (bias is not None and bias.shape != (sizes[0],)):
        return None
    geometry, layout = plan
    if HAS_AMX and sizes[1] > 1:  # a depthwise convolution has no use for the units
        rows = prod(layout[0]) // sizes[0]
        if amx_is_faster(math, x, rows, rows * prod(sizes)):
            return None
    if is_watched():
        out = _operator(x, weight, bias, *geometry, math)
    else:
        out = _fill(x.new_empty_strided(*layout), x, weight, bias, geometry, math)
    if not is_line:
        return out
    # PyTorch's result is no view, and one that is made without gradients refuses some writes.
    return out.squeeze(2) if is_dynamo_compiling() else out.squeeze_(2)
