"""Weights of 4 to 8 bits. A layer's distinct rows are quantized once, and then repeated."""

from functools import cache
from typing import Any

import numpy as np

import halftile as ht

from .data import GGUF, INT4_GROUP, Array, Form
from .problems.layers import Layer, distinct_rows


@cache
def blocks(dtype: str, k: int, operand: int) -> tuple[Array, Array]:
    """GGUF's bytes from ggml's own quantizer, and the values that ggml reads in them."""
    from . import ggml  # only those who need it have built it

    data = ggml.quantize(distinct_rows(k, operand), dtype)
    return data, ggml.dequantize(data, dtype)


@cache
def _own_rows(dtype: Any, block: tuple[int, int] | None, k: int, operand: int) -> tuple[Any, Array]:
    rows = ht.quantize(distinct_rows(k, operand), dtype, block=block)
    return rows, ht.cast(rows, "float32")


def weights(problem: Layer, operand: int, form: Form) -> tuple[Any, Array]:
    """As halftile takes them, in new memory, and the values of their distinct rows."""
    dtype: Any = form.dtype
    shape = problem.weight_shape
    if dtype in GGUF:
        data, values = blocks(dtype, shape[-1], operand)
        return ht.Quantized.from_gguf(problem.repeat(data), dtype, shape), values
    rows, values = _own_rows(dtype, form.block, shape[-1], operand)
    scales = problem.repeat(rows.scale)
    if isinstance(rows, ht.Scaled):
        return ht.Scaled(problem.repeat(rows.data), scales, rows.block), values
    others = {"tensor_scale": rows.tensor_scale, "block": rows.block}
    return ht.Quantized(dtype, problem.repeat(rows.codes), scales, **others), values


@cache
def integers(dtype: str, k: int) -> tuple[Array, Array, Array]:
    """For the peers: signed codes, scales and values. int8 has a scale a row."""
    rows = distinct_rows(k, 1)
    group, largest = {"int8": (k, 127), "int4": (INT4_GROUP, 7)}[dtype]
    groups = rows.reshape(len(rows), -1, group)
    scales = np.abs(groups).max(-1, keepdims=True) / np.float32(largest)
    codes = np.rint(groups / scales).astype(np.int8)
    return codes.reshape(rows.shape), scales[..., 0], (codes * scales).reshape(rows.shape)


def nibbles(codes: Array) -> Array:
    """int4 codes plus 8, two to a byte, the first in the low half."""
    unsigned = (codes + 8).view(np.uint8)
    return unsigned[:, ::2] | unsigned[:, 1::2] << 4


def activations(x: Array) -> tuple[Array, float]:
    """Unsigned codes and their one scale, as static quantization has them. 128 stands for 0."""
    scale = float(np.abs(x).max()) / 127
    return (np.rint(x / scale) + 128).astype(np.uint8), scale
