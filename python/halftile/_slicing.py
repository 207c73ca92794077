"""What an index into scaled data does to its scales."""

import operator
from types import EllipsisType
from typing import NamedTuple, SupportsIndex, TypeAlias

WHOLE_AXIS = -1

Item: TypeAlias = SupportsIndex | slice | EllipsisType | None
Key: TypeAlias = int | slice | None


class Axis(NamedTuple):
    """Element i of the axis has scale (i + origin) // block."""

    size: int
    block: int
    origin: int


class Selection(NamedTuple):
    """Part of an axis: the key into its scales, its new blocks, and whether it splits one."""

    key: Key
    block: int
    origin: int
    cut: bool


def _key(item: Item) -> Key:
    if item is None or isinstance(item, slice):
        return item
    is_array = getattr(item, "ndim", 0) > 0
    if is_array or isinstance(item, bool | EllipsisType) or not hasattr(item, "__index__"):
        raise TypeError(f"Scaled takes integers, slices, None and ... as indices, not {item!r}")
    return operator.index(item)


def expand(index: Item | tuple[Item, ...], rank: int) -> list[Key]:
    """The index with a key for every axis."""
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [place for place, item in enumerate(items) if item is Ellipsis]
    keys = [_key(item) for item in items if item is not Ellipsis]
    missing = rank - sum(key is not None for key in keys)
    if len(gaps) > 1 or missing < 0:
        raise IndexError(f"too many indices for a Scaled of rank {rank}")
    gap = gaps[0] if gaps else len(keys)
    keys[gap:gap] = [slice(None)] * missing
    return keys


def select(axis: Axis, key: int | slice) -> Selection:
    """Applies one key, which is known to be in range."""
    size, block, origin = axis
    if block == 1:
        return Selection(key, 1, 0, False)

    is_slice = isinstance(key, slice)
    kept = range(size)[key] if isinstance(key, slice) else range(key % size, key % size + 1)
    if block == WHOLE_AXIS:
        return Selection(slice(None) if is_slice else 0, block, 0, len(kept) < size)
    if not kept:
        return Selection(slice(0), block, 0, False)
    if kept.step != 1 and len(kept) > 1:
        raise ValueError(f"Scaled cannot step by {kept.step} along an axis in blocks of {block}")

    begin = origin + kept.start
    end = begin + len(kept)
    cut = (begin > origin and begin % block > 0) or (end < origin + size and end % block > 0)
    blocks = slice(begin // block, (end - 1) // block + 1)
    return Selection(blocks if is_slice else blocks.start, block, begin % block, cut)
