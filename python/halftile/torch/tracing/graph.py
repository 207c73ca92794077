"""The graph of a call. Its nodes are pure, so they may be merged, reordered or dropped."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

Size: TypeAlias = Any  # an int, or the Node that computes it
Shape: TypeAlias = tuple[Size, ...]
Rule: TypeAlias = Callable[["Node"], Any]  # gives a node's replacement, or None

SEQUENCES = (tuple, list, torch.Size)
_serials = count()


class Untraceable(BaseException):
    """Says why a graph cannot stand for a call. A model's `except Exception` must not catch it."""


class Source(IntEnum):
    """The most changeable thing that a node depends on."""

    WEIGHTS = 0
    ARGUMENTS = 1
    PRODUCTS = 2


class Node:
    """`op(*args, **options)`. That is a tensor if it has a `dtype`, and otherwise a Python value.

    A leaf has no `op`: it is a constant `value`, or the program's variable of that `name`. A
    number's `value` is what it was in the traced call.
    """

    __slots__ = (
        *("op", "name", "args", "options", "inputs", "dtype", "sizes", "value"),
        *("source", "least_source", "serial", "uses", "replacement", "modules", "absorbed"),
    )

    def __init__(
        self,
        op: Any,
        *args: Any,
        dtype: Any = None,
        shape: Iterable[Size] = (),
        value: Any = None,
        options: dict[str, Any] | None = None,
        name: str = "",
        least_source: Source = Source.WEIGHTS,
    ) -> None:
        self.op, self.name, self.least_source = (
            op,
            name or getattr(op, "__name__", ""),
            least_source,
        )
        self.dtype, self.sizes, self.value = dtype, tuple(shape), value
        self.serial, self.uses = next(_serials), 0
        self.replacement: Any = None
        self.modules: tuple[nn.Module, ...] = ()  # whose calls it was in, from the outermost
        self.absorbed: tuple[Node, ...] = ()  # whose work it does
        self.set_arguments(args, options or {})

    def set_arguments(self, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.inputs: list[Node] = []
        self.args: tuple[Any, ...] = map_nested(self._take, args)
        self.options: dict[str, Any] = map_nested(self._take, options) if options else options
        self.source: Source = max([self.least_source, *[node.source for node in self.inputs]])

    def _take(self, argument: Any) -> Any:
        if type(argument) is Node and type(argument := current(argument)) is Node:
            self.inputs.append(argument)
        return argument

    def refresh(self) -> None:
        for node in self.inputs:
            if node.replacement is not None:
                return self.set_arguments(self.args, self.options)

    @property
    def shape(self) -> Shape:
        return tuple([size if type(size) is int else current(size) for size in self.sizes])

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def is_constant(self) -> bool:
        return self.source is Source.WEIGHTS

    def like(
        self, *args: Any, dtype: Any = None, shape: Shape | None = None, **options: Any
    ) -> Node:
        """The same operation with some things changed."""
        twin = Node(
            self.op,
            *(args or self.args),
            dtype=dtype or self.dtype,
            shape=self.sizes if shape is None else shape,
            value=self.value,
            options=self.options | options,
            name=self.name,
            least_source=self.least_source,
        )
        twin.modules, twin.absorbed = self.modules, self.absorbed
        return twin


def current(value: Any) -> Any:
    """What stands for it now."""
    while type(value) is Node and value.replacement is not None:
        value = value.replacement
    return value


def is_tensor(value: object) -> bool:
    return type(value) is Node and value.dtype is not None


def constant(value: Any) -> Node:
    if isinstance(value, Tensor):
        return Node(None, dtype=value.dtype, shape=value.shape, value=value)
    return Node(None, value=value)


def map_nested(change: Callable[[Any], Any], value: Any) -> Any:
    """Through the containers that operators take."""
    kind = type(value)
    if kind is tuple or kind is torch.Size:
        return tuple([map_nested(change, item) for item in value])
    if kind is list:
        return [map_nested(change, item) for item in value]
    if kind is dict:
        return {key: map_nested(change, item) for key, item in value.items()}
    if kind is slice:
        return slice(change(value.start), change(value.stop), change(value.step))
    return change(value)


def key_of(value: Any) -> Any:
    """Equal only for arguments that are the same, as 1, 1.0 and True are not."""
    kind = type(value)
    if kind is Node or kind is int:
        return value
    if kind is tuple or kind is list:
        return kind, *map(key_of, value)
    if kind is dict:
        return kind, *map(key_of, value.items())
    if kind is slice:
        return kind, *map(key_of, (value.start, value.stop, value.step))
    return repr(value) if kind in (float, str, bool, complex, torch.device) else (id(value),)


def in_order(roots: Iterable[Any]) -> list[Node]:
    """All that the roots need, each after its inputs, and with its `uses` counted."""
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[tuple[Any, Iterator[Any]]] = [(None, map(current, roots))]
    while path:
        for node in path[-1][1]:
            if node in seen:
                node.uses += 1
            elif type(node) is Node:
                seen.add(node)
                node.uses = 1
                node.refresh()
                path.append((node, iter(node.inputs)))
                break
        else:
            order.append(path.pop()[0])
    return order[:-1]


@dataclass
class Graph:
    guards: list[Node] = field(default_factory=list)  # it stands for a call if all are true
    results: list[Any] = field(default_factory=list)
    pins: int = 0  # guards that hold a number to one value
    symbols: list[Callable[[], object]] = field(default_factory=list)  # weak references
    is_speculative: bool = False  # has a guard that the trace did not see hold

    def nodes(self) -> list[Node]:
        """A call that fails a guard should do so before it has done much."""
        guards = [guard for guard in map(current, self.guards) if guard is not True]
        self.guards = sorted(dict.fromkeys(guards), key=lambda guard: guard.source)
        self.results = [*map(current, self.results)]
        return in_order([*self.guards, *self.results])

    def rewrite(self, *rules: Rule) -> None:
        """Offers each node to each rule in turn. Its inputs have had theirs."""
        for node in self.nodes():
            node.refresh()
            for rule in rules:
                if (new := rule(node)) is not None and new is not node:
                    replace(node, new)
                    if type(new) is not Node:
                        break
                    node = new


def replace(old: Node, new: Any) -> None:
    if type(new) is Node:
        _count_uses(new, old.uses, old.modules)
    _count_uses(old, -old.uses, ())
    old.replacement = new


def _count_uses(node: Node, change: int, modules: tuple[nn.Module, ...]) -> None:
    """Only a node that is in use counts as a use of its inputs."""
    changes = [(node, change)]
    while changes:
        node, change = changes.pop()
        was_used, node.uses = node.uses > 0, node.uses + change
        if was_used != (node.uses > 0):
            node.modules = node.modules or modules
            node.refresh()
            changes += [(each, -1 if was_used else 1) for each in node.inputs]


def evaluate(node: Any, known: dict[Node, Any]) -> Any:
    """`known` has the leaves that it needs, and gains all that is computed."""
    if type(node := current(node)) is not Node:
        return node
    if node not in known:
        args, options = map_nested(lambda each: evaluate(each, known), (node.args, node.options))
        known[node] = node.op(*args, **options)
    return known[node]
