"""Weights of 4 to 8 bits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from operator import index as as_integer
from types import EllipsisType
from typing import Any, Generic, Literal, NoReturn, TypeAlias, final, get_args

import numpy as np

from . import _words
from ._builtin import builtin
from ._parts import (
    Part,
    as_key,
    as_native,
    as_part,
    broadcast,
    contiguous,
    of_kind,
    reinterpret,
    take,
    type_name,
)
from ._types import Integers, T, Tensor

GgufFormat: TypeAlias = Literal["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"]
Format: TypeAlias = Literal["int8", "uint8", "int4", "mxfp4", "nvfp4"] | GgufFormat
Rows: TypeAlias = "Integers | slice | EllipsisType"

_CODES_PER_BYTE = {"int8": 1, "uint8": 1, "int4": 2, "mxfp4": 2, "nvfp4": 2}
_FP4_SCALES = {"mxfp4": "float8_e8m0fnu", "nvfp4": "float8_e4m3fn"}
_FP4_GROUPS = {"mxfp4": 32, "nvfp4": 16}

# As python/src/quantized.c reads it: the format, K, the group or 0, and the four tensors.
State: TypeAlias = tuple[str, int, int, Part, Any, Any, Any]


@builtin
def _quantized(new: Quantized[T]) -> None:
    """Checks the parts."""


def _as_bytes(format: str, codes: Part, scale: Part | None) -> Part:
    """Codes as rows of bytes, from the types and shapes that checkpoints give them."""
    is_fp4 = format in _FP4_SCALES
    others = ("int8", "float4_e2m1fn_x2") if is_fp4 else () if format == "int8" else ("int32",)
    if type_name(codes) in others:
        codes = reinterpret(codes, "uint8")
    if is_fp4 and scale is not None and codes.ndim > 2 and codes.shape[:-1] == scale.shape:
        return codes.reshape(*codes.shape[:-2], prod(codes.shape[-2:]))
    return codes


def _count_columns(format: str, codes: Part, shape: Sequence[int] | None) -> int:
    if shape is None:
        if format not in _CODES_PER_BYTE:
            raise ValueError(
                f"Quantized: format must be one of {(*_CODES_PER_BYTE,)}, or one of GGUF's with a "
                f"shape, not {format!r}"
            )
        return prod(codes.shape[-1:]) * _CODES_PER_BYTE[format]
    sizes = tuple(map(as_integer, shape))
    if not sizes or sizes[:-1] != codes.shape[:-1]:
        raise ValueError(f"Quantized: shape is {sizes}, but the codes have {tuple(codes.shape)}")
    return sizes[-1]


def _find_group(format: str, columns: int, scale: Part | None, block: Sequence[int] | None) -> int:
    if block is not None:
        sizes = tuple(map(as_integer, block))
        if len(sizes) != 2 or sizes[0] != 1:
            raise ValueError(f"Quantized: block is {sizes}, but must be (1, size)")
        return max(columns, 1) if sizes[1] == -1 else sizes[1]
    if format in _FP4_GROUPS or format not in _CODES_PER_BYTE:
        return _FP4_GROUPS.get(format, 0)
    groups = 1 if scale is None else max(prod(scale.shape[-1:]), 1)
    if columns % groups:
        raise ValueError(
            f"Quantized: {groups} scales cannot share {columns} columns equally; if the last group "
            "is shorter, give block"
        )
    return columns // groups


@final
class Quantized(Generic[T]):
    """Weights `[N, K]` or `[E, N, K]` of 4 to 8 bits, for `linear`, `pack` and `cast`.

    Along K, each group of weights has a `scale`, so that is `[..., N, groups]`. Nothing is copied.

        format           a weight is                     codes
        "int8"           (code - zero) * scale           int8
        "uint8", "int4"  the same                        uint8, or int32 words
        "mxfp4"          code * scale                    E2M1, as uint8 or int8
        "nvfp4"          code * (scale * tensor_scale)   the same

    Codes of 4 bits lie two to a byte, the first in the low half. `zero` has the scales' shape and a
    byte for each; it is the middle code unless given. FP4's scales may be given as uint8, and its
    codes as `[..., N, groups, bytes]`. `shape` is needed if the codes are padded, and
    `block=(1, size)` if the last group is shorter than the others.

    Indexing gives rows: a view for integers and slices, and a copy for arrays.

    >>> w = ht.Quantized("int4", np.uint8([[0x98], [0x0F]]), np.float16([[1], [2]]))
    >>> ht.cast(w[[1, 0]], "float32")
    array([[ 14., -16.],
           [  0.,   1.]], dtype=float32)
    """

    __slots__ = ("_state",)

    _state: State

    def __init__(
        self,
        format: Format,
        codes: T,
        scale: Tensor | None = None,
        *,
        zero: Tensor | None = None,
        tensor_scale: Tensor | float | None = None,
        shape: Sequence[int] | None = None,
        block: Sequence[int] | None = None,
    ) -> None:
        if isinstance(tensor_scale, int | float):
            tensor_scale = np.float32(tensor_scale)
        scales, zeros, factor = (
            None if given is None else as_part(given, f"Quantized: {name}")
            for name, given in dict(scale=scale, zero=zero, tensor_scale=tensor_scale).items()
        )
        if format in _FP4_SCALES and scales is not None and type_name(scales) == "uint8":
            scales = reinterpret(scales, _FP4_SCALES[format])
        data = _as_bytes(format, as_part(codes, "Quantized: codes"), scales)
        columns = _count_columns(format, data, shape)
        group = _find_group(format, columns, scales, block)
        self._state = format, columns, group, data, scales, zeros, factor
        _quantized(self)

    def __getstate__(self) -> State:
        return self._state

    def __setstate__(self, state: State) -> None:
        self._state = state

    @property
    def format(self) -> str:
        """Its name."""
        return self._state[0]

    @property
    def codes(self) -> T:
        """`[..., N, bytes]`."""
        return self._state[3]  # type: ignore[return-value]

    @property
    def scale(self) -> T | None:
        """None for GGUF's formats, whose blocks hold their scales."""
        return self._state[4]  # type: ignore[no-any-return]

    @property
    def zero(self) -> T | None:
        """The zero points, if there are any."""
        return self._state[5]  # type: ignore[no-any-return]

    @property
    def tensor_scale(self) -> T | None:
        """NVFP4's, which broadcasts to `[..., N]`."""
        return self._state[6]  # type: ignore[no-any-return]

    @property
    def block(self) -> tuple[int, int] | None:
        """The rows and columns for each element of `scale`."""
        return None if self.scale is None else (1, self._state[2])

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights."""
        return (*self._state[3].shape[:-1], self._state[1])

    @property
    def ndim(self) -> int:
        """That of the weights."""
        return self._state[3].ndim

    @property
    def nbytes(self) -> int:
        """The bytes of all its tensors."""
        return sum(part.nbytes for part in self._state[3:] if part is not None)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Quantized[T]]:
        """Python's own would take the IndexError for a row's columns as their end."""
        return (self[index] for index in range(len(self)))

    def __array__(self, *args: object, **options: object) -> NoReturn:
        """NumPy would otherwise make an array with an object for each row."""
        raise TypeError('a Quantized is not an array; halftile.cast(w, "float32") gives its values')

    def __repr__(self) -> str:
        parts = zip(("scale", "zero", "tensor_scale"), self._state[4:])
        shown = [f", {name}={type_name(t)}{list(t.shape)}" for name, t in parts if t is not None]
        return f"Quantized({self.format}{list(self.shape)}{''.join(shown)})"

    def __getitem__(self, index: Rows | tuple[Rows, ...]) -> Quantized[T]:
        keys = index if isinstance(index, tuple) else (index,)
        is_whole = len(keys) == self.ndim and type(keys[-1]) is slice and keys[-1] == slice(None)
        if is_whole or (keys and keys[-1] is ...):
            keys = keys[:-1]
        if len(keys) >= self.ndim or any(key is ... for key in keys):
            raise IndexError(
                "a Quantized gives whole rows; cast them to take some of their columns"
            )
        keys = tuple(map(as_key, keys))
        format, columns, group, codes, scale, zero, factor = self._state
        if factor is not None and prod(factor.shape) == 1:
            factor = factor.reshape(())
        elif factor is not None:
            factor = take(broadcast(factor, codes.shape[:-1])[..., None], keys)[..., 0]
        codes = take(codes, keys)
        if codes.ndim > 3:
            raise IndexError("a Quantized has at most three axes; flatten the index")
        scale, zero = (None if part is None else take(part, keys) for part in (scale, zero))
        rows: Quantized[T] = Quantized.__new__(Quantized)
        rows._state = format, columns, group, codes, scale, zero, factor
        return rows

    @staticmethod
    def from_gguf(data: T, format: GgufFormat, shape: Sequence[int]) -> Quantized[T]:
        """A view of a GGUF tensor's bytes, which are flat or have an axis for each of `shape`'s.

        `shape` ends with K, so it is the reverse of that in the file's header.

        >>> block = np.frombuffer(np.float16(0.5).tobytes() + bytes(range(32)), np.uint8)
        >>> ht.cast(ht.Quantized.from_gguf(block, "Q8_0", (1, 32)), "float32")[0, :3]
        array([0. , 0.5, 1. ], dtype=float32)
        """
        if format not in get_args(GgufFormat):
            raise ValueError(
                f"Quantized.from_gguf: format must be one of {get_args(GgufFormat)}, not {format!r}"
            )
        codes: Any = as_part(data, "Quantized.from_gguf: data")
        sizes = tuple(map(as_integer, shape))
        if codes.ndim == 1 and min(sizes, default=0) > 0:
            if len(codes) % (rows := prod(sizes[:-1])):
                raise ValueError(
                    f"Quantized.from_gguf: {len(codes)} bytes are not {rows} equal rows"
                )
            codes = codes.reshape(*sizes[:-1], len(codes) // rows)
        return Quantized(format, codes, shape=sizes)

    @staticmethod
    def from_gptq(
        qweight: T,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        *,
        group_size: int | None = None,
        checkpoint_format: Literal["gptq", "gptq_v2"] = "gptq",
    ) -> Quantized[T]:
        """A transposed copy of a GPTQ layer of 4 or 8 bits. The options are those of its config.

        Without `g_idx`, `group_size` is needed unless it is a power of two that divides K.
        """
        caller = "Quantized.from_gptq"
        if checkpoint_format not in ("gptq", "gptq_v2"):
            raise ValueError(
                f"{caller}: checkpoint_format is {checkpoint_format!r}, not 'gptq' or 'gptq_v2'"
            )
        words = _words.read_matrix(qweight, f"{caller}: qweight")
        zero_words = _words.read_matrix(qzeros, f"{caller}: qzeros")
        scale = _words.read_matrix(scales, f"{caller}: scales", None)
        rows = words.shape[1]
        _words.check_shape(scale, f"{caller}: scales", len(zero_words), rows)
        format = _words.format_of(32 * zero_words.shape[1] / rows, caller)
        bits = 32 * zero_words.shape[1] // rows
        zero = _words.fields(zero_words, bits)
        if checkpoint_format == "gptq":  # which stores each zero point less one
            if (zero == (1 << bits) - 1).any():
                raise ValueError(
                    f"{caller}: qzeros has a zero point of 0, which spoils its neighbours unless "
                    "checkpoint_format is 'gptq_v2'"
                )
            zero = zero + np.uint8(1)
        columns = len(words) * 32 // bits
        group = _words.find_group(g_idx, group_size, columns, f"{caller}: g_idx")
        if group is None:
            _words.check_equal_groups(columns, len(scale), caller)
        codes: Any = of_kind(_words.row_bytes(words.T), words)
        return Quantized(
            format,
            codes,
            contiguous(scale.T),
            zero=_words.zero_points(zero, bits, words),
            block=None if group is None else (1, group),
        )

    @staticmethod
    def from_awq(qweight: T, qzeros: Tensor, scales: Tensor) -> Quantized[T]:
        """A transposed copy of an AWQ layer of 4 bits, whose config has `"version": "gemm"`."""
        caller = "Quantized.from_awq"
        words = _words.read_matrix(qweight, f"{caller}: qweight")
        zero_words = _words.read_matrix(qzeros, f"{caller}: qzeros")
        scale = _words.read_matrix(scales, f"{caller}: scales", None)
        columns, rows = len(words), 8 * words.shape[1]
        _words.check_shape(scale, f"{caller}: scales", len(scale), rows)
        _words.check_shape(zero_words, f"{caller}: qzeros", len(scale), rows // 8)
        codes: Any = _words.awq_codes(words)
        zero = _words.zero_points(_words.awq_fields(zero_words), 4, words)
        return Quantized("int4", codes, contiguous(scale.T), zero=zero, shape=(rows, columns))

    @staticmethod
    def from_compressed_tensors(
        weight_packed: T,
        weight_scale: Tensor,
        *,
        weight_shape: Sequence[int] | Tensor | None = None,
        weight_zero_point: Tensor | None = None,
        weight_global_scale: Tensor | None = None,
        weight_g_idx: Tensor | None = None,
        num_bits: int = 4,
    ) -> Quantized[T]:
        """A view of a layer in one of compressed-tensors' packed formats: integers, MXFP4 or NVFP4.

        The arguments are named as its tensors are, and `num_bits` as in its config.
        """
        caller = "Quantized.from_compressed_tensors"
        codes: Any = _words.read_matrix(weight_packed, f"{caller}: weight_packed", None)
        scale = _words.read_matrix(weight_scale, f"{caller}: weight_scale", None)
        shape: Any = weight_shape if weight_shape is None else as_native(weight_shape)
        format: Format
        if type_name(codes) == "int32":
            if shape is None:
                raise TypeError(f"{caller}: integers need weight_shape")
            format = _words.format_of(num_bits, caller)
        elif type_name(codes) != "uint8":
            raise TypeError(
                f"{caller}: weight_packed is {type_name(codes)}, but packed codes are int32 or "
                "uint8; the format int-quantized is a Scaled"
            )
        elif weight_global_scale is None and type_name(scale) == _FP4_SCALES["nvfp4"]:
            raise TypeError(f"{caller}: NVFP4 needs weight_global_scale")
        else:
            format = "mxfp4" if weight_global_scale is None else "nvfp4"
        zero = factor = None
        if weight_zero_point is not None:
            words = _words.read_matrix(weight_zero_point, name := f"{caller}: weight_zero_point")
            _words.check_shape(words, name, (len(codes) * num_bits + 31) // 32, scale.shape[1])
            by_group = _words.fields(words.T, num_bits)[:, : len(codes)]
            zero = _words.zero_points(by_group, num_bits, codes)
        if weight_global_scale is not None:
            factor = 1 / as_part(weight_global_scale, f"{caller}: weight_global_scale")
        w = Quantized(format, codes, scale, zero=zero, tensor_scale=factor, shape=shape)
        _words.find_group(weight_g_idx, w._state[2], w.shape[1], f"{caller}: weight_g_idx")
        return w
