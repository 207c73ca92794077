"""Names for annotations. Those that mention torch are strings, so that it is never imported."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

    from ._scaled import Scaled
    from ._stream import Stream


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> object: ...


# The kind of the first input, which is the kind of the result. The last is an array, or `out`.
T = TypeVar("T", NDArray[Any], "torch.Tensor", SupportsDLPack)

Tensor: TypeAlias = "NDArray[Any] | np.generic | torch.Tensor | SupportsDLPack"
Input: TypeAlias = "Tensor | Scaled[Any]"
Number: TypeAlias = "float | Input"
Integers: TypeAlias = "int | Sequence[int] | Tensor"
Pages: TypeAlias = "Tensor | Sequence[Sequence[int]]"
DType: TypeAlias = "str | np.dtype[Any] | type[np.generic] | torch.dtype"
Stochastic: TypeAlias = "Stream | bool | None"

Activation: TypeAlias = Literal["gelu_tanh", "gelu", "silu", "relu"] | None
Layout: TypeAlias = Literal["rows", "panels"]
Math: TypeAlias = Literal["default", "strict", "fast", "int8"]
Pair: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[Pair] | Literal["same", "valid"]
