"""Types, layouts, and the values that problems are made of."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import ml_dtypes
import numpy as np
import torch

Array = np.ndarray[Any, Any]
Layout = Literal["dense", "pitched", "transposed", "nchw", "panels", "packed"]

FULL_NAMES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e4m3fnuz": "float8_e4m3fnuz",
    "e5m2fnuz": "float8_e5m2fnuz",
    "i8": "int8",  # of attention's caches only
}
TYPES = tuple(name for name in FULL_NAMES if name != "i8")
WIDE, HALVES, FP8 = TYPES[:3], TYPES[1:3], TYPES[3:]
# Types of weights only. GGUF's names are in capitals.
GGUF = ("Q4_0", "Q4_K", "MXFP4", "Q5_0", "Q5_K", "Q6_K", "Q8_0")
LOW_BIT = (*GGUF, "mxfp4", "nvfp4", "int4", "int8")
INT4_GROUP = 128
WHOLE = -1  # in a block
BLOCKS = [(WHOLE, WHOLE), (1, WHOLE), (128, 128), (1, 32)]  # the usual ones
PANEL = 16  # columns


@dataclass(frozen=True)
class Form:
    """How halftile is given a tensor."""

    dtype: str
    layout: Layout = "dense"
    block: tuple[int, int] | None = None  # of its scales
    page: int | None = None  # the keys in each of a cache's pages, which are shuffled

    def __str__(self) -> str:
        layout = "" if self.layout == "dense" else f" {self.layout}"
        pages = f" pages of {self.page}" if self.page else ""
        return self.dtype + (f" {block_name(self.block)}" if self.block else "") + layout + pages


def block_name(block: tuple[int, int]) -> str:
    names = {(WHOLE, WHOLE): "per tensor", (1, WHOLE): "per row"}
    return names.get(block, f"per {dimensions(*block)}")


def dimensions(*sizes: int) -> str:
    return "×".join(map(str, sizes))


def numpy_type(dtype: str) -> np.dtype[Any]:
    return ml_dtypes.finfo(FULL_NAMES[dtype]).dtype


def torch_type(dtype: str) -> torch.dtype:
    found: torch.dtype = getattr(torch, FULL_NAMES[dtype])
    return found


def to_numpy(tensor: torch.Tensor) -> Array:
    """A view, whatever the type."""
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize]
    return tensor.view(bits).numpy().view(str(tensor.dtype).removeprefix("torch."))


def to_torch(array: Array) -> torch.Tensor:
    """A view, whatever the type."""
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def convert(values: Array, dtype: str) -> Array:
    """A dense copy that starts on a cache line, as PyTorch's allocations do."""
    return to_numpy(torch.empty(values.shape, dtype=torch_type(dtype)).copy_(to_torch(values)))


def zeros(shape: tuple[int, ...], dtype: str) -> Array:
    return to_numpy(torch.zeros(shape, dtype=torch_type(dtype)))


@cache
def _samples(seed: int) -> Array:
    return np.random.default_rng(seed).standard_normal(1_000_003, np.float32)


def gaussian(shape: tuple[int, ...], seed: int, deviation: float = 1) -> Array:
    """Repeats after a prime number of elements, since drawing them all would take seconds."""
    count = math.prod(shape)
    return np.resize(_samples(seed)[:count] * np.float32(deviation), shape)


def page_table(sequences: int, pages: int) -> Array:
    """So many pages for each sequence, shuffled."""
    return np.random.default_rng(0).permutation(sequences * pages).reshape(sequences, pages)


def channels_first(images: Array) -> Array:
    return images.transpose(0, 3, 1, 2)


def channels_last(images: Array) -> Array:
    return images.transpose(0, 2, 3, 1)


def spread(size: int, count: int) -> Array:
    """At most `count` indices, from the first to the last."""
    return np.unique(np.linspace(0, size - 1, count).astype(int))
