"""How a quantized weight lies in memory. Slicing and joining never copy its codes.

It is one `Leaf`, or several that are `Joined`. blocks.py and groups.py have the kinds of leaf.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

Sizes: TypeAlias = tuple[int, ...]

LEAF = -1
TENSOR_NAMES = ("codes", "scale", "zero", "tensor_scale")


class NoSuchView(Exception):
    """Codes cannot be cut that way, and so the view is left to the values."""


def spliced(sizes: Sizes, axis: int, dropped: int, *inserted: int) -> Sizes:
    return (*sizes[:axis], *inserted, *sizes[axis + dropped :])


class _Shared:
    """What a product asks of any storage at every call, worked out once."""

    @property
    def first(self: Any) -> Leaf:
        return self if isinstance(self, Leaf) else self.parts[0].first

    @cached_property
    def has_codes(self) -> bool:
        """False for plain values, which a widened weight holds in their place."""
        return self.first.codes.itemsize == 1

    @cached_property
    def transposed(self: Any) -> Storage:
        """In the last two axes."""
        return self.transpose(len(self.shape) - 2, len(self.shape) - 1)

    @cached_property
    def matrices(self: Any) -> list[Storage]:
        """Those of a stack of experts."""
        return [self.narrow(0, i, i + 1).squeeze(0) for i in range(self.shape[0])]


@dataclass(eq=False)
class Leaf(_Shared, ABC):
    """Codes and their scales. A kind is built as `kind(codes, scale, *form, **other_tensors)`."""

    codes: Tensor
    scale: Tensor

    @property
    def tensors(self) -> dict[str, Tensor]:
        found = {name: getattr(self, name, None) for name in TENSOR_NAMES}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def with_tensors(self, change: Callable[[Tensor], Tensor], **others: Any) -> Self:
        return replace(self, **{name: change(t) for name, t in self.tensors.items()}, **others)

    def leaves(self) -> list[Leaf]:
        return [self]

    def map(self, change: Callable[[Any], Leaf]) -> Leaf:
        return change(self)

    def map_values(self, change: Callable[[Leaf, Tensor], Leaf], values: Tensor) -> Leaf:
        """As `map`, giving each leaf its share of `values`."""
        return change(self, values)

    @property
    @abstractmethod
    def shape(self) -> Sizes: ...

    @property
    @abstractmethod
    def form(self) -> tuple[Any, ...]:
        """All that is not in its tensors."""

    @property
    @abstractmethod
    def kind(self) -> str:
        """As `accelerate` names it."""

    @cached_property
    @abstractmethod
    def operand(self) -> Any:
        """As halftile's products take `[..., N, K]` weights. None if they cannot."""

    @abstractmethod
    def values(self) -> Tensor:
        """In float32, on any device."""

    @abstractmethod
    def encode(self, values: Tensor) -> Leaf:
        """Other values, with these very scales."""

    @abstractmethod
    def quantize(self, values: Tensor) -> Leaf:
        """Other values, with new scales of this form."""

    @abstractmethod
    def times(self, factor: float) -> Leaf | None:
        """The same codes with other scales. None if that would round them."""

    @abstractmethod
    def rows(self, chosen: Tensor) -> Leaf:
        """A copy of these places along the first axis."""

    @abstractmethod
    def narrow(self, axis: int, start: int, stop: int) -> Leaf: ...

    @abstractmethod
    def squeeze(self, axis: int) -> Leaf: ...

    @abstractmethod
    def unsqueeze(self, axis: int) -> Leaf: ...

    @abstractmethod
    def transpose(self, a: int, b: int) -> Leaf: ...


@dataclass(eq=False)
class Joined(_Shared):
    """Parts side by side along an axis: experts that a model stacks and a file stores apart."""

    parts: list[Storage]
    axis: int

    def __reduce__(self) -> tuple[object, ...]:
        return Joined, (self.parts, self.axis)

    @cached_property
    def starts(self) -> list[int]:
        """Of the parts, and then the end."""
        return [0, *accumulate(part.shape[self.axis] for part in self.parts)]

    @cached_property
    def shape(self) -> Sizes:
        return spliced(self.parts[0].shape, self.axis, 1, self.starts[-1])

    def leaves(self) -> list[Leaf]:
        return [leaf for part in self.parts for leaf in part.leaves()]

    def map(self, change: Callable[[Any], Leaf]) -> Joined:
        return Joined([part.map(change) for part in self.parts], self.axis)

    def values(self) -> Tensor:
        return torch.cat([part.values() for part in self.parts], self.axis)

    def map_values(self, change: Callable[[Leaf, Tensor], Leaf], values: Tensor) -> Joined:
        pairs = zip(self.parts, values.tensor_split(self.starts[1:-1], self.axis))
        return Joined([part.map_values(change, share) for part, share in pairs], self.axis)

    def narrow(self, axis: int, start: int, stop: int) -> Storage:
        if axis != self.axis:
            return Joined([part.narrow(axis, start, stop) for part in self.parts], self.axis)
        parts: list[Storage] = []
        for index in range(bisect_right(self.starts, start) - 1, bisect_left(self.starts, stop)):
            begin, end = self.starts[index : index + 2]
            parts.append(
                self.parts[index].narrow(axis, max(start - begin, 0), min(stop, end) - begin)
            )
        return join(parts, axis)

    def squeeze(self, axis: int) -> Joined:
        return Joined([part.squeeze(axis) for part in self.parts], self.axis - (axis < self.axis))

    def unsqueeze(self, axis: int) -> Joined:
        parts = [part.unsqueeze(axis) for part in self.parts]
        return Joined(parts, self.axis + (axis <= self.axis))

    def transpose(self, a: int, b: int) -> Joined:
        axis = {a: b, b: a}.get(self.axis, self.axis)
        return Joined([part.transpose(a, b) for part in self.parts], axis)


Storage: TypeAlias = Leaf | Joined


def join(parts: list[Storage], axis: int) -> Storage:
    """The parts are not empty."""
    return parts[0] if len(parts) == 1 else Joined(parts, axis)


def outline(stored: Storage) -> tuple[int, ...]:
    """How its leaves are joined: an axis, a number of parts and their outlines; or LEAF."""
    if isinstance(stored, Leaf):
        return (LEAF,)
    return stored.axis, len(stored.parts), *(n for part in stored.parts for n in outline(part))


def assemble(joins: Iterator[int], leaves: Iterator[Leaf]) -> Storage:
    """From an outline."""
    if (axis := next(joins)) == LEAF:
        return next(leaves)
    return Joined([assemble(joins, leaves) for _ in range(next(joins))], axis)


def map_tensors(storage: Storage, change: Callable[[Tensor], Tensor]) -> Storage:
    return storage.map(lambda leaf: leaf.with_tensors(change))
