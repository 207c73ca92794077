"""A problem names each operand's axes by letters, as einsum does.

Answers are checked on a sample: `picks` gives the indices to keep along some of the letters.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data import Array, gaussian


@dataclass(frozen=True, kw_only=True)
class Problem(ABC):
    cold: bool = False  # its operands come from memory, not from a cache

    @property
    @abstractmethod
    def axes(self) -> str:
        """Such as "mk,nk->mn"."""

    @property
    @abstractmethod
    def sizes(self) -> dict[str, int]: ...

    @property
    @abstractmethod
    def picks(self) -> dict[str, Array]: ...

    @abstractmethod
    def formula(self, *operands: Tensor) -> Tensor:
        """The answer on the sample, given float64 samples of the operands."""

    @property
    def multiply_adds(self) -> float:
        return 0

    @property
    def share_read(self) -> float:
        """Of the operands' bytes."""
        return 1

    @property
    def operand_axes(self) -> list[str]:
        return self.axes.split("->")[0].split(",")

    @property
    def result_axes(self) -> str:
        return self.axes.split("->")[1]

    def shape(self, axes: str) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in axes)

    def indices(self, axes: str) -> tuple[Array, ...]:
        """Those of the sample, for a tensor with these axes."""
        return np.ix_(*(self.picks.get(axis, np.arange(self.sizes[axis])) for axis in axes))

    def sample(self, tensor: Array, axes: str) -> Array:
        return tensor.reshape(self.shape(axes))[self.indices(axes)].astype(np.float64)

    def exact(self, samples: Sequence[Array]) -> Array:
        return self.formula(*map(torch.from_numpy, samples)).numpy()

    def operands(self) -> list[Array]:
        """In f32."""
        return [gaussian(self.shape(axes), seed) for seed, axes in enumerate(self.operand_axes)]
