"""What each format of checkpoint makes of a model's tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

# From the model's own keys and shapes to those of the files.
Rename: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]


class Layout(NamedTuple):
    tensors: dict[str, Tensor]
    scheme: dict[str, Any] | None  # the `quantization_config`, if any tensor holds codes
    kept: set[str]  # the model's keys of the weights that are sure to be there as codes
