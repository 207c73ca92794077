"""The operators whose shapes the tracer knows, each in one form, however a model spells it.

A function here has the operator's name and parameters, after the graph. It gives None, or raises a
TypeError or a ValueError, for a call that it does not cover. That is then recorded as it stands.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import views
from .graph import SEQUENCES, Graph, Node, Size, is_tensor
from .sizes import are_sizes, broadcast, compute, pin, product, unify, value_of
from .views import spliced

Function = TypeVar("Function", bound=Callable[..., Any])

FORMS: dict[str, Callable[..., Any]] = {}


def form(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FORMS.update(dict.fromkeys(names, function))
        return function

    return register


def _sizes(values: Sequence[Any]) -> tuple[Size, ...]:
    """Given as a sequence, or one by one."""
    sizes = tuple(values[0] if len(values) == 1 and type(values[0]) in SEQUENCES else values)
    if not are_sizes(*sizes):
        raise TypeError("not sizes")
    return sizes


def _new_shape(graph: Graph, values: Sequence[Any]) -> list[Size]:
    """A size that was computed may be -1 too."""
    return [pin(graph, size) if value_of(size) == -1 else size for size in _sizes(values)]


def _axis(axis: Any, rank: int) -> int:
    if type(axis) is not int or not rank:
        raise TypeError("not an axis")
    return axis % rank


@form("view", "reshape")
def _reshape(graph: Graph, input: Node, *shape: Any) -> Node:
    return views.reshape(input, _new_shape(graph, shape))


@form("view_as", "reshape_as")
def _reshape_as(graph: Graph, input: Node, other: Node) -> Node:
    return views.reshape(input, other.shape)


@form("flatten")
def _flatten(graph: Graph, input: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    first, last, shape = _axis(start_dim, input.rank), _axis(end_dim, input.rank), input.shape
    merged = shape[first : last + 1]
    return views.reshape(input, spliced(shape, first, len(merged), product(merged)))


@form("unflatten")
def _unflatten(graph: Graph, input: Node, dim: int, sizes: Sequence[Size]) -> Node:
    parts = _new_shape(graph, sizes)
    return views.reshape(input, spliced(input.shape, _axis(dim, input.rank), 1, *parts))


@form("unsqueeze")
def _unsqueeze(graph: Graph, input: Node, dim: int) -> Node:
    return views.reshape(input, spliced(input.shape, _axis(dim, input.rank + 1), 0, 1))


@form("squeeze")
def _squeeze(graph: Graph, input: Node, dim: Any = None) -> Node:
    axes = range(input.rank) if dim is None else dim if type(dim) in SEQUENCES else [dim]
    shape, chosen = input.shape, {_axis(axis, input.rank) for axis in axes}
    for size in (shape[axis] for axis in chosen):
        if value_of(size) == 1:
            pin(graph, size)
        elif type(size) is Node:
            graph.guards.append(compute(operator.ne, size, 1))
    kept = (size for axis, size in enumerate(input.shape) if size != 1 or axis not in chosen)
    return views.reshape(input, [*kept])


@form("permute")
def _permute(graph: Graph, input: Node, *dims: Any) -> Node:
    return views.permute(input, [_axis(axis, input.rank) for axis in _sizes(dims)])


@form("transpose", "swapaxes", "swapdims")
def _transpose(graph: Graph, input: Node, dim0: int, dim1: int) -> Node:
    return views.transpose(input, _axis(dim0, input.rank), _axis(dim1, input.rank))


@form("t", "T")
def _reverse(graph: Graph, input: Node) -> Node:
    return views.permute(input, range(input.rank)[::-1])


@form("mT")
def _transpose_matrices(graph: Graph, input: Node) -> Node:
    return _transpose(graph, input, -2, -1)


@form("expand", "broadcast_to")
def _expand(graph: Graph, input: Node, *sizes: Any) -> Node:
    return views.expand(input, _new_shape(graph, sizes))


@form("expand_as")
def _expand_as(graph: Graph, input: Node, other: Node) -> Node:
    return views.expand(input, other.shape)


@form("clone", "contiguous", "detach", "data", "cpu")
def _itself(graph: Graph, input: Node, memory_format: object = None) -> Node:
    return input


@form("__getitem__")
def _index(graph: Graph, input: Node, index: Any) -> Node | None:
    items = list(index) if type(index) is tuple else [index]
    if Ellipsis in items:
        at, taken = items.index(Ellipsis), len(items) - items.count(None) - 1
        items[at : at + 1] = [slice(None)] * (input.rank - taken)
    x, axis = input, 0
    for item in items:
        if item is None:
            x = _unsqueeze(graph, x, axis)
        elif type(item) is slice:
            bounds = item.start, item.stop, item.step
            _sizes([bound for bound in bounds if bound is not None])
            x = views.cut(x, axis, *bounds)
        elif are_sizes(item):
            x, axis = views.select(x, axis, item), axis - 1
        else:
            return None
        axis += 1
    return x


@form("narrow")
def _narrow(graph: Graph, input: Node, dim: int, start: int, length: int) -> Node | None:
    if not type(start) is type(length) is type(input.shape[_axis(dim, input.rank)]) is int:
        return None
    return views.cut(input, dim, start, start + length or (None if start else 0))


@form("select")
def _select(graph: Graph, input: Node, dim: int, index: Size) -> Node:
    return views.select(input, _axis(dim, input.rank), *_sizes([index]))


@form("split", "split_with_sizes")
def _split(graph: Graph, tensor: Node, sizes: Any, dim: int = 0) -> list[Node] | None:
    whole = tensor.shape[_axis(dim, tensor.rank)]
    if type(sizes) is int and type(whole) is int and 0 not in (sizes, whole):
        sizes = [min(sizes, whole - start) for start in range(0, whole, sizes)]
    if type(sizes) not in SEQUENCES or {*map(type, sizes)} != {int}:
        return None
    unify(graph, whole, sum(sizes))
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    return [views.cut(tensor, dim, start, start + size) for start, size in zip(starts, sizes)]


@form("chunk")
def _chunk(graph: Graph, input: Node, chunks: int, dim: int = 0) -> list[Node] | None:
    whole = input.shape[_axis(dim, input.rank)]
    is_fixed = type(whole) is type(chunks) is int
    return _split(graph, input, -(-whole // chunks), dim) if is_fixed else None


@form("unbind")
def _unbind(graph: Graph, input: Node, dim: int = 0) -> list[Node]:
    count = input.shape[_axis(dim, input.rank)]
    graph.pins += type(count) is Node
    return [views.select(input, dim, index) for index in range(pin(graph, count))]


@form("cat", "concat", "concatenate")
def _cat(graph: Graph, tensors: Sequence[Node], dim: int = 0) -> Node | None:
    parts = [part for part in tensors if part.shape != (0,)]  # PyTorch ignores those
    if not parts or len({part.dtype for part in tensors}) > 1:
        return None
    axis = _axis(dim, parts[0].rank)
    for part in parts[1:]:
        for sizes in zip(spliced(parts[0].shape, axis, 1), spliced(part.shape, axis, 1)):
            unify(graph, *sizes)
    return views.join(parts, axis)


@form("stack")
def _stack(graph: Graph, tensors: Sequence[Node], dim: int = 0) -> Node | None:
    return _cat(graph, [_unsqueeze(graph, part, dim) for part in tensors], dim)


@form("mean")
def _mean(graph: Graph, input: Node, dim: Any, keepdim: bool = False) -> Node | None:
    axes = tuple(_axis(axis, input.rank) for axis in _sizes([dim]))
    kept = [1 if axis in axes else size for axis, size in enumerate(input.shape)]
    mean = Node(Tensor.mean, input, axes, True, dtype=input.dtype, shape=kept)
    dropped = [size for axis, size in enumerate(kept) if axis not in axes]
    return None if not axes else mean if keepdim else views.reshape(mean, dropped)


@form("var")
def _variance(graph: Graph, input: Node, dim: Any, *, keepdim: bool = False, **options: Any) -> Any:
    """Without Bessel's correction, as a norm has it."""
    if options not in ({"unbiased": False}, {"correction": 0}) or input.dtype is not torch.float32:
        return None
    centred = pointwise(graph, Tensor.sub, (input, _mean(graph, input, dim, True)), {}, input.dtype)
    return _mean(graph, pointwise(graph, torch.square, [centred], {}, input.dtype), dim, keepdim)


@form("softmax")
def _softmax(graph: Graph, input: Node, dim: int, dtype: Any = None, **_: object) -> Node:
    x = views.convert(input, dtype or input.dtype)
    return Node(torch.softmax, x, _axis(dim, x.rank), dtype=x.dtype, shape=x.shape)


@form("embedding")
def _embedding(graph: Graph, input: Node, weight: Node, **options: Any) -> Node | None:
    if options.get("max_norm") is not None or not weight.dtype.is_floating_point:
        return None
    shape = *input.shape, weight.shape[1]
    return Node(torch.embedding, weight, input, dtype=weight.dtype, shape=shape)


def pointwise(
    graph: Graph, op: Any, args: Sequence[Any], options: dict[str, Any], dtype: torch.dtype
) -> Node:
    shapes = [value.shape for value in (*args, *options.values()) if is_tensor(value)]
    return Node(op, *args, dtype=dtype, shape=broadcast(graph, shapes), options=options)
