"""A tensor whose values are computed only if something asks for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._private import new_wrapper


class Deferred(Tensor):
    """Any use computes it, once. From then on it stands for that result, in writes too."""

    compute: Callable[[], Tensor]
    result: Tensor | None = None

    @staticmethod
    def __new__(
        cls, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype
    ) -> Any:
        complaint = "halftile has not computed this tensor; clone it first"
        tensor = new_wrapper(cls, shape, complaint, dtype=dtype, device="cpu")
        tensor.compute = compute
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*computed(args), **computed(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return function(*computed(args), **computed(kwargs or {}))


def computed(value: Any) -> Any:
    """With plain tensors in place of the deferred ones, also within lists, tuples and dicts."""
    kind = type(value)
    if kind is Deferred:
        if value.result is None:
            value.result = value.compute()
            del value.compute  # it may hold much more than the result
        return value.result
    if kind is dict:
        return {key: computed(item) for key, item in value.items()}
    return kind(map(computed, value)) if kind in (list, tuple) else value
