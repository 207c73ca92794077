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

from .._routes import FLOAT_TYPES, is_plain
from .adapters import adapter_modules
from .recipe import Recipe
from .state import Place, find_places, own_tensors, store_weight, teach_model
from .tensor import QuantizedTensor, has_codes

HEAD_NAMES = ("lm_head", "head", "classifier")
STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def quantize_model(
    model: nn.Module, modules: Iterable[nn.Module], recipe: Recipe, head_recipe: Recipe | None
) -> dict[nn.Module, str]:
    """Quantizes the weights of the products in `modules`, and says why it left any that it did.

    If it raises, it has changed nothing.
    """
    heads, reasons = _output_heads(model), {}
    recipes = {
        module: own
        for module in set(modules) - adapter_modules(model)
        if (own := head_recipe if module in heads else recipe) is not None
    }
    for places in _choose(model, recipes, heads):
        module, name = places[0]
        axis = _input_axis(module, name)
        if reason := recipes[module].why_not(getattr(module, name).shape[axis]):
            reasons[module] = reason
        else:
            _quantize_weight(places, recipes[module], axis)
    if any(map(has_codes, model.parameters())):
        teach_model(model)
    return reasons


def _choose(
    model: nn.Module, recipes: dict[nn.Module, Recipe], heads: set[nn.Module]
) -> list[list[Place]]:
    """The places of each weight that is to be quantized. The first is a layer that multiplies."""
    all_places, overlapping, chosen = find_places(model), _overlapping(model), {}
    for path, module in model.named_modules():
        for label, weight in module.named_parameters(path, recurse=False):
            name, places = label.rpartition(".")[2], all_places[id(weight)]
            if module in recipes and _is_multiplied(module, name, weight):
                _check_weight(label, weight, recipes[module])
                is_free = len(places) == 1 or all(
                    m in recipes and _may_share(m, n, heads) for m, n in places
                )
                if is_free and not has_codes(weight) and id(weight) not in overlapping:
                    chosen[id(weight)] = sorted(places, key=lambda place: place[0] is not module)
    return list(chosen.values())


def _may_share(module: nn.Module, name: str, heads: set[nn.Module]) -> bool:
    """Whether it is a head, or embeddings that never write to their weight."""
    if isinstance(module, nn.Embedding):
        return name == "weight" and module.max_norm is None
    return name == "weight" and module in heads and isinstance(module, nn.Linear)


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


def _input_axis(module: nn.Module, name: str) -> int:
    """The axis that a product sums over. A wrong guess would be slow, but not wrong."""
    if name not in STACK_NAMES:
        return int(type(module).forward is nn.Linear.forward)
    is_transposed = getattr(module, "is_transposed", None)  # as most of transformers' experts say
    if is_transposed is None:
        up, down = (getattr(module, name, None) for name in ("gate_up_proj", "down_proj"))
        if isinstance(up, Tensor) and isinstance(down, Tensor):
            is_transposed = up.shape[2:] == (2 * down.shape[1],)
    return 1 if is_transposed else 2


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
    return tensor.data if isinstance(tensor, QuantizedTensor) else tensor


def _check_weight(label: str, weight: Tensor, recipe: Recipe) -> None:
    if has_codes(weight):
        if not recipe.gives(own := weight.stored.first):
            other = "another form of it" if own.kind == recipe.kind else recipe.kind
            raise ValueError(
                f"accelerate: {label} is {own.kind} already, and rounding it again to {other} "
                "would add the two errors; start from the unquantized model, or skip it"
            )
    elif not is_plain(_plain(weight)) or weight.dtype not in FLOAT_TYPES:
        raise ValueError(
            f"accelerate: {label} is {weight.dtype} on {weight.device}, but only plain "
            "float32, float16 and bfloat16 weights on the CPU can be quantized"
        )
    elif not recipe.can_hold(_plain(weight).detach()):
        raise ValueError(
            f"accelerate: {label} holds a NaN, an infinity or a value near its type's largest, "
            f"which {recipe.kind} cannot; skip it"
        )


def _memories(model: nn.Module) -> Iterator[tuple[int, NDArray[Any]]]:
    """The id and the elements of each parameter and buffer, once for each place that holds it."""
    for module in model.modules():
        for _, tensor in own_tensors(module):
            if is_plain(values := _plain(tensor)) and values.is_floating_point():
                yield id(tensor), values.detach().view(INTEGERS[values.itemsize]).numpy()


def _overlapping(model: nn.Module) -> set[int]:
    """The ids of the tensors that share a byte with another. Disjoint views of one do not."""
    tied: set[int] = set()
    reaching: list[tuple[int, NDArray[Any]]] = []
    for key, memory in sorted(_memories(model), key=lambda pair: byte_bounds(pair[1])):
        start = byte_bounds(memory)[0]
        reaching = [pair for pair in reaching if byte_bounds(pair[1])[1] > start]
        for other_key, other in reaching:
            if other_key != key and np.shares_memory(other, memory):
                tied |= {key, other_key}
        reaching.append((key, memory))
    return tied


@torch.inference_mode(False)  # or no gradient could ever pass through the layer
def _quantize_weight(places: list[Place], recipe: Recipe, axis: int) -> None:
    store_weight(places, recipe.quantize(getattr(*places[0]).data, axis))
