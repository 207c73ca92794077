"""What an index into scaled data does to its scales."""

import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import SupportsIndex, TypeAlias

WHOLE_AXIS = -1

Item: TypeAlias = SupportsIndex | slice | EllipsisType | None
Key: TypeAlias = int | slice | None
# Plain tuples, since a cache is sliced for every token.
Axis: TypeAlias = tuple[int, int]  # block and origin: element i has scale (i + origin) // block

ALL = slice(None)


def _position(item: Item) -> int:
    is_array = getattr(item, "ndim", 0) > 0
    if is_array or isinstance(item, bool) or not isinstance(item, SupportsIndex):
        raise TypeError(f"Scaled takes integers, slices, None and ... as indices, not {item!r}")
    return operator.index(item)


def expand(index: Item | tuple[Item, ...], rank: int) -> list[Key]:
    """The index with a key for every axis."""
    keys: list[Key] = []
    gap = None
    for item in index if isinstance(index, tuple) else (index,):
        if item is None or type(item) is slice or type(item) is int:
            keys.append(item)
        elif item is not Ellipsis:
            keys.append(_position(item))
        elif gap is None:
            gap = len(keys)
        else:
            raise IndexError("an index into a Scaled may have only one ellipsis")
    missing = rank - len(keys) + keys.count(None)
    if missing < 0:
        raise IndexError(f"too many indices for a Scaled of rank {rank}")
    gap = len(keys) if gap is None else gap
    keys[gap:gap] = [ALL] * missing
    return keys


def _select(size: int, block: int, origin: int, key: int | slice) -> tuple[Key, int, bool]:
    """The key into the scales of an axis, its new origin, and whether a block is split."""
    is_slice = isinstance(key, slice)
    kept = range(size)[key] if isinstance(key, slice) else range(key % size, key % size + 1)
    if block == WHOLE_AXIS:
        return ALL if is_slice else 0, 0, len(kept) < size
    if not kept:
        return slice(0), 0, False
    if kept.step != 1 and len(kept) > 1:
        raise ValueError(f"Scaled cannot step by {kept.step} along an axis in blocks of {block}")

    begin = origin + kept.start
    end = begin + len(kept)
    cut = (begin > origin and begin % block > 0) or (end < origin + size and end % block > 0)
    blocks = slice(begin // block, (end - 1) // block + 1)
    return blocks if is_slice else blocks.start, begin % block, cut


def select(
    shape: Sequence[int], axes: Sequence[Axis], keys: Sequence[Key]
) -> tuple[list[Key], list[Axis], bool]:
    """The keys into the scales, the new axes, and whether a block is split. `keys` are in range."""
    scale_keys, kept, cut, place = [], [], False, 0
    for key in keys:
        block, origin = (1, 0) if key is None else axes[place]
        scale_key = key
        if block != 1 and key is not None and key is not ALL:
            scale_key, origin, splits = _select(shape[place], block, origin, key)
            cut |= splits
        scale_keys.append(scale_key)
        if type(key) is not int:
            kept.append((block, origin))
        place += key is not None
    return scale_keys, kept, cut
