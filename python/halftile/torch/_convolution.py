"""Convolution in PyTorch's order of axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor
from torch.nn import functional

from .. import _products
from .._types import Math
from ._routes import register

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
    strides = tensor.stride()
    return strides[1] < strides[3]


def convolve_batch(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Laid out as PyTorch's would be. None for shapes that are empty or wrong."""
    stride, dilation, groups, is_line = layer.stride, layer.dilation, layer.groups, x.ndim == 3
    if isinstance(layer.padding, str) or layer.padding_mode != "zeros":
        padding = tuple(layer._reversed_padding_repeated_twice)
    else:
        padding = (layer.padding[-1],) * 2 + tuple(layer.padding[:-1]) * 2
    if not len(stride) == len(dilation) == len(padding) // 2 == x.ndim - 2 or not x.numel():
        return None
    if layer.padding_mode != "zeros":
        x, padding = functional.pad(x, padding, layer.padding_mode), (0,) * len(padding)
    if is_line:
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        stride, padding, dilation = (1, *stride), (*padding, 0, 0), (1, *dilation)
    shape = _result_shape(x, weight, stride, padding, dilation)
    if x.shape[1] != weight.shape[1] * groups or min(shape) <= 0 or not weight.numel():
        return None
    channels_last = not is_line and (_is_channels_last(x) or _is_channels_last(weight))
    math = layer.halftile_math
    out = _operator(x, weight, bias, stride, padding, dilation, groups, channels_last, math)
    return out.squeeze(2) if is_line else out
