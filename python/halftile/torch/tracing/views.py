"""The few views that stand for all of PyTorch's, and their shapes.

A graph says nothing of strides, so `view` is `reshape`, and fusion may choose any layout.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .graph import Node, Shape, Size, current
from .sizes import are_same_shape, compute, quotient


def _view(op: Any, x: Node, *args: Any, shape: Sequence[Size]) -> Node:
    return Node(op, x, *args, dtype=x.dtype, shape=shape)


def spliced(shape: Shape, axis: int, dropped: int, *inserted: Size) -> Shape:
    return (*shape[:axis], *inserted, *shape[axis + dropped :])


def source_of(node: Node) -> Node:
    return current(node.args[0])


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    shape = [*map(current, shape)]
    known = [size for size in shape if size != -1]
    shape = tuple(quotient(x.shape, known) if size == -1 else size for size in shape)
    if are_same_shape(x.shape, shape):
        return x
    if x.op is Tensor.reshape:
        return reshape(source_of(x), shape)
    return _view(Tensor.reshape, x, shape, shape=shape)


def permute(x: Node, order: Sequence[int]) -> Node:
    order = tuple(axis % x.rank for axis in order)
    if order == tuple(range(x.rank)):
        return x
    if x.op is Tensor.permute:
        return permute(source_of(x), [x.args[1][axis] for axis in order])
    return _view(Tensor.permute, x, order, shape=[x.sizes[axis] for axis in order])


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def transpose(x: Node, a: int = -2, b: int = -1) -> Node:
    order = list(range(x.rank))
    order[a], order[b] = order[b], order[a]
    return permute(x, order)


def with_rank(x: Node, rank: int) -> Node:
    """As broadcasting extends it."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def sliced(x: Tensor, axis: int, start: int | None, stop: int | None, step: int | None) -> Tensor:
    return x[(*(slice(None),) * axis, slice(start, stop, step))]


# Their results always share their input's memory, as that of `reshape` may not.
TRUE_VIEWS = (Tensor.permute, Tensor.narrow, Tensor.select, Tensor.expand, sliced)


def _length(size: int, start: int | None, stop: int | None, step: int | None) -> int:
    return len(range(size)[start:stop:step])


def cut(x: Node, axis: int, start: Size = None, stop: Size = None, step: Size = None) -> Node:
    """`start:stop:step` along an axis."""
    axis %= x.rank
    size = x.shape[axis]
    if start in (None, 0) and stop in (None, size) and step in (None, 1):
        return x
    length = compute(_length, size, start, stop, step)
    shape = spliced(x.shape, axis, 1, length)
    if type(length) is Node or step not in (None, 1):
        return _view(sliced, x, axis, start, stop, step, shape=shape)
    first = slice(start, stop).indices(size)[0]
    if length == size:
        return x
    if x.op is Tensor.narrow and x.args[1] == axis:
        x, first = source_of(x), first + x.args[2]
    return _view(Tensor.narrow, x, axis, first, length, shape=shape)


def select(x: Node, axis: int, index: Size) -> Node:
    axis %= x.rank
    return _view(Tensor.select, x, axis, index, shape=spliced(x.shape, axis, 1))


def expand(x: Node, shape: Sequence[Size]) -> Node:
    x = with_rank(x, len(shape))
    shape = tuple(own if size == -1 else size for own, size in zip(x.shape, shape))
    return x if are_same_shape(x.shape, shape) else _view(Tensor.expand, x, shape, shape=shape)


def convert(x: Node, dtype: torch.dtype) -> Node:
    return x if x.dtype is dtype else Node(Tensor.to, x, dtype, dtype=dtype, shape=x.shape)


def join(parts: Sequence[Node], axis: int) -> Node:
    """`torch.cat`, for parts of one type whose other sizes are the same."""
    first = parts[0]
    axis %= first.rank
    size = first.shape[axis]
    for part in parts[1:]:
        size = compute(operator.add, size, part.shape[axis])
    shape = spliced(first.shape, axis, 1, size)
    return Node(torch.cat, [*parts], axis, dtype=first.dtype, shape=shape)
