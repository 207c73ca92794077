"""How a quantized weight lies in memory. Slicing and joining never copy its codes."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import gcd
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ... import _elementwise
from ..._scaled import Scaled

Sizes: TypeAlias = tuple[int, ...]

BLOCK = (128, 128)  # what `accelerate` quantizes in, and the commonest in FP8 checkpoints
LEAF = -1
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def count_blocks(shape: Sequence[int], block: Sequence[int]) -> Sizes:
    return tuple(-(-size // side) for size, side in zip(shape, block))


def _spliced(sizes: Sizes, axis: int, dropped: int, *inserted: int) -> Sizes:
    return (*sizes[:axis], *inserted, *sizes[axis + dropped :])


class _Shared:
    """What a product asks of either kind of storage at every call, worked out once."""

    @property
    def first(self: Any) -> Blocks:
        return self if isinstance(self, Blocks) else self.parts[0].first

    @cached_property
    def has_codes(self) -> bool:
        return self.first.codes.dtype in FP8_TYPES

    @cached_property
    def transposed(self: Any) -> Storage:
        """In the last two axes."""
        return self.transpose(len(self.shape) - 2, len(self.shape) - 1)

    @cached_property
    def matrices(self: Any) -> list[Storage]:
        """Those of a stack of experts."""
        return [self.narrow(0, i, i + 1).squeeze(0) for i in range(self.shape[0])]


@dataclass(eq=False)
class Blocks(_Shared):
    """Codes, and a scale for each block of them. The last block of an axis may be partial."""

    codes: Tensor
    scale: Tensor
    block: Sizes

    def __reduce__(self) -> tuple[object, ...]:
        """As bytes, since PyTorch cannot read FP8 tensors back from a plain pickle."""
        tensors = self.codes.detach(), self.scale.detach()
        parts = [(t.view(torch.uint8) if t.itemsize == 1 else t, t.dtype) for t in tensors]
        return _from_bytes, (parts, self.block)

    @property
    def shape(self) -> Sizes:
        return tuple(self.codes.shape)

    @cached_property
    def scaled(self) -> Scaled[Tensor]:
        return Scaled(self.codes, self.scale, self.block[-2:])

    @cached_property
    def scaled_transposed(self) -> Scaled[Tensor]:
        return self.transpose(0, 1).scaled

    def leaves(self) -> list[Blocks]:
        return [self]

    def map(self, change: Callable[[Blocks], Blocks]) -> Blocks:
        return change(self)

    def map_values(self, change: Callable[[Blocks, Tensor], Blocks], values: Tensor) -> Blocks:
        """As `map`, giving each leaf its share of `values`."""
        return change(self, values)

    def values(self) -> Tensor:
        """In float32, on any device."""
        return self.codes.float() * self._scale_of_each()

    def _scale_of_each(self) -> Tensor:
        return (
            Blocks(self.codes, self.scale.float(), self.block).refine((1,) * len(self.block)).scale
        )

    def encode(self, values: Tensor) -> Blocks:
        """Other values, with these very scales."""
        ratios = (values.float() / self._scale_of_each()).nan_to_num(0)
        codes = _elementwise.cast(ratios, self.codes.dtype, saturate=True)
        return Blocks(codes, self.scale, self.block)

    def quantize(self, values: Tensor) -> Blocks:
        """Other values, with new scales in these blocks and types."""
        codes, scale = (torch.empty_like(t, device="cpu") for t in (self.codes, self.scale))
        fresh = Blocks(codes, scale, self.block)
        _elementwise.quantize(values, codes.dtype, out=fresh.scaled)
        return fresh

    def refine(self, block: Sizes) -> Blocks:
        """The same values in other blocks, each of which lies within one of these."""
        scale = self.scale
        for axis, (old, new, size) in enumerate(zip(self.block, block, self.shape)):
            if old != new:
                scale = scale.index_select(
                    axis, torch.arange(0, size, new, device=scale.device) // old
                )
        return Blocks(self.codes, scale, block)

    def narrow(self, axis: int, start: int, stop: int) -> Blocks:
        side = self.block[axis]
        if start % side and start // side != (stop - 1) // side:
            finer = _spliced(self.block, axis, 1, gcd(side, start))
            return self.refine(finer).narrow(axis, start, stop)
        first, last = start // side, (stop - 1) // side
        return Blocks(
            self.codes.narrow(axis, start, stop - start),
            self.scale.narrow(axis, first, last + 1 - first),
            self.block,
        )

    def squeeze(self, axis: int) -> Blocks:
        block = _spliced(self.block, axis, 1)
        return Blocks(self.codes.squeeze(axis), self.scale.squeeze(axis), block)

    def unsqueeze(self, axis: int) -> Blocks:
        block = _spliced(self.block, axis, 0, 1)
        return Blocks(self.codes.unsqueeze(axis), self.scale.unsqueeze(axis), block)

    def transpose(self, a: int, b: int) -> Blocks:
        block = list(self.block)
        block[a], block[b] = block[b], block[a]
        return Blocks(self.codes.transpose(a, b), self.scale.transpose(a, b), tuple(block))


def unscaled(tensor: Tensor) -> Blocks:
    """As one block, with a scale of 1."""
    block = tuple(max(size, 1) for size in tensor.shape)
    with torch.inference_mode(False):
        ones = torch.ones(
            count_blocks(tensor.shape, block), dtype=torch.float32, device=tensor.device
        )
    return Blocks(tensor, ones, block)


def _from_bytes(parts: list[tuple[Tensor, torch.dtype]], block: Sizes) -> Blocks:
    codes, scale = (tensor.view(dtype) for tensor, dtype in parts)
    return Blocks(codes, scale, block)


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
        return _spliced(self.parts[0].shape, self.axis, 1, self.starts[-1])

    def leaves(self) -> list[Blocks]:
        return [leaf for part in self.parts for leaf in part.leaves()]

    def map(self, change: Callable[[Blocks], Blocks]) -> Joined:
        return Joined([part.map(change) for part in self.parts], self.axis)

    def values(self) -> Tensor:
        return torch.cat([part.values() for part in self.parts], self.axis)

    def map_values(self, change: Callable[[Blocks, Tensor], Blocks], values: Tensor) -> Joined:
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


Storage: TypeAlias = Blocks | Joined


def join(parts: list[Storage], axis: int) -> Storage:
    """The parts are not empty."""
    return parts[0] if len(parts) == 1 else Joined(parts, axis)


def outline(stored: Storage) -> tuple[int, ...]:
    """How its leaves are joined: an axis, a number of parts and their outlines; or LEAF."""
    if isinstance(stored, Blocks):
        return (LEAF,)
    return stored.axis, len(stored.parts), *(n for part in stored.parts for n in outline(part))


def assemble(joins: Iterator[int], leaves: Iterator[Blocks]) -> Storage:
    """From an outline."""
    if (axis := next(joins)) == LEAF:
        return next(leaves)
    return Joined([assemble(joins, leaves) for _ in range(next(joins))], axis)


def map_tensors(storage: Storage, change: Callable[[Tensor], Tensor]) -> Storage:
    return storage.map(lambda leaf: Blocks(change(leaf.codes), change(leaf.scale), leaf.block))
