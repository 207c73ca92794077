"""Sizes that vary between calls.

A traced model gets symbols for them, which record its arithmetic. Where it branches on one, or an
operator needs two to be equal, the graph gains a guard.
"""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from .graph import Graph, Node, Shape, Size, Untraceable, current, is_tensor, map_nested

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


def value_of(size: Size) -> Any:
    """In the traced call."""
    return size.value if type(size) is Node else size


def size_of(tensor: Any, axis: int) -> int:
    return tensor.shape[axis]


def multiply(*factors: int) -> int:
    return math.prod(factors)


def compute(op: Callable[..., Any], *operands: Size) -> Size:
    operands = tuple(map(current, operands))
    value = op(*map(value_of, operands))
    return Node(op, *operands, value=value) if Node in map(type, operands) else value


def factors_of(sizes: Iterable[Size]) -> tuple[int, Counter[Node]]:
    """Their product, as a number and the sizes that vary."""
    number, varying = 1, Counter[Node]()
    for size in map(current, sizes):
        if type(size) is not Node:
            number *= size
        elif size.op is multiply:
            inner_number, inner = factors_of(size.args)
            number, varying = number * inner_number, varying + inner
        else:
            varying[size] += 1
    return number, varying


def _from_factors(number: int, varying: Counter[Node]) -> Size:
    sizes = sorted(varying.elements(), key=lambda size: size.serial)
    if number == 1 and len(sizes) == 1:
        return sizes[0]
    return compute(multiply, *sizes, *[number] * (number != 1))


def product(sizes: Iterable[Size]) -> Size:
    return _from_factors(*factors_of(sizes))


def quotient(sizes: Sequence[Size], divisors: Sequence[Size]) -> Size:
    (number, varying), (divisor, others) = factors_of(sizes), factors_of(divisors)
    if divisor and number % divisor == 0 and others <= varying:
        return _from_factors(number // divisor, varying - others)
    return compute(operator.floordiv, product(sizes), product(divisors))


def are_same(a: Size, b: Size) -> bool:
    """In every call."""
    return a is b or factors_of([a]) == factors_of([b])


def are_same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(are_same, a, b))


def unify(graph: Graph, a: Size, b: Size) -> Size:
    """Requires that they are equal, as they are in the traced call, and so makes them one."""
    a, b = current(a), current(b)
    if value_of(a) != value_of(b):
        raise ValueError(f"sizes {value_of(a)} and {value_of(b)} differ")
    if a is b or Node not in (type(a), type(b)):
        return a
    # The older cannot depend on the newer.
    older, newer = sorted((a, b), key=lambda size: getattr(size, "serial", -1))
    graph.guards.append(Node(operator.eq, newer.like(), older, value=True))
    newer.replacement = older
    return older


def pin(graph: Graph, size: Size) -> Any:
    return unify(graph, size, value_of(current(size)))


def broadcast(graph: Graph, shapes: Sequence[Shape]) -> Shape:
    result = []
    for back in range(-max(map(len, shapes), default=0), 0):
        sizes = [shape[back] for shape in shapes if len(shape) >= -back and shape[back] != 1]
        widest = max(sizes, key=lambda size: value_of(size) != 1, default=1)
        for size in sizes:
            unify(graph, size, widest if value_of(size) == value_of(widest) else 1)
        result.append(current(widest))
    return tuple(result)


def are_sizes(*values: Any) -> bool:
    return all(not is_tensor(value) and type(value_of(value)) is int for value in values)


class Symbol:
    """A number in the hands of a traced model. PyTorch's parser lets its subclasses through."""

    def __init__(self, graph: Graph, size: Node) -> None:
        self.graph, self.size = graph, size
        graph.symbols.append(weakref.ref(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self.size.value)

    def _pinned(self) -> Any:
        self.graph.pins += type(current(self.size)) is Node
        return pin(self.graph, self.size)

    def __index__(self) -> int:
        return operator.index(self._pinned())

    def __int__(self) -> int:
        return int(self._pinned())

    def __float__(self) -> float:
        return float(self._pinned())

    def __hash__(self) -> int:
        # einops caches its plans by shape, and does without for sizes that it cannot hash.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("einops"):
            raise TypeError("a size that varies has no hash")
        return hash(self._pinned())

    def __bool__(self) -> bool:
        return _compare(self.graph, "ne", self.size, 0)

    def __repr__(self) -> str:
        return repr(self._pinned())

    def __format__(self, spec: str) -> str:
        return format(self._pinned(), spec)

    def __getattr__(self, name: str) -> Any:
        if name == "node":  # where PyTorch looks for its own symbols' values
            raise Untraceable("it hands a size to code that cannot be traced")
        if name.startswith("_"):  # libraries ask any object for their protocols
            raise AttributeError(name)
        return getattr(self._pinned(), name)


class SymbolicInt(Symbol, torch.SymInt):
    pass


class SymbolicFloat(Symbol, torch.SymFloat):
    pass


class KeptSymbol(SymbolicInt):
    """One that something, such as a cache, has kept past its trace."""

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def plain(value: Any) -> Any:
            return value.size.value if type(value) is cls else value

        return op(*map_nested(plain, args), **map_nested(plain, kwargs or {}))


SYMBOLS = (SymbolicInt, SymbolicFloat)


def retire_symbols(graph: Graph) -> None:
    """Makes those that are still held act as plain numbers."""
    for symbol in (reference() for reference in graph.symbols):
        if isinstance(symbol, Symbol):
            vars(object)["__class__"].__set__(symbol, KeptSymbol)


def as_symbol(graph: Graph, size: Size) -> Any:
    if type(size := current(size)) is not Node:
        return size
    if type(size.value) not in (int, float):
        return pin(graph, size)
    return (SymbolicInt if type(size.value) is int else SymbolicFloat)(graph, size)


def _calculate(op: Any, *operands: Size) -> Size:
    if are_sizes(*operands) and op is operator.mul:
        return product(operands)
    if are_sizes(*operands) and op is operator.floordiv:
        return quotient(operands[:1], operands[1:])
    if op is operator.add and 0 in operands and are_sizes(*operands):
        return operands[operands[0] == 0]
    return compute(op, *operands)


def _compare(graph: Graph, name: str, a: Size, b: Size) -> bool:
    answer: bool = getattr(operator, name)(value_of(a), value_of(b))
    holds = name if answer else OPPOSITES[name]
    # A size that became a plain 1 would broadcast to the others, and so not be unified with them.
    if holds == "eq" and are_sizes(a, b) and value_of(a) != 1:
        unify(graph, a, b)
    elif type(guard := compute(getattr(operator, holds), a, b)) is Node:
        graph.guards.append(guard)
    return answer


def _method(op: Any, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
        if type(self) is KeptSymbol or any(isinstance(x, np.generic | np.ndarray) for x in others):
            return op(*[self._pinned(), *others][:: -1 if is_reflected else 1])
        if not all(type(other) in (int, float, bool, *SYMBOLS) for other in others):
            return NotImplemented
        operands = [each.size if type(each) in SYMBOLS else each for each in (self, *others)]
        if op.__name__ in OPPOSITES:
            return _compare(self.graph, op.__name__, *operands)
        return as_symbol(self.graph, _calculate(op, *operands[:: -1 if is_reflected else 1]))

    return method


for _name in *ARITHMETIC, "and_", "or_", "xor", "lshift", "rshift":
    setattr(Symbol, f"__{_name.rstrip('_')}__", _method(getattr(operator, _name)))
    setattr(Symbol, f"__r{_name.rstrip('_')}__", _method(getattr(operator, _name), True))
for _name in *OPPOSITES, "neg", "pos", "abs", "invert":
    setattr(Symbol, f"__{_name}__", _method(getattr(operator, _name)))
for _op in round, math.floor, math.ceil, math.trunc:
    setattr(Symbol, f"__{_op.__name__}__", _method(_op))
