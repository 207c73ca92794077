"""FP8 weights: a byte for each, and a scale for each block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd

import torch
from torch import Tensor

from ... import _elementwise
from ..._scaled import Scaled
from .storage import Leaf, Sizes, spliced

BLOCK = (128, 128)  # what `accelerate` quantizes in, and the commonest in FP8 checkpoints
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FP8_NAMES = {str(dtype).removeprefix("torch."): dtype for dtype in FP8_TYPES}


def count_blocks(shape: Sequence[int], block: Sequence[int]) -> Sizes:
    return tuple(-(-size // side) for size, side in zip(shape, block))


@dataclass(eq=False)
class Blocks(Leaf):
    """Codes, and a scale for each block of them. The last block of an axis may be partial."""

    block: Sizes

    def __reduce__(self) -> tuple[object, ...]:
        """As bytes, since PyTorch cannot read FP8 tensors back from a plain pickle."""
        tensors = self.codes.detach(), self.scale.detach()
        parts = [(t.view(torch.uint8) if t.itemsize == 1 else t, t.dtype) for t in tensors]
        return _from_bytes, (parts, self.block)

    @property
    def shape(self) -> Sizes:
        return tuple(self.codes.shape)

    @property
    def form(self) -> tuple[Sizes]:
        return (self.block,)

    @property
    def kind(self) -> str:
        return str(self.codes.dtype).removeprefix("torch.")

    @cached_property
    def operand(self) -> Scaled[Tensor]:
        return Scaled(self.codes, self.scale, self.block[-2:])

    def values(self) -> Tensor:
        return self.codes.float() * self._scale_of_each()

    def _scale_of_each(self) -> Tensor:
        return (
            Blocks(self.codes, self.scale.float(), self.block).refine((1,) * len(self.block)).scale
        )

    def encode(self, values: Tensor) -> Blocks:
        ratios = (values.float() / self._scale_of_each()).nan_to_num(0)
        codes = _elementwise.cast(ratios, self.codes.dtype, saturate=True)
        return Blocks(codes, self.scale, self.block)

    def quantize(self, values: Tensor) -> Blocks:
        codes, scale = (torch.empty_like(t, device="cpu") for t in (self.codes, self.scale))
        fresh = Blocks(codes, scale, self.block)
        _elementwise.quantize(values, codes.dtype, out=fresh.operand)
        return fresh

    def times(self, factor: float) -> Blocks | None:
        scale = self.scale.float() * factor
        is_exact = scale.double().equal(self.scale.double() * factor)
        return Blocks(self.codes, scale, self.block) if is_exact else None

    def refine(self, block: Sizes) -> Blocks:
        """The same values in other blocks, each of which lies within one of these."""
        scale = self.scale
        for axis, (old, new, size) in enumerate(zip(self.block, block, self.shape)):
            if old != new:
                scale = scale.index_select(
                    axis, torch.arange(0, size, new, device=scale.device) // old
                )
        return Blocks(self.codes, scale, block)

    def rows(self, chosen: Tensor) -> Blocks:
        codes = self.codes.index_select(0, chosen)
        scale = self.scale.index_select(0, chosen // self.block[0])
        return Blocks(codes, scale, spliced(self.block, 0, 1, 1))

    def narrow(self, axis: int, start: int, stop: int) -> Blocks:
        side = self.block[axis]
        if start % side and start // side != (stop - 1) // side:
            finer = spliced(self.block, axis, 1, gcd(side, start))
            return self.refine(finer).narrow(axis, start, stop)
        first, last = start // side, (stop - 1) // side
        return Blocks(
            self.codes.narrow(axis, start, stop - start),
            self.scale.narrow(axis, first, last + 1 - first),
            self.block,
        )

    def squeeze(self, axis: int) -> Blocks:
        block = spliced(self.block, axis, 1)
        return Blocks(self.codes.squeeze(axis), self.scale.squeeze(axis), block)

    def unsqueeze(self, axis: int) -> Blocks:
        block = spliced(self.block, axis, 0, 1)
        return Blocks(self.codes.unsqueeze(axis), self.scale.unsqueeze(axis), block)

    def transpose(self, a: int, b: int) -> Blocks:
        block = list(self.block)
        block[a], block[b] = block[b], block[a]
        return Blocks(self.codes.transpose(a, b), self.scale.transpose(a, b), tuple(block))


def in_blocks(values: Tensor, dtype: torch.dtype) -> Blocks:
    scaled = _elementwise.quantize(values, dtype, block=BLOCK)
    return Blocks(scaled.data, scaled.scale, (1,) * (values.ndim - 2) + BLOCK)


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
