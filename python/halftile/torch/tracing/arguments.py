"""A call's Python objects: the lines of a program that take its arguments apart, and those that
build its result and make its changes to the arguments, such as a longer cache.

The trace gets copies of the arguments, with symbols for their numbers, so it can be abandoned.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from .._private import storage_key
from ..frozen.weights import FrozenWeight
from .graph import Node, Source, Untraceable
from .sizes import SYMBOLS, as_symbol
from .tracer import Tracer
from .watch import CONSTANTS

MOST_OBJECTS = 5000
BASES = (OrderedDict, dict, list, tuple, object)
HOLDERS = (dict, list, tuple, Tensor)
HEAP_TYPE = 1 << 9
PLAIN_SIZES = {base: type("Plain", (base,), {}).__basicsize__ for base in BASES}


def _base_of(kind: type) -> Any:
    """Of a class that is no more than one of BASES and a `__dict__`. None for any other."""
    own = [each for each in kind.__mro__ if each not in BASES]
    base = next(base for base in BASES if issubclass(kind, base))
    is_plain = all(each.__flags__ & HEAP_TYPE and not vars(each).get("__slots__") for each in own)
    has_fields = kind.__basicsize__ > PLAIN_SIZES[base] or (
        base is object and not kind.__dictoffset__
    )
    return base if is_plain and not has_fields and not hasattr(kind, "__del__") else None


def _is_opaque(value: Any) -> bool:
    """Such as a tokenizer's list of its own records, which comes along with its tensors."""
    if type(value) is list and value:
        return all(map(_is_opaque, value))
    is_known = (
        isinstance(value, (*CONSTANTS, Tensor, nn.Module, torch.Size)) or type(value) is object
    )
    return not is_known and _base_of(type(value)) is None


class Unread:
    """Stands for an argument that cannot be copied, which a call may pass on but not look at."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Untraceable("it reads an argument that cannot be traced, such as a NumPy array")

    __getattribute__ = __setattr__ = __getitem__ = __setitem__ = __call__ = _refuse
    __bool__ = __len__ = __iter__ = __eq__ = __repr__ = __str__ = _refuse


def _items(value: Any, base: Any) -> dict[Any, Any]:
    if base is object:
        return {}
    return dict(enumerate(base.__iter__(value)) if base in (list, tuple) else base.items(value))


def _attributes(value: Any) -> dict[str, Any]:
    return dict(getattr(value, "__dict__", {}))


def _fill(target: Any, base: Any, items: dict[Any, Any]) -> None:
    if base is list:
        return list.__setitem__(target, slice(None), items.values())
    base.clear(target)
    for key, item in items.items():
        base.__setitem__(target, key, item)


def _make(kind: Any, base: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    made = tuple.__new__(kind, items.values()) if base is tuple else base.__new__(kind)
    if items and base is not tuple:
        _fill(made, base, items)
    if attributes:
        vars(made).update(attributes)
    return made


def _are_same(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    return [*a] == [*b] and all(a[key] is b[key] for key in a)


@dataclass
class Copy:
    name: str  # of the original, in the program
    value: Any
    items: dict[Any, Any]
    attributes: dict[str, Any]


@dataclass
class Result:
    """A tensor or number that the program gives, as `result0`, `result1` and so on."""

    node: Any
    storage: int | None = None  # as it was in the trace
    order: tuple[int, ...] = ()  # of the axes in memory


class Arguments:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.names: dict[str, Any] = {"Tensor": Tensor, "make": _make, "fill": _fill}
        self.checks: list[str | Node] = []  # lines, and the tensors whose lines are to come
        self.ending: list[str] = []
        self.results: list[Result] = []
        self.storages: dict[Node, int] = {}
        self.orders: dict[Node, tuple[int, ...]] = {}  # which decide those of the results
        self.padded: tuple[Node, Node] | None = None  # an `attention_mask`, and its tokens
        self._copies: dict[int, Copy] = {}  # by the id of the copy
        self._met: dict[int, tuple[str, Any]] = {}  # by the id of the original
        self._unread: dict[int, tuple[str, Unread, Any]] = {}  # by the id of the stand-in
        self._built: dict[int, str] = {}

    def name(self, value: object) -> str:
        """For a constant."""
        name = f"c{id(value):x}"
        self.names[name] = value
        return name

    def require(self, condition: str) -> None:
        self.checks.append(f"if not ({condition}): return MISS")

    def take(self, value: Any, source: str) -> Any:
        """`source` is an expression for it."""
        if len(self.checks) > MOST_OBJECTS:
            raise Untraceable("it takes too many objects")
        kind, name = type(value), f"a{len(self.checks)}"
        if kind in (int, float):
            self.require(f"type({name} := {source}) is {kind.__name__}")
            leaf = Node(None, value=value, name=name, least_source=Source.ARGUMENTS)
            return as_symbol(self.tracer.graph, leaf)
        if kind in (str, torch.device) or isinstance(value, np.number):
            self.require(f"type({source}) is {self.name(kind)} and {source} == {self.name(value)}")
            return value
        if _is_opaque(value):
            self.require(f"type({name} := {source}) is {self.name(kind)}")
            stand_in = Unread()
            self._unread[id(stand_in)] = name, stand_in, value
            return stand_in
        is_sentinel = getattr(value, "__dict__", None) == {} and not isinstance(value, HOLDERS)
        if (
            is_sentinel
            or kind is object
            or isinstance(value, (*CONSTANTS, nn.Module, FrozenWeight))
        ):
            self.require(f"{source} is {self.name(value)}")
            self.tracer.watch.add(value)
            return value
        if id(value) in self._met:
            earlier, copy = self._met[id(value)]
            if copy is None:
                raise Untraceable("it takes an object that holds itself")
            self.require(f"{source} is {earlier}")
            return copy
        self.checks.append(f"{name} = {source}")
        if not isinstance(value, tuple):
            self._met[id(value)] = name, None
        copy = (
            self._take_tensor(value, name)
            if isinstance(value, Tensor)
            else self._take_parts(value, name)
        )
        if not isinstance(value, tuple):
            self._met[id(value)] = name, copy
        return copy

    def _take_tensor(self, tensor: Tensor, name: str) -> Tensor:
        _check_attributes(tensor)
        self.checks.append(node := self.tracer.add_input(tensor, name))
        self.storages[node] = storage_key(tensor)
        if tensor.is_floating_point() and tensor.ndim > 1:
            self.orders[node] = order_of(tensor)
        return tensor

    def _take_parts(self, value: Any, name: str) -> Any:
        kind = type(value)
        base = tuple if kind is torch.Size else _base_of(kind)
        items, attributes = _items(value, base), _attributes(value)
        self.require(f"type({name}) is {self.name(kind)}")
        if base in (list, tuple):
            self.require(f"len({name}) == {len(items)}")
        elif base is not object:
            self.require(f"[*{self.name(base)}.keys({name})] == {self.name([*items])}")
        getter = f"{name}[{{}}]" if kind is base else f"{self.name(base)}.__getitem__({name}, {{}})"
        items = {key: self.take(item, getter.format(self.name(key))) for key, item in items.items()}
        if hasattr(value, "__dict__"):
            self.require(f"len({name}_ := {name}.__dict__) == {len(attributes)}")
            attributes = {key: self.take(x, f"{name}_[{key!r}]") for key, x in attributes.items()}
        self.find_padded(items)
        if kind is torch.Size:
            return torch.Size([*items.values()])
        copy = _make(kind, base, items, attributes)
        self._copies[id(copy)] = Copy(name, copy, items, attributes)
        return copy

    def find_padded(self, named: dict[Any, Any]) -> None:
        mask, tokens = named.get("attention_mask"), named.get("input_ids")
        tokens = named.get("inputs_embeds") if tokens is None else tokens
        if isinstance(mask, Tensor) and isinstance(tokens, Tensor):
            self.padded = self.tracer.node_of(mask), self.tracer.node_of(tokens)

    def give(self, result: Any) -> None:
        """Writes the program's ending, and lets go of what the trace made."""
        for copy in self._copies.values():
            base = _base_of(type(copy.value))
            if not _are_same(items := _items(copy.value, base), copy.items):
                self.ending.append(
                    f"fill({copy.name}, {self.name(base)}, {self._build_all(items)})"
                )
            attributes = _attributes(copy.value)
            for key, value in attributes.items():
                if key not in copy.attributes or value is not copy.attributes[key]:
                    self.ending.append(f"{copy.name}_[{key!r}] = {self._build(value)}")
            self.ending += [
                f"del {copy.name}_[{key!r}]" for key in copy.attributes.keys() - attributes
            ]
        self.ending.append(f"return {self._build(result)}")
        for name, copy in self._met.values():
            if self.tracer.watch.has(copy):  # the trace could not tell the two ways to it apart
                self.require(f"{name} is {self.name(copy)}")
        if len(names := [name for name, _ in self._met.values()]) > 1:
            self.require(f"len({{*map(id, ({', '.join(names)}))}}) == {len(names)}")
        if any(self.tracer.watch.has(value) for _, _, value in self._unread.values()):
            raise Untraceable("it is given an object of its own that cannot be traced")
        self._copies.clear()
        self._unread.clear()
        self._met.clear()

    def _build_all(self, items: dict[Any, Any]) -> str:
        pairs = (f"{self._build(key)}: {self._build(item)}" for key, item in items.items())
        return f"{{{', '.join(pairs)}}}"

    def _build(self, value: Any) -> str:
        """An expression for an object that the trace has."""
        if id(value) in self._copies:
            return self._copies[id(value)].name
        if id(value) in self._unread:
            return self._unread[id(value)][0]
        if type(value) not in SYMBOLS:
            is_closure = isinstance(value, FunctionType) and value.__closure__
            if (isinstance(value, CONSTANTS) and not is_closure) or self.tracer.watch.has(value):
                return self.name(value)
        if id(value) not in self._built:
            self._built[id(value)] = ""
            self._built[id(value)] = self._build_new(value)
        if not self._built[id(value)]:
            raise Untraceable("it gives an object that holds itself")
        return self._built[id(value)]

    def _build_new(self, value: Any) -> str:
        kind = type(value)
        if kind in SYMBOLS or isinstance(value, Tensor):
            node = self.tracer.node_of(value)
            if kind in SYMBOLS:
                self.results.append(Result(node))
            else:
                _check_attributes(value)
                self.tracer.fix_layout(value, node)
                self.results.append(Result(node, storage_key(value), order_of(value)))
            return f"result{len(self.results) - 1}"
        if kind is torch.Size or kind.__module__ == "torch.return_types":
            return f"{self.name(kind)}([{', '.join(map(self._build, value))}])"
        if (base := _base_of(kind)) is None or isinstance(value, nn.Module):
            raise Untraceable(f"it gives a new {kind.__name__}")
        parts = self._build_all(_items(value, base)), self._build_all(_attributes(value))
        name = f"made{len(self.ending)}"
        self.ending.append(
            f"{name} = make({self.name(kind)}, {self.name(base)}, {', '.join(parts)})"
        )
        return name


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """Of its axes in memory. Empty if it has gaps or repeats."""
    axes = range(tensor.ndim)
    if tensor.is_contiguous():
        return tuple(axes)
    order = sorted(axes, key=tensor.stride, reverse=True)
    return tuple(order) if tensor.permute(order).is_contiguous() else ()


def _check_attributes(tensor: Tensor) -> None:
    if any(not name.startswith("_") for name in vars(tensor)):
        raise Untraceable("it takes or gives a tensor that has attributes")
