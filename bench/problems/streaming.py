"""Operations that pass over a matrix once."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import Array, block_name, convert, dimensions, spread
from .base import Problem

Activation = Literal["gelu_tanh", "gelu", "silu", "relu"]


@dataclass(frozen=True)
class Streaming(Problem):
    rows: int
    columns: int

    @property
    def axes(self) -> str:
        return "rc->rc"

    @property
    def sizes(self) -> dict[str, int]:
        return {"r": self.rows, "c": self.columns}

    @property
    def picks(self) -> dict[str, Array]:
        return {"r": spread(self.rows, max(2, 2**14 // self.columns))}

    def named(self, *words: object) -> str:
        return " ".join(str(word) for word in (*words, dimensions(self.rows, self.columns)) if word)


@dataclass(frozen=True)
class Cast(Streaming):
    source: str
    target: str
    stochastic: bool = False

    def __str__(self) -> str:
        return self.named(self.stochastic and "stochastic", "cast")

    def operands(self) -> list[Array]:
        return [convert(convert(x, self.source), "f32") for x in super().operands()]

    def formula(self, *operands: Tensor) -> Tensor:
        return operands[0]


@dataclass(frozen=True)
class Quantize(Streaming):
    target: str
    block: tuple[int, int]

    def __str__(self) -> str:
        return self.named("quantize", block_name(self.block))

    def formula(self, *operands: Tensor) -> Tensor:
        return operands[0]


@dataclass(frozen=True)
class ScaledAdd(Streaming):
    a: float = 1.0
    b: float = 0.25
    y_axes: Literal["rc", "c", "r1"] = "rc"
    stochastic: bool = False

    def __str__(self) -> str:
        y = {"rc": "", "c": "of a row", "r1": "of a column"}[self.y_axes]
        a = self.a != 1 and f"a={self.a}"
        return self.named(self.stochastic and "stochastic", "scaled_add", a, y)

    @property
    def axes(self) -> str:
        return f"rc,{self.y_axes}->rc"

    @property
    def sizes(self) -> dict[str, int]:
        return super().sizes | {"1": 1}

    def formula(self, *operands: Tensor) -> Tensor:
        x, y = operands
        return self.a * x + self.b * y


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    result: Tensor = getattr(F, activation)(x)
    return result


@dataclass(frozen=True)
class Reduce(Streaming):
    activation: Activation = "gelu_tanh"
    partials: int = 4

    def __str__(self) -> str:
        return self.named("reduce", self.partials, "+ bias +", self.activation)

    @property
    def axes(self) -> str:
        return "rc," * self.partials + "c->rc"

    def formula(self, *operands: Tensor) -> Tensor:
        return activate(sum(operands[1:], operands[0]), self.activation)


@dataclass(frozen=True)
class LayerNorm(Streaming):
    eps = 1e-5

    def __str__(self) -> str:
        return self.named("layer_norm")

    @property
    def axes(self) -> str:
        return "rc,c,c->rc"

    def formula(self, *operands: Tensor) -> Tensor:
        x, weight, bias = operands
        return F.layer_norm(x, weight.shape, weight, bias, self.eps)


@dataclass(frozen=True)
class RmsNorm(Streaming):
    eps = 1e-6

    def __str__(self) -> str:
        return self.named("rms_norm")

    @property
    def axes(self) -> str:
        return "rc,c->rc"

    def formula(self, *operands: Tensor) -> Tensor:
        x, weight = operands
        return F.rms_norm(x, weight.shape, weight, self.eps)


@dataclass(frozen=True)
class ResidualNorm(Streaming):
    """Operands: x, weight, residual."""

    def __str__(self) -> str:
        return self.named("rms_norm of a residual")

    @property
    def axes(self) -> str:
        return "rc,c,rc->rc"

    def formula(self, *operands: Tensor) -> Tensor:
        x, weight, residual = operands
        return F.rms_norm(residual + x, weight.shape, weight, RmsNorm.eps)


@dataclass(frozen=True)
class Rope(Streaming):
    """A row is a token's heads, as a projection leaves them, and `columns` is a head's depth."""

    heads: int = 32
    interleaved: bool = False

    def __str__(self) -> str:
        return self.named(self.interleaved and "interleaved", "rope,", self.heads, "heads of")

    @property
    def axes(self) -> str:
        return "rhc,r1p,r1p->rhc"

    @property
    def sizes(self) -> dict[str, int]:
        return super().sizes | {"h": self.heads, "p": self.columns // 2, "1": 1}

    def operands(self) -> list[Array]:
        x, angles, _ = super().operands()
        return [x, np.cos(angles), np.sin(angles)]

    def members(self, x: Tensor) -> tuple[Tensor, ...]:
        """The first of each pair, and the second."""
        return (x[..., ::2], x[..., 1::2]) if self.interleaved else x.chunk(2, -1)

    def formula(self, *operands: Tensor) -> Tensor:
        x, cos, sin = operands
        a, b = self.members(x)
        turned = a * cos - b * sin, b * cos + a * sin
        return torch.stack(turned, -1 if self.interleaved else -2).flatten(-2)


@dataclass(frozen=True)
class SoftmaxBlock(Streaming):
    scale = 0.5

    def __str__(self) -> str:
        return self.named("softmax_block")

    def formula(self, *operands: Tensor) -> Tensor:
        scores = self.scale * operands[0]
        return torch.exp(scores - scores.amax(-1, keepdim=True))


@dataclass(frozen=True)
class MergeBlock(Streaming):
    """Operands: values, row_max, row_sum, acc, acc_max, acc_sum."""

    def __str__(self) -> str:
        return self.named("merge_block")

    @property
    def axes(self) -> str:
        return "rc,r,r,rc,r,r->rc"

    def formula(self, *operands: Tensor) -> Tensor:
        values, row_max, _, acc, acc_max, _ = operands
        top = torch.maximum(acc_max, row_max)
        return (acc_max - top).exp()[:, None] * acc + (row_max - top).exp()[:, None] * values


@dataclass(frozen=True)
class MergeAttention(Streaming):
    """Operands: two results, then their two lses."""

    def __str__(self) -> str:
        return self.named("merge_attention")

    @property
    def axes(self) -> str:
        return "rc,rc,r,r->rc"

    def formula(self, *operands: Tensor) -> Tensor:
        first, second, first_lse, second_lse = operands
        return torch.lerp(first, second, torch.sigmoid(second_lse - first_lse)[:, None])
