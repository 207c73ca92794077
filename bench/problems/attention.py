"""Attention, on Gaussian, hostile and real data."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from .. import activations
from ..data import Array, convert, dimensions, gaussian, page_table, spread
from .base import Problem


@dataclass(frozen=True)
class Attention(Problem):
    heads: int
    queries: int
    size: int
    causal: bool = False  # the last query stands at the last key
    keys: int = 0  # as many as the queries
    key_heads: int = 0  # as many as the heads
    batch: int = 1
    padded: bool = False  # the batch's key lengths run from a quarter up to all
    window: int | None = None  # the keys on either side that a query sees
    mask: Literal["boolean", "added"] | None = None  # one for all heads, without a pattern

    def __post_init__(self) -> None:
        object.__setattr__(self, "keys", self.keys or self.queries)
        object.__setattr__(self, "key_heads", self.key_heads or self.heads)

    def __str__(self) -> str:
        words = [
            dimensions(*[self.batch] * (self.batch > 1), self.heads, self.queries, self.size),
            self.keys != self.queries and f"{self.keys} keys",
            self.key_heads != self.heads and f"{self.key_heads} key heads",
            self.causal and "causal",
            self.padded and "padded",
            self.window is not None and f"window {self.window}",
            self.mask and f"{self.mask} mask",
        ]
        return ", ".join(word for word in words if word)

    @property
    def axes(self) -> str:
        return "bHld,bhsd,bhsd->bHld"

    @property
    def sizes(self) -> dict[str, int]:
        sizes = self.batch, self.heads, self.key_heads, self.queries, self.keys, self.size
        return dict(zip("bHhlsd", sizes))

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.size)

    @property
    def lengths(self) -> Array:
        return np.linspace(
            self.keys // 4 if self.padded else self.keys, self.keys, self.batch, dtype=int
        )

    @property
    def picks(self) -> dict[str, Array]:
        key_heads = spread(self.key_heads, 2)
        heads = (key_heads[:, None] * self.group + np.arange(self.group)).ravel()
        return {"H": heads, "h": key_heads, "l": spread(self.queries, 32)}

    @property
    def multiply_adds(self) -> float:
        first, end = self._visible(np.arange(self.queries))
        return 2 * self.heads * self.size * int((end - first).sum())

    @property
    def is_triangular(self) -> bool:
        """What every peer means by causal."""
        restricted = self.padded or self.mask or self.window is not None
        return self.causal and self.queries == self.keys and not restricted

    @property
    def needs_bias(self) -> bool:
        """Peers must be told by a mask which keys count."""
        restricted = self.causal or self.padded or self.mask or self.window is not None
        return bool(restricted) and not self.is_triangular

    def _visible(self, queries: Array) -> tuple[Array, Array]:
        """Where the keys of these queries begin and end, broadcast from [batch, 1, queries, 1]."""
        end = self.lengths[:, None, None, None]
        position = queries[:, None] + end - self.queries
        reach = self.keys + self.queries if self.window is None else self.window
        last = position if self.causal else position + reach
        return np.maximum(position - reach, 0), np.clip(last + 1, 0, end)

    def given_mask(self) -> Array | None:
        """[queries, keys]. Added ones hold values that every type has."""
        if self.mask is None:
            return None
        noise = gaussian((self.queries, self.keys), seed=3)
        noise[:, 0] = 0  # every query sees a key
        return noise > -1 if self.mask == "boolean" else np.round(noise * 4) / 4

    def bias(self, queries: Array) -> Array:
        """What these queries' scores gain from all options together: [batch, 1, queries, keys]."""
        first, end = self._visible(queries)
        key = np.arange(self.keys)
        bias = np.where((first <= key) & (key < end), np.float32(0), -np.inf)
        if (mask := self.given_mask()) is not None:
            bias += np.where(mask[queries], 0, -np.inf) if mask.dtype == bool else mask[queries]
        return bias

    def formula(self, *operands: Tensor) -> Tensor:
        q, k, v = operands
        scores = q @ k.repeat_interleave(self.group, 1).mT * self.scale
        weights = (scores + torch.from_numpy(self.bias(self.picks["l"]))).softmax(-1)
        return weights @ v.repeat_interleave(self.group, 1)


@dataclass(frozen=True, kw_only=True)
class HostileAttention(Attention):
    """Queries and keys of deviation 24, whose scores are too large for int16.

    It has a type because rounding such data to another changes the answer.
    """

    dtype: str

    def __str__(self) -> str:
        return f"{super().__str__()}, hostile {self.dtype} data"

    def operands(self) -> list[Array]:
        q, k, v = super().operands()
        return [convert(convert(x, self.dtype), "f32") for x in (q * 24, k * 24, v)]


@dataclass(frozen=True, kw_only=True)
class UnevenAttention(Attention):
    """Values that int16 cannot resolve in every channel."""

    values: Literal["sparse", "outlying"]

    def __str__(self) -> str:
        return f"{super().__str__()}, {self.values} values"

    def operands(self) -> list[Array]:
        q, k, v = super().operands()
        rare = gaussian(v.shape, seed=4) > 2.3  # one in a hundred
        return [q, k, np.where(rare, v * 128, v if self.values == "outlying" else 0)]


@dataclass(frozen=True, kw_only=True)
class PaddedByBias(Attention):
    """The first three quarters of the keys are hidden by adding `hidden`."""

    hidden: float

    def __str__(self) -> str:
        return f"{super().__str__()} of {self.hidden:g}"

    def given_mask(self) -> Array:
        row = np.where(np.arange(self.keys) < self.keys * 3 // 4, self.hidden, 0)
        return np.tile(row.astype(np.float32), (self.queries, 1))


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """The values are the keys' first channels, and every query sees every key."""

    value_size: int

    def __str__(self) -> str:
        return f"{super().__str__()}, values their first {self.value_size}"

    @property
    def axes(self) -> str:
        return "bHld,bhsd->bHlv"

    @property
    def sizes(self) -> dict[str, int]:
        return super().sizes | {"v": self.value_size}

    @property
    def multiply_adds(self) -> float:
        return super().multiply_adds * (self.size + self.value_size) / (2 * self.size)

    def formula(self, *operands: Tensor) -> Tensor:
        q, k = operands
        scores = q.reshape(*k.shape[:2], -1, self.size) @ k.mT * self.scale
        return (scores.softmax(-1) @ k[..., : self.value_size]).view(*q.shape[:-1], -1)


@dataclass(frozen=True, kw_only=True)
class Sequences(Attention):
    """Causal sequences, end to end. Packed, they are one call; otherwise each has its own."""

    steps: tuple[tuple[int, int], ...]  # each one's queries and keys

    def __str__(self) -> str:
        return f"{super().__str__()}, in {len(self.steps)} sequences"

    @property
    def starts(self) -> tuple[Array, Array]:
        """Of the queries, and of the keys."""
        q_starts, kv_starts = np.cumsum([(0, 0), *self.steps], 0).T.copy()
        return q_starts, kv_starts

    @property
    def picks(self) -> dict[str, Array]:
        return super().picks | {"l": np.union1d(spread(self.queries, 16), self.starts[0][1:] - 1)}

    def _visible(self, queries: Array) -> tuple[Array, Array]:
        q_starts, kv_starts = self.starts
        queries = queries[None, None, :, None]
        following = np.searchsorted(q_starts, queries, "right")
        return kv_starts[following - 1], kv_starts[following] - q_starts[following] + queries + 1


@dataclass(frozen=True)
class Append(Problem):
    """A token for each sequence, into pages. Keys and values lie along a first axis."""

    batch: int
    key_heads: int
    size: int
    page: int = 16
    pages: int = 4  # of each sequence

    def __str__(self) -> str:
        return f"{dimensions(self.batch, self.key_heads, 1, self.size)}, pages of {self.page}"

    @property
    def axes(self) -> str:
        return "tbhld,tphsd->tphsd"

    @property
    def sizes(self) -> dict[str, int]:
        pool = self.batch * self.pages
        return dict(zip("tbhldps", (2, self.batch, self.key_heads, 1, self.size, pool, self.page)))

    @property
    def picks(self) -> dict[str, Array]:
        return {}

    @property
    def table(self) -> Array:
        return page_table(self.batch, self.pages)

    @property
    def lengths(self) -> Array:
        return np.linspace(1, self.pages * self.page, self.batch, dtype=int)

    def operands(self) -> list[Array]:
        """int8 holds the new tokens exactly, with a scale for each."""
        new, caches = super().operands()
        new = np.clip(np.round(new * 32), -127, 127)
        new[..., 0] = 127
        return [new / 32, caches]

    def formula(self, *operands: Tensor) -> Tensor:
        new, caches = operands[0], operands[1].clone()
        for number, (pages, length) in enumerate(zip(self.table, self.lengths)):
            page, row = divmod(length - 1, self.page)
            caches[:, pages[page], :, row] = new[:, number, :, 0]
        return caches


@dataclass(frozen=True, kw_only=True)
class RealAttention(Attention):
    """A model's layers of one shape, as a batch."""

    model: str
    layers: range
    dtype: str

    def __str__(self) -> str:
        return f"{self.model} {super().__str__()}"

    def operands(self) -> list[Array]:
        captured = activations.layers(self.model)
        chosen = [captured[index] for index in self.layers]
        q = torch.stack(
            [layer.q[:, : self.queries] * (layer.scale / self.scale) for layer in chosen]
        )
        k = torch.stack([layer.k for layer in chosen])
        v = torch.stack([layer.v for layer in chosen])
        return [convert(convert(x.numpy(), self.dtype), "f32") for x in (q, k, v)]

    @property
    def picks(self) -> dict[str, Array]:
        return {"l": spread(self.queries, 16)}
