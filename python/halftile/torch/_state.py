"""Quantized weights in a `state_dict`: plain tensors of codes and scales, as in a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from ._frozen import Fp8Tensor, frozen_parameter
from ._storage import Blocks, Storage

SCALE_SUFFIX = "_scale_inv"


def freeze(module: nn.Module, name: str, stored: Storage) -> None:
    """Makes `stored` the values of one of the module's parameters."""
    setattr(module, name, frozen_parameter(stored, getattr(module, name).dtype))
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
            del state[key]
            for name, piece in _pieces(key, weight.stored).items():
                state[name], state[name + SCALE_SUFFIX] = piece.codes, piece.scale


def _take_piece(state: dict[str, Any], name: str, like: Blocks) -> Blocks:
    codes, scale = state.pop(name, None), state.pop(name + SCALE_SUFFIX, None)
    if codes is None or scale is None:
        raise RuntimeError(f"halftile.torch: {name} and {name}{SCALE_SUFFIX} must come together")
    if (codes.shape, scale.shape) != (like.codes.shape, like.scale.shape):
        raise RuntimeError(
            f"halftile.torch: {name} is {list(codes.shape)} with scales {list(scale.shape)}, "
            f"but the model's is {list(like.shape)} with scales {list(like.scale.shape)}"
        )
    return Blocks(codes, scale, like.block)


def _gather(state: dict[str, Any], key: str, weight: Fp8Tensor) -> None:
    pieces = _pieces(key, weight.stored)
    first = next(iter(pieces))
    has_codes = first in state and not isinstance(state[first], Fp8Tensor)
    if first + SCALE_SUFFIX in state or (has_codes and state[first].element_size() == 1):
        names = iter(pieces)
        stored = weight.stored.map(lambda like: _take_piece(state, next(names), like))
        state[key] = Fp8Tensor(stored, weight.dtype)


def gather_weights(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Puts the codes and scales of the module's own weights together again."""
    for key, weight in _weights(module, prefix):
        _gather(state, key, weight)
