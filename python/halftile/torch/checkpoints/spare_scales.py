"""The scales of weights that a checkpoint has to hold as values, from which their codes come back.

The file is in the form of a `state_dict`, with each piece's shape in place of its codes, and keys
that leave out the base model's prefix. transformers does not read it, and without it nothing is
lost but the memory that codes save.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..quantized.state import (
    BLOCK_SUFFIX,
    CODES_SUFFIX,
    JOINS_SUFFIX,
    SCALE_SUFFIX,
    split_weight,
    store_weight,
    take_joined,
    teach_model,
)
from ..quantized.storage import Blocks
from ..quantized.tensor import Fp8Tensor, has_codes

SHAPE_SUFFIX = "_shape"


def _key(model: Any, name: str) -> str:
    return name.removeprefix(f"{model.base_model_prefix}.")


def list_scales(model: Any, weights: dict[str, Fp8Tensor]) -> dict[str, Tensor]:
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

    def piece(name: str) -> Blocks:
        shape, block = (tensors[name + suffix].tolist() for suffix in (SHAPE_SUFFIX, BLOCK_SUFFIX))
        codes = torch.empty(shape, dtype=torch.float8_e4m3fn, device="meta")
        return Blocks(codes, tensors[name + SCALE_SUFFIX], tuple(block))

    for name in [name for name, _ in model.named_parameters() if _key(model, name) in tensors]:
        key, weight = _key(model, name), model.get_parameter(name)
        form = take_joined(tensors, key, piece) if key + JOINS_SUFFIX in tensors else piece(key)
        if has_codes(weight) or not weight.is_cpu or form.shape != weight.shape:
            continue
        stored = form.map_values(Blocks.encode, weight.detach())
        if Fp8Tensor(stored, tensors[key].dtype).holds(weight.detach()):
            path, _, last = name.rpartition(".")
            store_weight(model.get_submodule(path), last, stored)
            teach_model(model)
