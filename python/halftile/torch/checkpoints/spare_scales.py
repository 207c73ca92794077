"""The scales of weights that a checkpoint has to hold as values, from which their codes come back.

The file is in the form of a `state_dict`, with each piece's shape in place of its codes, and keys
that leave out the base model's prefix. transformers does not read it, and without it nothing is
lost but the memory that codes save.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..quantized.blocks import Blocks
from ..quantized.state import (
    BLOCK_SUFFIX,
    CODES_SUFFIX,
    GROUPS_SUFFIX,
    JOINS_SUFFIX,
    SCALE_SUFFIX,
    find_places,
    split_weight,
    store_weight,
    take_groups,
    take_joined,
    teach_model,
)
from ..quantized.storage import Leaf
from ..quantized.tensor import QuantizedTensor, has_codes

SHAPE_SUFFIX = "_shape"


def _key(model: Any, name: str) -> str:
    return name.removeprefix(f"{model.base_model_prefix}.")


def list_scales(model: Any, weights: dict[str, QuantizedTensor]) -> dict[str, Tensor]:
    tensors = {}
    for name, weight in weights.items():
        for key, tensor in split_weight(_key(model, name), weight).items():
            if key.endswith(CODES_SUFFIX):
                tensors[key.removesuffix(CODES_SUFFIX) + SHAPE_SUFFIX] = torch.tensor(tensor.shape)
            else:
                tensors[key] = tensor.clone(memory_format=torch.contiguous_format)
    return tensors


def restore_codes(model: Any, tensors: dict[str, Tensor]) -> None:
    """Only where they give the very values that were loaded, so a stale file does no harm."""

    def piece(name: str) -> Leaf:
        shape = tensors[name + SHAPE_SUFFIX].tolist()
        if name + GROUPS_SUFFIX in tensors:
            tensors[name + CODES_SUFFIX] = torch.empty(shape, dtype=torch.uint8, device="meta")
            return take_groups(tensors, name)
        codes = torch.empty(shape, dtype=torch.float8_e4m3fn, device="meta")
        return Blocks(
            codes, tensors[name + SCALE_SUFFIX], tuple(tensors[name + BLOCK_SUFFIX].tolist())
        )

    places = find_places(model)
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for name in [name for name in names if _key(model, name) in tensors]:
        key, weight = _key(model, name), model.get_parameter(name)
        if has_codes(weight) or not weight.is_cpu:
            continue
        form = take_joined(tensors, key, piece) if key + JOINS_SUFFIX in tensors else piece(key)
        if form.shape != weight.shape:
            continue
        try:
            stored = form.map_values(lambda leaf, values: leaf.encode(values), weight.detach())
        except ValueError:  # a value that no code has, such as NaN
            continue
        if QuantizedTensor(stored, tensors[key].dtype).holds(weight.detach()):
            store_weight(places[id(weight)], stored)
            teach_model(model)
