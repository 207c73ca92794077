"""What `accelerate`'s arguments ask of each weight."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._types import DType
from .blocks import FP8_NAMES, in_blocks
from .groups import FORMATS, FP4, GROUP_STEP, Groups, in_groups
from .storage import Leaf

DEFAULT_GROUP = 32
WHOLE_ROW = -1
LARGEST = 2.0**126  # that `halftile.quantize` takes


@dataclass(frozen=True)
class Recipe:
    kind: str
    group_size: int | None
    zero_point: bool

    def why_not(self, columns: int) -> str:
        """Empty if a weight with so many inputs can be quantized."""
        if self.kind in FP4 and columns % (group := self._group(columns)):
            return f"not {self.kind}, whose groups of {group} do not divide its {columns} inputs"
        return ""

    def can_hold(self, values: Tensor) -> bool:
        """A code may round a weight up, and that must not overflow the weight's type."""
        most = min(torch.finfo(values.dtype).max / 2, LARGEST)
        return self.kind in FP8_NAMES or all(abs(end.item()) <= most for end in values.aminmax())

    def gives(self, leaf: Leaf) -> bool:
        """Whether a weight that is quantized already has all that was asked for."""
        if isinstance(leaf, Groups):
            is_coarser = self.group_size is not None and leaf.group > self._group(leaf.columns)
            if is_coarser or (self.zero_point and leaf.zero is None):
                return False
        return leaf.kind == self.kind

    def _group(self, columns: int) -> int:
        if self.kind in FP4:
            return FP4[self.kind][0]
        if self.group_size == WHOLE_ROW:
            return columns
        return min(self.group_size or DEFAULT_GROUP, columns)

    def quantize(self, values: Tensor, axis: int) -> Leaf:
        """`axis` has the inputs."""
        if self.kind in FP8_NAMES:
            return in_blocks(values, FP8_NAMES[self.kind])
        # transformers rounds a checkpoint's scales to the model's type.
        scale_dtype = torch.float16 if values.dtype is torch.float16 else torch.bfloat16
        group = self._group(values.shape[axis])
        return in_groups(values, self.kind, axis, group, self.zero_point, scale_dtype)


def read_recipe(
    argument: str, dtype: DType, group_size: int | None = None, zero_point: bool = False
) -> Recipe:
    kinds = (*FORMATS, *FP8_NAMES)
    kind = getattr(dtype, "__name__", str(dtype).removeprefix("torch."))
    if kind not in kinds:
        raise ValueError(f"accelerate: {argument} must be one of {kinds}, not {dtype!r}")
    if zero_point and kind != "int4":
        raise ValueError(f"accelerate: zero_point is for int4, not for {kind}")
    if group_size is not None:
        if kind not in ("int8", "int4"):
            raise ValueError(f"accelerate: group_size is for int8 and int4; {kind} has its own")
        is_multiple = type(group_size) is int and group_size > 0 and group_size % GROUP_STEP == 0
        if not is_multiple and group_size != WHOLE_ROW:
            raise ValueError(
                f"accelerate: group_size must be a multiple of {GROUP_STEP}, or {WHOLE_ROW} for "
                f"whole rows, not {group_size!r}"
            )
    return Recipe(kind, group_size, bool(zero_point))
