"""A model's tensors as transformers' own kind of FP8 checkpoint holds them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from ..quantized.blocks import Blocks
from ..quantized.state import SCALE_SUFFIX
from ..quantized.tensor import QuantizedTensor, has_codes
from .layout import Layout, Rename
from .readable import readable_in_fp8

FP8 = torch.float8_e4m3fn  # the only type that the format has
LARGEST_BLOCK = 128


def _common_side(weights: Sequence[Blocks], axis: int) -> int:
    """A checkpoint has one block size, and transformers misreads a partial block after a whole."""

    def fits(side: int, size: int, own: int) -> bool:
        return size <= min(side, own) or (size % side == 0 and (size <= own or own % side == 0))

    axes = {(weight.shape[axis], weight.block[axis]) for weight in weights}
    return next(s for s in range(LARGEST_BLOCK, 0, -1) if all(fits(s, *pair) for pair in axes))


def _split_weights(state: dict[str, Any], readable: set[str]) -> dict[str, Any]:
    """Replaces the quantized weights by codes and scales, and gives the config that says so."""
    weights = {}
    for key, tensor in state.items():
        if not isinstance(tensor, QuantizedTensor):
            continue
        stored = tensor.stored
        if key in readable and tensor.ndim == 2 and isinstance(stored, Blocks) and stored.has_codes:
            weights[key] = stored
        else:
            state[key] = tensor.dequantize()
    block = [_common_side(list(weights.values()), axis) for axis in (-2, -1)]
    for key in list(state):  # scales go right after their codes, and so into the same shard
        state[key] = state.pop(key)
        if weight := weights.get(key):
            scale = weight.refine(tuple(block)).scale
            state[key] = weight.codes.contiguous()
            state[key + SCALE_SUFFIX] = scale.float().clone(memory_format=torch.contiguous_format)
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}


def _unquantized_modules(model: PreTrainedModel, state: dict[str, Any]) -> set[str]:
    """Those whose matrices are not FP8 in the files, or are tied and so not in them at all."""
    matrices = (key for key, t in state.items() if t.ndim >= 2 and t.element_size() > 1)
    keys = (*matrices, *model.all_tied_weights_keys)
    return {key.rpartition(".")[0] for key in keys if re.search(r"\.(weight|\w+_proj)$", key)}


def fp8_layout(model: PreTrainedModel, state: dict[str, Any], rename: Rename) -> Layout:
    weights = {key: tensor for key, tensor in state.items() if has_codes(tensor)}
    state = rename(state)
    scheme = _split_weights(state, readable_in_fp8(model, state))
    scheme["modules_to_not_convert"] = sorted(_unquantized_modules(model, state))
    codes = sum(tensor.numel() for tensor in state.values() if tensor.dtype is FP8)
    is_all_codes = codes == sum(weight.numel() for weight in weights.values())
    return Layout(state, scheme if codes else None, set(weights) if is_all_codes else set())
