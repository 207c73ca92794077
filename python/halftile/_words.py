"""Integer weights that checkpoints pack into 32-bit words, as rows of bytes."""

from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._parts import Part, as_part, contiguous, of_kind, type_name

Bytes: TypeAlias = NDArray[np.uint8]

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word has each of its eight columns


def read_matrix(tensor: object, name: str, dtype: str | None = "int32") -> Part:
    matrix = as_part(tensor, name)
    if dtype not in (None, type_name(matrix)):
        raise TypeError(f"{name} is {type_name(matrix)}, but must be {dtype}")
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"{name} has shape {tuple(matrix.shape)}, but must be a matrix")
    return matrix


def check_shape(tensor: Part, name: str, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must have {shape}")


def format_of(bits: float, caller: str) -> Literal["int4", "uint8"]:
    if bits not in (4, 8):
        raise ValueError(f"{caller}: the codes have {bits:g} bits, but only 4 and 8 are read")
    return "int4" if bits == 4 else "uint8"


def row_bytes(words: Part) -> Bytes:
    return np.ascontiguousarray(words).view(np.uint8)


def fields(words: Part, bits: int) -> Bytes:
    """A byte for each field, from bit 0 on, along the last axis."""
    data = row_bytes(words)
    return data if bits == 8 else np.stack([data & 15, data >> 4], -1).reshape(len(data), -1)


def awq_fields(words: Part) -> Bytes:
    return fields(words, 4).reshape(len(words), -1, 8)[..., AWQ_NIBBLES].reshape(len(words), -1)


def awq_codes(words: Part) -> Part:
    """From `[K, N / 8]`. No step holds more than a few hundred rows of a byte for each code."""
    columns, step = len(words), 256
    codes = np.zeros((8 * words.shape[1], (columns + 1) // 2), np.uint8)
    for first in range(0, columns, step):
        some = awq_fields(words[first : first + step])
        some[:-1:2] |= some[1::2] << 4
        codes[:, first // 2 : (first + step) // 2] = some[::2].T
    return of_kind(codes, words)


def zero_points(by_group: Bytes, bits: int, model: Part) -> Part | None:
    """From `[groups, N]`. Symmetric weights store the middle code, and are quicker without it."""
    if (by_group == 1 << bits - 1).all():
        return None
    return of_kind(contiguous(by_group.T), model)


def find_group(g_idx: Any, group_size: int | None, columns: int, name: str) -> int | None:
    """The group's size, if either says it. `g_idx` has each column's group."""
    if g_idx is None:
        return group_size
    groups = np.asarray(as_part(g_idx, name))
    check_shape(groups, name, columns)
    size = max(int((groups == 0).sum()), 1)
    if (groups != np.arange(columns) // size).any():
        raise ValueError(
            f"{name} scatters a group's columns, as desc_act and actorder do, but they must be "
            "neighbours"
        )
    if group_size is not None and size != (
        columns if group_size == -1 else min(group_size, columns)
    ):
        raise ValueError(f"{name} has groups of {size}, but group_size is {group_size}")
    return size


def check_equal_groups(columns: int, groups: int, caller: str) -> None:
    """Two groups of 192 columns may be of 96 each, or of 128 and 64."""
    size = columns // groups
    if groups > 1 and (columns % groups or size.bit_count() != 1):
        raise ValueError(
            f"{caller}: {groups} groups may share {columns} columns in several ways; give g_idx "
            "or group_size"
        )
