"""Chooses the weights that `accelerate` quantizes, and quantizes them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ... import _elementwise
from ..._types import DType
from .._routes import FLOAT_TYPES, is_plain
from .adapters import adapter_modules
from .state import own_tensors, store_weight, teach_model
from .storage import BLOCK, FP8_TYPES, Blocks
from .tensor import Fp8Tensor, has_codes

HEAD_NAMES = ("lm_head", "head", "classifier")
STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def quantize_model(model: nn.Module, modules: Iterable[nn.Module], weights: DType) -> None:
    """Quantizes the weights of the products in `modules`. If it raises, it has changed nothing."""
    dtype, tied, chosen = _fp8_type(weights), _tied(model), []
    allowed = set(modules) - _output_heads(model) - adapter_modules(model)
    for path, module in model.named_modules():
        for label, weight in module.named_parameters(path, recurse=False):
            name = label.rpartition(".")[2]
            if module in allowed and _is_multiplied(module, name, weight):
                _check_weight(label, weight, dtype)
                if not has_codes(weight) and id(weight) not in tied:
                    chosen.append((module, name))
    for module, name in chosen:
        _quantize_weight(module, name, dtype)
    if any(map(has_codes, model.parameters())):
        teach_model(model)


def _fp8_type(weights: DType) -> torch.dtype:
    """The type that the argument of `accelerate` names."""
    types = {str(dtype).removeprefix("torch."): dtype for dtype in FP8_TYPES}
    name = getattr(weights, "__name__", str(weights).removeprefix("torch."))
    if name not in types:
        raise ValueError(f"accelerate: weights must be one of {tuple(types)}, not {weights!r}")
    return types[name]


def _is_multiplied(module: nn.Module, name: str, weight: Tensor) -> bool:
    """A layer with a forward of its own may do anything, such as route or look up."""
    if is_lazy(weight) or not weight.numel() or "forward" in vars(module):
        return False
    if name in STACK_NAMES:
        return weight.ndim == 3
    kinds = [nn.Linear]
    if utilities := sys.modules.get("transformers.pytorch_utils"):
        kinds.append(utilities.Conv1D)
    return name == "weight" and any(type(module).forward is kind.forward for kind in kinds)


def _output_heads(model: nn.Module) -> set[nn.Module]:
    """In transformers, the output embeddings and all else that a model adds to its base model."""
    heads = {
        m for name, child in model.named_children() if name in HEAD_NAMES for m in child.modules()
    }
    if modeling := sys.modules.get("transformers.modeling_utils"):
        for part in model.modules():
            if isinstance(part, modeling.PreTrainedModel):
                heads |= set(part.modules()) - set(part.base_model.modules())
                heads.add(part.get_output_embeddings())
    return heads


def _plain(tensor: Tensor) -> Tensor:
    """The values of a widened weight."""
    return tensor.data if isinstance(tensor, Fp8Tensor) else tensor


def _check_weight(label: str, weight: Tensor, dtype: torch.dtype) -> None:
    if has_codes(weight):
        if weight.codes0.dtype is not dtype:
            raise ValueError(
                f"accelerate: {label} is {weight.codes0.dtype} already, and rounding it again to "
                f"{dtype} would add the two errors; start from the unquantized model, or skip it"
            )
    elif not is_plain(_plain(weight)) or weight.dtype not in FLOAT_TYPES:
        raise ValueError(
            f"accelerate: {label} is {weight.dtype} on {weight.device}, but only plain "
            "float32, float16 and bfloat16 weights on the CPU can be quantized"
        )


def _memories(model: nn.Module) -> Iterator[tuple[int, NDArray[Any]]]:
    """The id and the elements of each parameter and buffer, once for each place that holds it."""
    for module in model.modules():
        for _, tensor in own_tensors(module):
            if is_plain(values := _plain(tensor)) and values.is_floating_point():
                yield id(tensor), values.detach().view(INTEGERS[values.itemsize]).numpy()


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
def _quantize_weight(module: nn.Module, name: str, dtype: torch.dtype) -> None:
    weight = getattr(module, name).data
    scaled = _elementwise.quantize(weight, dtype, block=BLOCK)
    store_weight(module, name, Blocks(scaled.data, scaled.scale, (1,) * (weight.ndim - 2) + BLOCK))
