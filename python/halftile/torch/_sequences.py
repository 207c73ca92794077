"""Where the sequences of a continuous batch lie: in its rows, in its mask and in the cache."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class Sequences:
    """Causal, and end to end. Each one's queries are its last keys."""

    q_starts: Tensor
    kv_starts: Tensor
    window: int | None  # the most keys that a query sees

    @cached_property
    def lengths(self) -> Tensor:
        return self.kv_starts.diff()

    @cached_property
    def _queries(self) -> tuple[Tensor, Tensor]:
        """For each: its sequence, and the place of its own key among all keys."""
        owner = torch.repeat_interleave(self.q_starts.diff().long())
        return owner, torch.arange(len(owner)) + (self.kv_starts - self.q_starts)[1:][owner]

    def explain(self, mask: Tensor) -> bool:
        """Whether an added mask hides what they do, and does nothing else."""
        if mask.shape != (1, 1, int(self.q_starts[-1]), int(self.kv_starts[-1])):
            return False
        owner, last = self._queries
        first = self.kv_starts[owner].long()
        if self.window is not None:
            first = first.maximum(last - self.window + 1)
        hidden = torch.tensor(torch.finfo(mask.dtype).min, dtype=mask.dtype)
        parts = (each.split(ROWS_AT_ONCE) for each in (mask[0, 0], first, last))
        return all(_shows_only(hidden, *part) for part in zip(*parts))

    def with_new_slots(self, read: Tensor, written: Tensor) -> Tensor:
        """The cache's row for every key, from those that are `read` and those of the new keys."""
        return read.index_copy(0, self._queries[1], written)

    def page_table(self, slots: Tensor, page: int, positions: Tensor) -> Tensor | None:
        """The pages that hold each sequence's `slots`, or None if no table can say it.

        A window's cache is a ring. Its pages have the keys out of order, which is all one to a
        single query. Several would overwrite keys that they need.
        """
        lengths, longest = self.lengths.long(), int(self.lengths.max())
        owner = torch.repeat_interleave(lengths)
        place = torch.arange(len(slots)) - self.kv_starts[owner]
        if self.window is not None:
            is_ring = (lengths == self.window) & (self.q_starts.diff() == 1)
            turn = (positions[self.q_starts[1:] - 1] + 1) * is_ring
            place = (place + turn[owner]) % self.window
            if longest > self.window:
                return None
        table = slots.new_zeros((len(lengths), -(-longest // page)))
        entries = owner, place // page
        table[entries] = slots // page
        return table.int() if slots.equal(table[entries] * page + place % page) else None


def _shows_only(hidden: Tensor, rows: Tensor, first: Tensor, last: Tensor) -> bool:
    """Whether each row is zero from its `first` column to its `last`, and hidden elsewhere."""
    start, stop = int(first[0]), int(last[-1]) + 1
    columns = torch.arange(start, stop)
    expected = torch.where((columns < first[:, None]) | (columns > last[:, None]), hidden, 0)
    sides = rows[:, :start], rows[:, stop:]
    return rows[:, start:stop].maximum(hidden).equal(expected) and all(
        side.amax() <= hidden for side in sides if side.numel()
    )
