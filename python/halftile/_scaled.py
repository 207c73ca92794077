"""Tensors whose values are data times scales."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import Any, Generic, NoReturn, final

from ._builtin import builtin
from ._parts import Part, as_native, reinterpret, type_name
from ._slicing import WHOLE_AXIS, Axis, Item, Key, expand, select
from ._types import T, Tensor

Sizes = tuple[int, ...] | None


@builtin
def _scaled(new: Scaled[T], data: T, scale: Tensor | float, block: Sequence[int] | None) -> None:
    """Checks the parts, and sets them."""


@builtin
def _from_ipu(metadata_byte: int) -> tuple[str, float]:
    """The name of the type, and the scale."""


@builtin
def _to_ipu(scaled: Scaled[T]) -> int:
    """The metadata byte."""


@final
class Scaled(Generic[T]):
    """A tensor whose values are `data * scale`. Operations read it, and `quantize` writes it.

    Without `block`, `scale` has one element, or the rank of `data` and broadcasts to it. With
    `block=(rows, cols)` it has one value for each block of the last two axes; the last block may
    be partial, and -1 is the whole axis. `scale` is a number, or a tensor of float32, float16,
    bfloat16 or float8_e8m0fnu. Neither tensor is copied; one that comes through DLPack is kept as
    a NumPy array on its memory. `data` may also be int8, for `cast` and as weights.

    Indexing gives a view that carries its scales along, from the middle of a block too.

    >>> data = ht.cast(np.ones((4, 2), np.float32), "float8_e4m3fn")
    >>> w = ht.Scaled(data, np.float32([[2], [8]]), block=(2, 2))
    >>> ht.cast(w[1:, 0], "float32")
    array([2., 8., 8.], dtype=float32)
    """

    __slots__ = ("_block", "_cut", "_data", "_origin", "_scale")

    _data: Part
    _scale: Part
    _block: Sizes
    _origin: Sizes  # where in its block the first element lies; None for the start
    _cut: bool  # whether it shares a scale with elements outside it

    def __init__(self, data: T, scale: Tensor | float, block: Sequence[int] | None = None) -> None:
        _scaled(self, data, scale, block)

    def __getstate__(self) -> tuple[Part, Part, Sizes, Sizes, bool]:
        return self._data, self._scale, self._block, self._origin, self._cut

    def __setstate__(self, state: tuple[Part, Part, Sizes, Sizes, bool]) -> None:
        self._data, self._scale, self._block, self._origin, self._cut = state

    @property
    def data(self) -> T:
        """The stored codes."""
        return self._data  # type: ignore[return-value]

    @property
    def scale(self) -> T:
        """The scales; for a slice, those of the blocks that it touches."""
        return self._scale  # type: ignore[return-value]

    @property
    def block(self) -> tuple[int, ...] | None:
        """The elements for each scale along the last axes: two, unless a view moved them."""
        return self._block

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `data`."""
        return tuple(self._data.shape)

    @property
    def ndim(self) -> int:
        """That of `data`."""
        return self._data.ndim

    @property
    def nbytes(self) -> int:
        """The bytes of `data` and `scale`."""
        return self._data.nbytes + self._scale.nbytes

    def __len__(self) -> int:
        return len(self._data)

    def __array__(self, *args: object, **options: object) -> NoReturn:
        """NumPy would otherwise make an array with an object for each element."""
        raise TypeError('a Scaled is not an array; halftile.cast(x, "float32") gives its values')

    def __repr__(self) -> str:
        return (
            f"Scaled({type_name(self._data)}{list(self.shape)}, "
            f"scale={type_name(self._scale)}{list(self._scale.shape)}, block={self._block})"
        )

    def _axes(self) -> tuple[Part, list[Axis]]:
        """The scales at the rank of the data, and how they cover each axis."""
        shape, scale = self._data.shape, self._scale
        if scale.ndim != len(shape):
            scale = scale.reshape((1,) * len(shape))
        axes = [
            (1 if size == scales else WHOLE_AXIS, 0) for size, scales in zip(shape, scale.shape)
        ]
        if self._block:
            axes[-len(self._block) :] = zip(self._block, self._origin or repeat(0))
        return scale, axes

    def _view(self, data: Part, scale: Part, axes: Sequence[Axis], cut: bool) -> Scaled[T]:
        view: Scaled[T] = Scaled.__new__(Scaled)
        view._data, view._scale, view._block, view._origin, view._cut = data, scale, None, None, cut
        if self._block is not None:
            while len(axes) > 2 and axes[0][0] <= 1:
                axes = axes[1:]
            view._block, view._origin = zip(*axes) if axes else ((), ())
        elif self._scale.ndim != self._data.ndim:
            view._scale = self._scale
        return view

    def __getitem__(self, index: Item | tuple[Item, ...]) -> Scaled[T]:
        keys = expand(index, self._data.ndim)
        data = _index(self._data, keys)
        scale, axes = self._axes()
        scale_keys, kept, cut = select(self._data.shape, axes, keys)
        cut = (self._cut or cut) and 0 not in data.shape
        return self._view(data, _index(scale, scale_keys), kept, cut)

    def swapaxes(self, a: int, b: int) -> Scaled[T]:
        """A view with two axes exchanged.

        >>> ht.quantize(np.ones((6, 8), np.float32), "float8_e5m2", block=(1, 4)).swapaxes(0, 1)
        Scaled(float8_e5m2[8, 6], scale=float32[2, 6], block=(4, 1))
        """
        data = self._data.swapaxes(a, b)
        scale, axes = self._axes()
        axes[a], axes[b] = axes[b], axes[a]
        return self._view(data, scale.swapaxes(a, b), axes, self._cut)

    @staticmethod
    def from_ipu(codes: T, metadata_byte: int) -> Scaled[T]:
        """A view of the IPU's FP8 form: uint8 codes, and a byte for the format and the scale.

        Bit 7 is 1 for F143 (float8_e4m3fnuz) and 0 for F152 (float8_e5m2fnuz), and bits 5 to 0
        are a power of two from -32 to 31.

        >>> ht.cast(ht.Scaled.from_ipu(np.uint8([0x40, 0x48]), 0x83), "float32")
        array([ 8., 16.], dtype=float32)
        """
        name, scale = _from_ipu(metadata_byte)
        data = as_native(codes)
        given = type_name(data) if hasattr(data, "dtype") else type(data).__name__
        if given not in ("uint8", "int8", name):
            raise TypeError(f"Scaled.from_ipu: codes must be uint8, int8 or {name}, not {given}")
        return Scaled(reinterpret(data, name), scale)  # type: ignore[arg-type]

    def to_ipu(self) -> tuple[T, int]:
        """A uint8 view of the codes, and the metadata byte.

        The data must be a fnuz type, and the scale a single power of two that the byte can hold.

        >>> ht.quantize(np.float32([8, 16]), "float8_e4m3fnuz", scale=8).to_ipu()
        (array([64, 72], dtype=uint8), 131)
        """
        metadata_byte = _to_ipu(self)
        return reinterpret(self._data, "uint8"), metadata_byte  # type: ignore[return-value]


def _index(tensor: Part, keys: Sequence[Key]) -> Part:
    index: Any = (*keys, ...)  # the ellipsis keeps a single element a view
    view: Part = tensor[index]
    return view
