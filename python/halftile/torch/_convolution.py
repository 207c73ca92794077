"""Convolution in PyTorch's order of axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from .. import _products
from .._types import Math
from ._routes import register

CHANNELS_LAST = (0, 2, 3, 1)


def result_size(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    """Along the axes after the channels. `padding` is as `functional.pad` takes it."""
    before, after = padding[-2::-2], padding[::-2]
    axes = zip(x.shape[2:], weight.shape[2:], stride, before, after, dilation)
    return [(n + a + b - gap * (k - 1) - 1) // step + 1 for n, k, step, a, b, gap in axes]


def _result(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    *_: object,
) -> Tensor:
    """Laid out as PyTorch's would be, since the caller may `view` it."""
    shape = (x.shape[0], weight.shape[0], *result_size(x, weight, stride, padding, dilation))
    channels_last = x.ndim == 4 and (
        x.stride(1) < x.stride(3) or weight.stride(1) < weight.stride(3)
    )
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _as_image(tensor: Tensor) -> Tensor:
    return (tensor if tensor.ndim == 4 else tensor.unsqueeze(2)).permute(CHANNELS_LAST)


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    math: str,
) -> Tensor:
    out = _result(x, weight, bias, stride, padding, dilation)
    left, right, top, bottom = (*padding, 0, 0)[:4]
    _products.conv2d(
        _as_image(x),
        _as_image(weight),
        bias,
        stride=(1, *stride)[-2:],
        padding=((top, bottom), (left, right)),
        dilation=(1, *dilation)[-2:],
        groups=groups,
        math=cast(Math, math),
        out=_as_image(out),
    )
    return out


# A batch of 1-D or 2-D convolutions.
convolve = register("convolution", _convolve, _result)
