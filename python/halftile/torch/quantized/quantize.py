"""Chooses the weights that `accelerate` quantizes, and quantizes them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray
from torch import Tensor, nn

from ... import _elementwise
from ..._types import DType
from .._routes import FLOAT_TYPES, is_plain
from .state import store_weight
from .storage import BLOCK, FP8_TYPES, Blocks
from .tensor import Fp8Tensor

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fp8_type(weights: DType) -> torch.dtype:
    """The type that the argument of `accelerate` names."""
    types = {str(dtype).removeprefix("torch."): dtype for dtype in FP8_TYPES}
    name = getattr(weights, "__name__", str(weights).removeprefix("torch."))
    if name not in types:
        raise ValueError(f"accelerate: weights must be one of {tuple(types)}, not {weights!r}")
    return types[name]


def choose_weights(
    model: nn.Module, candidates: Mapping[nn.Module, Sequence[str]], dtype: torch.dtype
) -> list[tuple[nn.Module, str]]:
    """Those of the modules' named weights that are neither tied nor quantized already."""
    tied, chosen = _tied(model), []
    for path, module in model.named_modules():
        for label, weight in module.named_parameters(path, recurse=False):
            name = label.rpartition(".")[2]
            if name not in candidates.get(module, ()) or not weight.numel():
                continue
            _check_weight(label, weight, dtype)
            if not isinstance(weight, Fp8Tensor) and id(weight) not in tied:
                chosen.append((module, name))
    return chosen


def _check_weight(label: str, weight: Tensor, dtype: torch.dtype) -> None:
    if isinstance(weight, Fp8Tensor):
        if weight.codes0.dtype is not dtype:
            raise ValueError(
                f"accelerate: {label} is {weight.codes0.dtype} already, and rounding it again to "
                f"{dtype} would add the two errors; start from the unquantized model, or skip it"
            )
    elif not is_plain(weight) or weight.dtype not in FLOAT_TYPES:
        raise ValueError(
            f"accelerate: {label} is {weight.dtype} on {weight.device}, but only plain "
            "float32, float16 and bfloat16 weights on the CPU can be quantized"
        )


def _memories(model: nn.Module) -> Iterator[tuple[int, NDArray[Any]]]:
    """The id and the elements of each parameter and buffer, once for each place that holds it."""
    for module in model.modules():
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None and is_plain(tensor) and tensor.is_floating_point():
                yield id(tensor), tensor.detach().view(INTEGERS[tensor.itemsize]).numpy()


def _tied(model: nn.Module) -> set[int]:
    """The ids of the tensors that share a byte with another. Disjoint views of one do not."""
    tied: set[int] = set()
    reaching: list[tuple[int, NDArray[Any]]] = []
    for key, memory in sorted(_memories(model), key=lambda pair: byte_bounds(pair[1])):
        start = byte_bounds(memory)[0]
        reaching = [pair for pair in reaching if byte_bounds(pair[1])[1] > start]
        for other_key, other in reaching:
            if np.shares_memory(other, memory):
                tied |= {key, other_key}
        reaching.append((key, memory))
    return tied


@torch.inference_mode(False)  # or no gradient could ever pass through the layer
def quantize_weight(module: nn.Module, name: str, dtype: torch.dtype) -> None:
    weight = getattr(module, name).detach()
    scaled = _elementwise.quantize(weight, dtype, block=BLOCK)
    store_weight(module, name, Blocks(scaled.data, scaled.scale, (1,) * (weight.ndim - 2) + BLOCK))
