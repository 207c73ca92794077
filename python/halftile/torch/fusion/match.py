"""Questions that patterns ask of nodes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._routes import FLOAT_TYPES
from ..frozen.weights import FrozenWeight
from ..tracing import views
from ..tracing.graph import Node, Shape, evaluate, is_tensor
from ..tracing.sizes import are_same, compute, product, value_of

LAYOUTS = (Tensor.permute, Tensor.reshape)


def is_call(node: Any, *names: str) -> bool:
    """Of one of these operators, with no option such as `alpha`."""
    return type(node) is Node and node.name in names and node.op is not None and not node.options


def either_way(node: Any, name: str) -> Iterator[tuple[Any, Any]]:
    """The operands of a sum or a product, in both orders."""
    if is_call(node, name) and len(node.args) == 2:
        yield node.args
        yield node.args[::-1]


def is_cast(node: Node) -> bool:
    return node.op is Tensor.to and node.dtype in FLOAT_TYPES and node.args[0].dtype in FLOAT_TYPES


def uncast(node: Any) -> Any:
    """Before a change of float type. Only one: a round trip is there for its rounding."""
    return node.args[0] if type(node) is Node and is_cast(node) else node


def unwidened(node: Node) -> Node:
    """A kernel widens its operands as it reads them."""
    return uncast(node) if node.dtype is torch.float32 else node


def _value_of_constant(node: Node) -> Any:
    known: dict[Node, Any] = {}
    seen, waiting = {node}, [node]
    while waiting:
        (each := waiting.pop()).refresh()
        if each.op is None:
            known[each] = (
                each.value.store.values() if type(each.value) is FrozenWeight else each.value
            )
        waiting += {*each.inputs} - seen
        seen.update(each.inputs)
    return evaluate(node, known)


def scalar(value: Any) -> Any:
    """The number that it is or computes, or that a constant tensor holds. Otherwise None."""
    if not is_tensor(value):
        return value if isinstance(value_of(value), int | float) else None
    return _value_of_constant(value).item() if value.is_constant and not value.rank else None


def scaling(node: Any) -> tuple[Node, Any] | None:
    """`(x, factor)`, if it is a tensor times a number."""
    if type(node) is not Node or node.dtype not in FLOAT_TYPES:
        return None
    for x, other in either_way(node, "mul"):
        if is_tensor(x) and x.dtype is node.dtype and (factor := scalar(other)) is not None:
            return x, factor
    if is_call(node, "div") and is_tensor(x := node.args[0]) and x.dtype is node.dtype:
        divisor = scalar(node.args[1])
        return (x, compute(_reciprocal, divisor)) if value_of(divisor) else None
    return None


def _reciprocal(number: float) -> float:
    return 1 / number


class Path:
    """The changes of layout between a node and its source, where nothing else uses any of them."""

    def __init__(self, node: Node) -> None:
        self.steps: list[Node] = []  # from the node inwards
        while node.uses == 1 and node.op in LAYOUTS:
            self.steps.append(node)
            node = node.args[0]
        self.source = node

    def forwards(self, x: Node) -> Node:
        for step in reversed(self.steps):
            x = (views.permute if step.op is Tensor.permute else views.reshape)(x, step.args[1])
        return x

    def backwards(self, x: Node) -> Node | None:
        """For an operand that broadcasts to the node, one that broadcasts so to the source."""
        for step in self.steps:
            x = views.with_rank(x, step.rank)
            if step.op is Tensor.permute:
                x = views.permute(x, views.inverse(step.args[1]))
            elif (shape := _shape_before(step, x.shape)) is not None:
                x = views.reshape(x, shape)
            else:
                return None
        return x


def _shape_before(step: Node, shape: Shape) -> Shape | None:
    """The axes that are not broadcast must lie together, and be whole axes before reshaping too."""
    old, new = step.args[0].shape, step.shape
    varying = [axis for axis, size in enumerate(shape) if size != 1]
    if not varying:
        return (1,) * len(old)
    first, stop = varying[0], varying[-1] + 1
    if not all(map(are_same, shape[first:stop], new[first:stop])):
        return None
    ends = []
    for end in first, stop:
        before = product(new[:end])
        found = [n for n in range(len(old) + 1) if are_same(product(old[:n]), before)]
        if not found:
            return None
        ends.append(found[0])
    return tuple(size if ends[0] <= axis < ends[1] else 1 for axis, size in enumerate(old))
