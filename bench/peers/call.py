"""What a peer hands to the timer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..data import Array


@dataclass(frozen=True)
class Call:
    """A prepared computation, on its own copies of the operands."""

    run: Callable[[], object]  # what is timed
    read: Callable[[Any], Array]  # from what `run` returns, to the result in the problem's order
    quantized: tuple[
        Array, ...
    ] = ()  # the values of each weight's distinct rows, if it rounds them
    solves: int | None = None  # problems in one run, where it holds its own copies of cold weights

    def answer(self) -> Array:
        return self.read(self.run())

    def then(self, rearrange: Callable[[Array], Array]) -> Call:
        return replace(self, read=lambda returned: rearrange(self.read(returned)))


def borrowing(run: partial[Any], *memory: object) -> partial[Any]:
    """`run`, which now keeps alive the memory that a peer knows only by its address."""
    vars(run)["memory"] = memory
    return run


Recipe = Callable[[], Call]
