"""PyTorch's views, taken of codes and scales. PyTorch has checked the arguments already."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch

from .storage import Storage

aten = torch.ops.aten


def _slice(
    stored: Storage, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    start, end, step = slice(start, end, step).indices(stored.shape[dim])
    if step != 1 or start >= end:
        return NotImplemented
    if end - start == stored.shape[dim]:
        return stored
    return stored.narrow(dim % len(stored.shape), start, end)


def _select(stored: Storage, dim: int, index: int) -> Storage:
    index %= stored.shape[dim]
    return _squeeze(_slice(stored, dim, index, index + 1), dim)


def _split(stored: Storage, sizes: int | list[int], dim: int = 0) -> Any:
    size = stored.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, size - start) for start in range(0, size, sizes)]
    if 0 in sizes:
        return NotImplemented
    return [_slice(stored, dim, *ends) for ends in pairwise([0, *accumulate(sizes)])]


def _unbind(stored: Storage, dim: int = 0) -> list[Storage]:
    return [_select(stored, dim, index) for index in range(stored.shape[dim])]


def _squeeze(stored: Storage, dim: int) -> Storage:
    shape = stored.shape
    return stored.squeeze(dim % len(shape)) if shape and shape[dim] == 1 else stored


def _unsqueeze(stored: Storage, dim: int) -> Storage:
    return stored.unsqueeze(dim % (len(stored.shape) + 1))


def _transpose(stored: Storage, a: int = 0, b: int = -1) -> Storage:
    rank = len(stored.shape)
    if rank < 2:
        return stored
    axes = a % rank, b % rank
    return stored.transposed if set(axes) == {rank - 2, rank - 1} else stored.transpose(*axes)


# A function here may give NotImplemented, for a case that it leaves to the values.
VIEWS: dict[object, Callable[..., Any]] = {
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.unbind.int: _unbind,
    aten.squeeze.dim: _squeeze,
    aten.unsqueeze.default: _unsqueeze,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
}
