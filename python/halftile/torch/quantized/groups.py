"""Integer and 4-bit weights: a scale for each group of a layer's inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from ... import _elementwise
from ..._quantized import Quantized
from ..._scaled import Scaled
from .storage import Leaf, NoSuchView, Sizes, spliced

FORMATS = ("int8", "int4", "mxfp4", "nvfp4")  # a state_dict names one by its place here
# The group and the scales' type, which these formats fix.
FP4 = {"mxfp4": (32, torch.float8_e8m0fnu), "nvfp4": (16, torch.float8_e4m3fn)}
GROUP_STEP = 16  # an integer format's group is a multiple of this, or the whole row


@dataclass(eq=False)
class Groups(Leaf):
    """The parts of a `halftile.Quantized`, each of the weight's rank.

    They are views of tensors that have the inputs last, whatever the layer's own order: the
    kernels need a row's bytes side by side. FP4's scales are held as bytes, which every operator
    of PyTorch's can move. int8's codes are uint8, and greater by 128, where a file has them so.
    """

    format: str
    axis: int  # of the inputs
    columns: int  # how many there are
    group: int
    zero: Tensor | None = None
    tensor_scale: Tensor | None = None  # broadcasts to the rows

    def __reduce__(self) -> tuple[object, ...]:
        return Groups, (self.codes, self.scale, *self.form, self.zero, self.tensor_scale)

    @property
    def shape(self) -> Sizes:
        return spliced(tuple(self.codes.shape), self.axis, 1, self.columns)

    @property
    def form(self) -> tuple[str, int, int, int]:
        return self.format, self.axis, self.columns, self.group

    @property
    def kind(self) -> str:
        return self.format

    @property
    def is_by_rows(self) -> bool:
        """Whether the inputs are last, as in `nn.Linear`."""
        return self.axis == self.codes.ndim - 1

    @cached_property
    def operand(self) -> Quantized[Tensor] | None:
        return as_operand(*self.arguments()) if self.is_by_rows else None

    def arguments(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, str, int, int]:
        """As an operator takes the weight, with the inputs last."""
        w = self if self.is_by_rows else self.transpose(self.axis, self.codes.ndim - 1)
        return w.codes, w.scale, w.zero, w.tensor_scale, w.format, w.columns, w.group

    def values(self) -> Tensor:
        if self.codes.ndim == 1:
            return self.unsqueeze(0).values()[0]
        return _decode(*self.arguments()).transpose(self.axis, -1)

    def encode(self, values: Tensor) -> Groups:
        last = self.codes.ndim - 1
        w = self.transpose(self.axis, last)
        is_signed = self.format == "int8" and (self.zero is None or self.zero.dtype is torch.int8)
        dtype = torch.int8 if is_signed else torch.uint8
        w = replace(w, codes=torch.zeros(w.codes.shape, dtype=dtype, device="cpu"))
        out, rows = as_operand(*w.arguments()), values.transpose(self.axis, last)
        rows = rows.float() if rows.dtype is torch.float64 else rows
        _elementwise.quantize(rows, out=out, scale=out.scale)
        return w.transpose(self.axis, last)

    def quantize(self, values: Tensor) -> Groups:
        has_zero = self.zero is not None
        return in_groups(values, self.format, self.axis, self.group, has_zero, self.scale.dtype)

    def times(self, factor: float) -> Groups | None:
        name = "scale" if self.tensor_scale is None else "tensor_scale"
        old = getattr(self, name)
        is_bytes = old.dtype is torch.uint8
        exact = (old.view(torch.float8_e8m0fnu) if is_bytes else old).double() * factor
        for dtype in (torch.float8_e8m0fnu,) if is_bytes else (old.dtype, torch.float32):
            if (new := exact.to(dtype)).double().equal(exact):
                changes: Any = {name: new.view(torch.uint8) if is_bytes else new}
                return replace(self, **changes)
        return None

    def refine(self, group: int) -> Groups:
        """The same values in other groups, each of which lies within one of these."""
        within = torch.arange(0, self.columns, group, device=self.scale.device) // self.group
        zero = None if self.zero is None else self.zero.index_select(self.axis, within)
        return replace(
            self, scale=self.scale.index_select(self.axis, within), zero=zero, group=group
        )

    def _cut(self, axis: int, cut: Callable[[Tensor], Tensor]) -> Groups:
        if axis == self.axis:
            raise NoSuchView
        size = self.codes.shape[axis]
        return self.with_tensors(lambda t: cut(t) if t.shape[axis] == size else t)

    def rows(self, chosen: Tensor) -> Groups:
        return self._cut(0, lambda t: t.index_select(0, chosen))

    def narrow(self, axis: int, start: int, stop: int) -> Groups:
        return self._cut(axis, lambda t: t.narrow(axis, start, stop - start))

    def squeeze(self, axis: int) -> Groups:
        if axis == self.axis:
            raise NoSuchView
        return self.with_tensors(lambda t: t.squeeze(axis), axis=self.axis - (axis < self.axis))

    def unsqueeze(self, axis: int) -> Groups:
        return self.with_tensors(lambda t: t.unsqueeze(axis), axis=self.axis + (axis <= self.axis))

    def transpose(self, a: int, b: int) -> Groups:
        axis = {a: b, b: a}.get(self.axis, self.axis)
        return self.with_tensors(lambda t: t.transpose(a, b), axis=axis)


@contextmanager
def naming(name: str, kind: str) -> Iterator[None]:
    """Round the library's check of a weight whose parts were read from somewhere."""
    try:
        yield
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} is not a whole {kind} weight: {error}") from None


def as_operand(
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    tensor_scale: Tensor | None,
    format: str,
    columns: int,
    group: int,
) -> Quantized[Tensor]:
    is_unsigned = format == "int8" and codes.dtype is torch.uint8
    return Quantized(
        cast(Any, "uint8" if is_unsigned else format),
        codes if codes.stride(-1) == 1 else codes.contiguous(),
        scale.view(FP4[format][1]) if format in FP4 else scale,
        zero=zero,
        tensor_scale=None if tensor_scale is None else tensor_scale.squeeze(-1),
        shape=(*codes.shape[:-1], columns),
        block=(1, group),
    )


@torch.library.custom_op("halftile::dequantize", mutates_args=())
def _decode(
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    tensor_scale: Tensor | None,
    format: str,
    columns: int,
    group: int,
) -> Tensor:
    zero, tensor_scale = (None if t is None else t.cpu() for t in (zero, tensor_scale))
    operand = as_operand(codes.cpu(), scale.cpu(), zero, tensor_scale, format, columns, group)
    return _elementwise.cast(operand, "float32").to(codes.device).contiguous()


@_decode.register_fake
def _decoded(codes: Tensor, *others: Any) -> Tensor:
    return codes.new_empty((*codes.shape[:-1], others[-2]), dtype=torch.float32)


def from_operand(w: Any) -> Groups:
    """From a `Quantized` of tensors."""
    format, last, factor = w.format.removeprefix("u"), w.ndim - 1, w.tensor_scale
    if factor is not None:
        factor = factor.reshape(*[1] * (last - factor.ndim), *factor.shape, 1)
    scale = w.scale.view(torch.uint8) if format in FP4 else w.scale
    return Groups(w.codes, scale, format, last, w.shape[-1], w.block[1], w.zero, factor)


def in_groups(
    values: Tensor, format: str, axis: int, group: int, has_zero: bool, scale_dtype: torch.dtype
) -> Groups:
    """Quantizes a matrix or a stack. FP4 has no use for the last three arguments."""
    options: Any = {"block": (1, group), "scale_dtype": scale_dtype, "zero_point": has_zero}
    rows = values.transpose(axis, -1)
    made = _elementwise.quantize(rows, format, **({} if format in FP4 else options))
    if isinstance(made, Scaled):
        made = Quantized("int8", made.data.contiguous(), made.scale.contiguous(), block=(1, group))
    w = from_operand(made)
    if w.tensor_scale is not None:
        # Checkpoints hold its reciprocal. That of a reciprocal comes back to the last bit.
        w.tensor_scale = w.tensor_scale.reciprocal().reciprocal()
    return w.transpose(axis, rows.ndim - 1)
