"""Writes a quantized model as transformers' own kind of FP8 checkpoint."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ..quantized.state import SCALE_SUFFIX, take_weight
from ..quantized.storage import Blocks
from ..quantized.tensor import Fp8Tensor, has_codes
from .files import MODELOPT_FILE, safetensors_names

LARGEST_BLOCK = 128


def teach_saving(model: nn.Module) -> None:
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and any(
            isinstance(p, Fp8Tensor) for p in part.parameters()
        ):
            vars(part)["save_pretrained"] = partial(save_pretrained, part)


def _common_side(weights: Sequence[Blocks], axis: int) -> int:
    """A checkpoint has one block size, and transformers misreads a partial block after a whole."""

    def fits(side: int, size: int, own: int) -> bool:
        return size <= min(side, own) or (size % side == 0 and (size <= own or own % side == 0))

    axes = {(weight.shape[axis], weight.block[axis]) for weight in weights}
    return next(s for s in range(LARGEST_BLOCK, 0, -1) if all(fits(s, *pair) for pair in axes))


def _is_one_piece(tensor: Fp8Tensor) -> bool:
    return has_codes(tensor) and isinstance(tensor.stored, Blocks)


def _split_weights(state: dict[str, Any]) -> dict[str, Any]:
    """Replaces the quantized weights by codes and scales, and gives the config that says so."""
    weights = {}
    for key, tensor in state.items():
        if not isinstance(tensor, Fp8Tensor):
            continue
        if key.endswith(".weight") and tensor.ndim == 2 and _is_one_piece(tensor):
            weights[key] = tensor.stored
        else:  # transformers would lose the scales of a stack, or of a matrix that it must split
            state[key] = tensor.dequantize()
    for key, weight in weights.items():
        if weight.codes.dtype != torch.float8_e4m3fn:
            raise ValueError(
                f"save_pretrained: {key} is {weight.codes.dtype}, but FP8 checkpoints hold "
                "float8_e4m3fn; save the state_dict"
            )
    block = [_common_side(list(weights.values()), axis) for axis in (-2, -1)]
    for key, weight in weights.items():
        scale = weight.refine(tuple(block)).scale
        state[key] = weight.codes.contiguous()
        state[key + SCALE_SUFFIX] = scale.float().clone(memory_format=torch.contiguous_format)
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}


def _as_in_files(
    model: PreTrainedModel, given: dict[str, Any] | None, reverts: bool
) -> dict[str, Any]:
    state = dict(model.state_dict() if given is None else given)
    for key, weight in model.named_parameters(remove_duplicate=False):
        if isinstance(weight, Fp8Tensor) and (given := take_weight(state, key, weight)) is not None:
            state[key] = given
    quantized = {key: state.pop(key) for key in list(state) if isinstance(state[key], Fp8Tensor)}
    state = remove_tied_weights_from_state_dict(state, model) | quantized
    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    return revert_weight_conversion(model, state) if reverts else state


def _unquantized_modules(model: PreTrainedModel, state: dict[str, Any]) -> set[str]:
    """Those whose matrices are not FP8 in the files, or are tied and so not in them at all."""
    matrices = (key for key, t in state.items() if t.ndim >= 2 and t.element_size() > 1)
    keys = (*matrices, *model.all_tied_weights_keys)
    return {key.rpartition(".")[0] for key in keys if re.search(r"\.(weight|\w+_proj)$", key)}


def _stamps(paths: Sequence[Path]) -> list[tuple[int, int] | None]:
    stats = (path.stat() if path.exists() else None for path in paths)
    return [stat and (stat.st_ino, stat.st_mtime_ns) for stat in stats]


@contextmanager
def _replacing_checkpoint(folder: Path, variant: str | None) -> Iterator[None]:
    """transformers leaves an older whole file beside new shards, and reads it first."""
    paths = [folder / name for name in safetensors_names(variant)]
    before = _stamps(paths)
    yield
    stale = [path for path, old, new in zip(paths, before, _stamps(paths)) if old == new]
    if len(stale) < len(paths):
        for path in (*stale, folder / MODELOPT_FILE):
            path.unlink(missing_ok=True)


def save_pretrained(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    stock = type(model).save_pretrained
    if getattr(model, "_hf_peft_config_loaded", False):  # then only the adapter is saved
        return stock(model, *args, **kwargs)
    call = inspect.signature(PreTrainedModel.save_pretrained).bind(model, *args, **kwargs)
    call.apply_defaults()
    options = call.arguments
    _, folder, more = (options.pop(name) for name in ("self", "save_directory", "kwargs"))
    state = _as_in_files(model, options["state_dict"], options["save_original_format"])
    scheme = _split_weights(state)
    scheme["modules_to_not_convert"] = sorted(_unquantized_modules(model, state))
    # The scheme stays in the config, so that saving that again keeps the checkpoint whole.
    vars(model.config).pop("quantization_config", None)
    if any(tensor.dtype is torch.float8_e4m3fn for tensor in state.values()):
        model.config.quantization_config = scheme
    options |= {"state_dict": state, "save_original_format": False}  # it is in its format already
    with _replacing_checkpoint(Path(folder), options["variant"]):
        stock(model, folder, **options, **more)
