"""Linear layers, batched products and convolution."""

import math
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ..data import Array, dimensions, spread
from .base import Problem


@dataclass(frozen=True)
class Linear(Problem):
    m: int
    n: int
    k: int
    fused: bool = False  # with a bias and a ReLU

    def __str__(self) -> str:
        return dimensions(self.m, self.n, self.k) + ", bias and relu" * self.fused

    @property
    def axes(self) -> str:
        return "mk,nk,n->mn" if self.fused else "mk,nk->mn"

    @property
    def sizes(self) -> dict[str, int]:
        return {"m": self.m, "n": self.n, "k": self.k}

    @property
    def picks(self) -> dict[str, Array]:
        return {"m": spread(self.m, 32), "n": spread(self.n, 64)}

    @property
    def multiply_adds(self) -> float:
        return math.prod(self.sizes.values())

    def formula(self, *operands: Tensor) -> Tensor:
        out = F.linear(*operands)
        return out.relu_() if self.fused else out


@dataclass(frozen=True)
class Matmul(Problem):
    batch: int
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"matmul {self.batch} of {dimensions(self.m, self.n, self.k)}"

    @property
    def axes(self) -> str:
        return "bmk,bkn->bmn"

    @property
    def sizes(self) -> dict[str, int]:
        return {"b": self.batch, "m": self.m, "n": self.n, "k": self.k}

    @property
    def picks(self) -> dict[str, Array]:
        return {axis: spread(self.sizes[axis], 16) for axis in "bmn"}

    @property
    def multiply_adds(self) -> float:
        return math.prod(self.sizes.values())

    def formula(self, *operands: Tensor) -> Tensor:
        a, b = operands
        return a @ b


@dataclass(frozen=True)
class Conv(Problem):
    batch: int
    side: int
    inputs: int
    outputs: int
    kernel: tuple[int, int]
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    width: int = 0  # the same as the side
    padded: bool = True
    fused: bool = False  # with a bias and a ReLU

    def __str__(self) -> str:
        image = dimensions(self.side, self.width) if self.width else f"{self.side}²"
        words = [
            f"{dimensions(*self.kernel)} {self.inputs}→{self.outputs} at {image}",
            self.stride > 1 and f"stride {self.stride}",
            self.groups > 1 and f"{self.groups} groups",
            self.dilation > 1 and f"dilation {self.dilation}",
            f"batch {self.batch}",
            self.fused and "bias and relu",
        ]
        return ", ".join(word for word in words if word)

    @property
    def padding(self) -> tuple[int, int]:
        """None for even kernels, which embed patches."""
        height, width = (size // 2 * (size % 2) * self.dilation for size in self.kernel)
        return (height, width) if self.padded else (0, 0)

    @property
    def axes(self) -> str:
        return "nhwc,oyxg,o->nHWo" if self.fused else "nhwc,oyxg->nHWo"

    @property
    def sizes(self) -> dict[str, int]:
        image = self.side, self.width or self.side
        out = [
            (size + 2 * padding - (kernel - 1) * self.dilation - 1) // self.stride + 1
            for size, kernel, padding in zip(image, self.kernel, self.padding)
        ]
        x = self.batch, *image, self.inputs
        w = self.outputs, *self.kernel, self.inputs // self.groups
        return dict(zip("nhwcoyxgHW", (*x, *w, *out)))

    @property
    def picks(self) -> dict[str, Array]:
        outputs = spread(self.outputs, 16 if self.groups == 1 else self.outputs)
        return {"n": np.array([self.batch - 1]), "o": outputs}

    @property
    def multiply_adds(self) -> float:
        return math.prod(self.shape("nHWoyxg"))

    def formula(self, *operands: Tensor) -> Tensor:
        x, w = (operand.permute(0, 3, 1, 2) for operand in operands[:2])
        bias = operands[2] if self.fused else None
        out = F.conv2d(x, w, bias, self.stride, self.padding, self.dilation, self.groups)
        return (out.relu_() if self.fused else out).permute(0, 2, 3, 1)
