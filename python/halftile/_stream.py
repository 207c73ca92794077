"""Random bits for stochastic rounding."""

from __future__ import annotations

import operator
import os
from array import array


def _unsigned(value: int, name: str) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"Stream: {name} must be an integer, not {value!r}") from None
    if not 0 <= value < 2**64:
        raise ValueError(f"Stream: {name} is {value}, but must be from 0 to 2**64 - 1")
    return value


class Stream:
    """Random bits for stochastic rounding, from `seed`, or from a fresh one if that is None.

    An element's bits are a hash of the seed and of `offset` plus its row-major index, the same on
    every machine. A call advances `offset` by the elements that it writes, so a loop never reuses
    noise, and threads may share a stream. A copy or a pickle replays from the same place.

    >>> stream = ht.Stream(seed=7)
    >>> rounded = ht.cast(np.full(1000, 0.1, np.float32), "bfloat16", stochastic=stream)
    >>> stream
    Stream(seed=7, offset=1000)
    """

    __slots__ = ("_state",)

    def __init__(self, seed: int | None = None, offset: int = 0) -> None:
        if seed is None:
            seed = int.from_bytes(os.urandom(8))
        self._state = array("Q", (_unsigned(seed, "seed"), _unsigned(offset, "offset")))

    @property
    def seed(self) -> int:
        """From 0 to 2**64 - 1."""
        return self._state[0]

    @property
    def offset(self) -> int:
        """The index of the next element's bits. It may be set."""
        return self._state[1]

    @offset.setter
    def offset(self, offset: int) -> None:
        self._state[1] = _unsigned(offset, "offset")

    def __reduce__(self) -> tuple[type[Stream], tuple[int, int]]:
        return type(self), (self.seed, self.offset)

    def __repr__(self) -> str:
        return f"Stream(seed={self.seed}, offset={self.offset})"
