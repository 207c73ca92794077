"""What a type checker makes of each kind of tensor. mypy reads this, and nothing runs it."""

from typing import Any, assert_type

import torch
from numpy.typing import NDArray

import halftile as ht


class Foreign:
    def __dlpack__(self, *, max_version: tuple[int, int] | None = None) -> object: ...


def results_are_of_the_first_kind(array: NDArray[Any], weight: torch.nn.Parameter) -> None:
    assert_type(ht.linear(array, weight), NDArray[Any])
    assert_type(ht.linear(weight, array), torch.Tensor)
    assert_type(ht.cast(ht.quantize(weight, "float8_e5m2"), "float32"), torch.Tensor)
    assert_type(ht.quantize(array, "int8"), ht.Scaled[NDArray[Any]])
    assert_type(ht.quantize(weight, "int4")[0], ht.Quantized[torch.Tensor])
    assert_type(ht.cast(ht.quantize(array, "int8", zero_point=True), "float32"), NDArray[Any])
    assert_type(ht.attention(weight, array, array), torch.Tensor)


def dlpack_goes_anywhere(x: Foreign) -> None:
    ht.rms_norm(ht.linear(x, x, x))
    ht.reduce([x, x])
    ht.attention(x, x, x, mask=x, return_lse=True)
    ht.cast(ht.Scaled(x, x)[0], "float32")
    ht.cast(x, out=x)
