"""A decoder's products, on activations and weights like its own."""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import Array, dimensions, gaussian, spread
from .base import Problem
from .products import Linear

DISTINCT_ROWS = 509  # of weights; a prime, so that a row read in another's place shows
OUTLIER_SHARE, OUTLIER_FACTOR = 1 / 128, 16  # of the activations' channels


@cache
def distinct_rows(k: int, operand: int) -> Array:
    """Weights repeat these, since quantizing a whole matrix can take a minute."""
    return gaussian((DISTINCT_ROWS, k), operand, deviation=k**-0.5)


@dataclass(frozen=True)
class Layer(Problem):
    """The activations, and then weights of one shape."""

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.shape(self.operand_axes[1])

    @property
    def weight_operands(self) -> range:
        return range(1, len(self.operand_axes))

    @cached_property
    def row_numbers(self) -> Array:
        """Which of the distinct rows each row of weights is."""
        rows = self.weight_shape[:-1]
        return np.arange(math.prod(rows)).reshape(rows) % DISTINCT_ROWS

    def repeat(self, rows: Array) -> Array:
        """New weights from their distinct rows, in any encoding."""
        numbers = torch.from_numpy(self.row_numbers)
        flat = torch.index_select(torch.from_numpy(rows.view(np.uint8)), 0, numbers.ravel())
        return flat.numpy().view(rows.dtype).reshape(*numbers.shape, -1)

    def sample_weights(self, rows: Array) -> Array:
        picked = self.row_numbers[self.indices(self.operand_axes[1][:-1])]
        return rows[picked].astype(np.float64)

    def operands(self) -> list[Array]:
        x, k = gaussian(self.shape(self.operand_axes[0]), 0), self.sizes["k"]
        outliers = np.random.default_rng(0).choice(k, math.ceil(k * OUTLIER_SHARE), replace=False)
        x[:, outliers] *= OUTLIER_FACTOR
        return [x, *(self.repeat(distinct_rows(k, operand)) for operand in self.weight_operands)]


@dataclass(frozen=True)
class Projection(Layer, Linear):
    pass


@dataclass(frozen=True)
class Gated(Layer):
    """silu(x · gate) times x · w."""

    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"gated {self.half}"

    @property
    def half(self) -> Projection:
        return Projection(self.m, self.n, self.k, cold=self.cold)

    @property
    def axes(self) -> str:
        return "mk,nk,nk->mn"

    @property
    def sizes(self) -> dict[str, int]:
        return self.half.sizes

    @property
    def picks(self) -> dict[str, Array]:
        return self.half.picks

    @property
    def multiply_adds(self) -> float:
        return 2 * self.half.multiply_adds

    def formula(self, *operands: Tensor) -> Tensor:
        x, w, gate = operands
        return F.silu(F.linear(x, gate)) * F.linear(x, w)


@dataclass(frozen=True)
class Experts(Layer):
    """Each token meets the `top` experts that it chose at random."""

    tokens: int
    experts: int
    top: int
    n: int
    k: int

    def __str__(self) -> str:
        tokens = f"{self.tokens} token" + "s" * (self.tokens > 1)
        return f"{tokens}, top {self.top} of {dimensions(*self.weight_shape)}"

    @property
    def axes(self) -> str:
        return "tk,enk->tjn"

    @property
    def sizes(self) -> dict[str, int]:
        return {"t": self.tokens, "e": self.experts, "j": self.top, "n": self.n, "k": self.k}

    @property
    def picks(self) -> dict[str, Array]:
        return {"t": spread(self.tokens, 16), "n": spread(self.n, 32)}

    @property
    def multiply_adds(self) -> float:
        return math.prod(self.shape("tjnk"))

    @property
    def share_read(self) -> float:
        return len(np.unique(self.choices[0])) / self.experts

    @cached_property
    def choices(self) -> Array:
        """[turns, tokens, top]. A lone token takes turns, so that its experts are never cached."""
        numbers = np.tile(np.arange(self.experts, dtype=np.int32), (self.tokens, 1))
        orders = np.random.default_rng(0).permuted(numbers, axis=1)
        turns = self.experts // self.top if self.tokens == 1 else 1
        return orders[:, : turns * self.top].reshape(-1, turns, self.top).swapaxes(0, 1).copy()

    def formula(self, *operands: Tensor) -> Tensor:
        x, w = operands
        chosen = torch.from_numpy(self.choices[0, self.picks["t"]])
        return torch.einsum("tk,tjnk->tjn", x, w[chosen])
