"""How a quantized weight lies in memory. Slicing and joining never copy its codes."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import gcd
from typing import TypeAlias

import torch
from torch import Tensor

from ... import _elementwise
from ..._scaled import Scaled

Sizes: TypeAlias = tuple[int, ...]

BLOCK = (128, 128)  # what `accelerate` quantizes in, and the commonest in FP8 checkpoints
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def count_blocks(shape: Sequence[int], block: Sequence[int]) -> Sizes:
    return tuple(-(-size // side) for size, side in zip(shape, block))


def _spliced(sizes: Sizes, axis: int, dropped: int, *inserted: int) -> Sizes:
    return (*sizes[:axis], *inserted, *sizes[axis + dropped :])


@dataclass(eq=False)
class Blocks:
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

    def values(self) -> Tensor:
        """In float32, on any device."""
        scale = Blocks(self.codes, self.scale.float(), self.block).refine((1,) * len(self.block))
        return self.codes.float() * scale.scale

    def assign(self, values: Tensor) -> None:
        _elementwise.quantize(values, self.codes.dtype, out=self.scaled)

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


def _from_bytes(parts: list[tuple[Tensor, torch.dtype]], block: Sizes) -> Blocks:
    codes, scale = (tensor.view(dtype) for tensor, dtype in parts)
    return Blocks(codes, scale, block)


@dataclass(eq=False)
class Joined:
    """Parts side by side along an axis: experts that a model stacks and a file stores apart."""

    parts: list[Storage]
    axis: int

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

    def assign(self, values: Tensor) -> None:
        for part, share in zip(self.parts, values.tensor_split(self.starts[1:-1], self.axis)):
            part.assign(share)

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


def map_tensors(storage: Storage, change: Callable[[Tensor], Tensor]) -> Storage:
    return storage.map(lambda leaf: Blocks(change(leaf.codes), change(leaf.scale), leaf.block))
