"""Quantized weights in a `state_dict`, as plain tensors.

PyTorch would copy codes under the weight's own key into an unquantized model as if they were
values. So that key holds an empty tensor, which no such model accepts, and the codes lie beside it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .storage import BLOCK, FP8_TYPES, Blocks, Storage, count_blocks
from .tensor import Fp8Tensor, fp8_parameter

CODES_SUFFIX, SCALE_SUFFIX, BLOCK_SUFFIX = "_codes", "_scale_inv", "_block"


def store_weight(module: nn.Module, name: str, stored: Storage) -> None:
    """Makes `stored` the values of one of the module's parameters."""
    setattr(module, name, fp8_parameter(stored, getattr(module, name).dtype))
    if _split_weights not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_split_weights)
        module.register_load_state_dict_pre_hook(gather_weights)


def _pieces(key: str, stored: Storage) -> dict[str, Blocks]:
    if isinstance(stored, Blocks):
        return {key: stored}
    return {f"{key}.{index}": leaf for index, leaf in enumerate(stored.leaves())}


def _weights(module: nn.Module, prefix: str) -> Iterator[tuple[str, Fp8Tensor]]:
    for name, weight in module._parameters.items():
        if isinstance(weight, Fp8Tensor):
            yield prefix + name, weight


def _split_weights(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for key, weight in _weights(module, prefix):
        if state.get(key, weight) is not weight:  # keep_vars=True asks for the parameter itself
            state[key] = weight.codes0.new_empty(0)
            for name, piece in _pieces(key, weight.stored).items():
                state[name + CODES_SUFFIX], state[name + SCALE_SUFFIX] = piece.codes, piece.scale
                state[name + BLOCK_SUFFIX] = torch.tensor(piece.block, device="cpu")


def _without_repeats(scale: Tensor, like: Blocks) -> Tensor:
    """`save_pretrained` may repeat each scale over smaller blocks. Others come back as given."""
    if scale.ndim != len(like.shape) or not scale.numel():
        return scale
    sides = tuple(max(size // count, 1) for size, count in zip(like.shape, scale.shape))
    axes = list(zip(like.shape, like.block, sides))
    if any(size % side or (own % side and own < size) for size, own, side in axes):
        return scale
    firsts = scale.float()[tuple(slice(0, None, -(-own // side)) for _, own, side in axes)]
    own_scale = firsts.to(like.scale.dtype)
    if own_scale.shape != like.scale.shape:
        return scale
    repeated = Blocks(like.codes, own_scale.float(), like.block).refine(sides).scale
    return own_scale if repeated.equal(scale.float()) else scale


def _take_piece(state: dict[str, Any], name: str, like: Blocks) -> Blocks:
    """An FP8 checkpoint's form is read too: the codes under the name itself, and no block."""
    codes = state.pop(name + CODES_SUFFIX, state.pop(name, None))
    scale, given = state.pop(name + SCALE_SUFFIX, None), state.pop(name + BLOCK_SUFFIX, None)
    if codes is None or scale is None:
        raise RuntimeError(f"halftile.torch: the codes and scales of {name} must come together")
    if given is None:
        block, scale = like.block, _without_repeats(scale, like)
    else:
        block = tuple(given.tolist())
    grid = count_blocks(like.shape, block)
    if (codes.shape, scale.shape) != (like.shape, grid):
        raise RuntimeError(
            f"halftile.torch: {name} is {list(codes.shape)} with scales {list(scale.shape)}, "
            f"but must be {list(like.shape)} with scales {list(grid)}"
        )
    return Blocks(codes, scale, block)


def _holds_codes(state: dict[str, Any], key: str) -> bool:
    names = (piece + suffix for piece in (key, f"{key}.0") for suffix in ("", CODES_SUFFIX))
    return key + SCALE_SUFFIX in state or any(
        getattr(state.get(name), "dtype", None) in FP8_TYPES for name in names
    )


def _gather(state: dict[str, Any], key: str, weight: Fp8Tensor) -> None:
    names = iter(_pieces(key, weight.stored))
    stored = weight.stored.map(lambda like: _take_piece(state, next(names), like))
    state[key] = Fp8Tensor(stored, weight.dtype)


def gather_weights(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Puts the codes and scales of the module's own weights together again."""
    for key, weight in _weights(module, prefix):
        if _holds_codes(state, key):
            _gather(state, key, weight)


def _wide_weights_given_codes(
    module: nn.Module, state: dict[str, Any], prefix: str
) -> Iterator[tuple[str, Tensor]]:
    for name, weight in module.named_parameters(recurse=False):
        is_wide = not isinstance(weight, Fp8Tensor) and weight.dtype not in FP8_TYPES
        if is_wide and _holds_codes(state, prefix + name):
            yield prefix + name, weight


def refuse_codes(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """For those of the module's own weights that are not quantized."""
    for key, _ in _wide_weights_given_codes(module, state, prefix):
        raise RuntimeError(
            f"halftile.torch: the state_dict has {key} as FP8 codes, but the model's is not "
            "quantized; call accelerate(model, weights=...) before loading it"
        )


def expand_codes(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Gives those weights the codes' values. Release 0.1.0 stored adapters as codes."""
    for key, weight in _wide_weights_given_codes(module, state, prefix):
        like = Blocks(weight, torch.empty(count_blocks(weight.shape, BLOCK)), BLOCK)
        state[key] = _take_piece(state, key, like).values().to(weight.dtype)
