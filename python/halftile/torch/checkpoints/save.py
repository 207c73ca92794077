"""Writes a quantized model as transformers' own kind of FP8 checkpoint."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from .._private import keys_not_to_save, saves_only_an_adapter
from ..quantized.state import SCALE_SUFFIX, take_weight
from ..quantized.storage import Blocks
from ..quantized.tensor import Fp8Tensor, has_codes
from .files import MODELOPT_FILE, safetensors_names, spare_scales_name
from .readable import readable_in_fp8
from .spare_scales import list_scales

FP8 = torch.float8_e4m3fn  # the only type that the format has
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


def _split_weights(state: dict[str, Any], readable: set[str]) -> dict[str, Any]:
    """Replaces the quantized weights by codes and scales, and gives the config that says so."""
    weights = {}
    for key, tensor in state.items():
        if not isinstance(tensor, Fp8Tensor):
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


def _gathered(model: PreTrainedModel, given: dict[str, Any] | None) -> dict[str, Any]:
    """The tensors to save, under the model's own keys, each quantized weight as one."""
    state = dict(model.state_dict() if given is None else given)
    for key, weight in model.named_parameters(remove_duplicate=False):
        if isinstance(weight, Fp8Tensor) and (taken := take_weight(state, key, weight)) is not None:
            state[key] = taken
    quantized = {key: state.pop(key) for key in list(state) if isinstance(state[key], Fp8Tensor)}
    for key, weight in quantized.items():
        if has_codes(weight) and weight.codes0.dtype is not FP8:
            raise ValueError(
                f"save_pretrained: {key} is {weight.codes0.dtype}, but FP8 checkpoints hold "
                "float8_e4m3fn; save the state_dict"
            )
    state = remove_tied_weights_from_state_dict(state, model) | quantized
    for key in keys_not_to_save(model):
        state.pop(key, None)
    return state


def _unquantized_modules(model: PreTrainedModel, state: dict[str, Any]) -> set[str]:
    """Those whose matrices are not FP8 in the files, or are tied and so not in them at all."""
    matrices = (key for key, t in state.items() if t.ndim >= 2 and t.element_size() > 1)
    keys = (*matrices, *model.all_tied_weights_keys)
    return {key.rpartition(".")[0] for key in keys if re.search(r"\.(weight|\w+_proj)$", key)}


def _stamps(paths: Sequence[Path]) -> list[tuple[int, int] | None]:
    stats = (path.stat() if path.exists() else None for path in paths)
    return [stat and (stat.st_ino, stat.st_mtime_ns) for stat in stats]


def _write(
    save: Callable[[], None], folder: Path, variant: str | None, scales: dict[str, Tensor]
) -> None:
    """Leaves nothing of an older save: transformers would read a whole file before new shards."""
    paths = [folder / name for name in safetensors_names(variant)]
    before = _stamps(paths)
    save()
    stale = [path for path, old, new in zip(paths, before, _stamps(paths)) if old == new]
    if stale == paths:  # another process writes
        return
    scales_path = folder / spare_scales_name(variant)
    for path in (*stale, folder / MODELOPT_FILE, scales_path):
        path.unlink(missing_ok=True)
    if scales:
        save_file(scales, scales_path)


def save_pretrained(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    stock = type(model).save_pretrained
    if saves_only_an_adapter(model):
        return stock(model, *args, **kwargs)
    options = (
        inspect.signature(PreTrainedModel.save_pretrained).bind(model, *args, **kwargs).arguments
    )
    del options["self"]
    folder = options.pop("save_directory")
    options |= options.pop("kwargs", {})

    state = _gathered(model, options.get("state_dict"))
    weights = {key: tensor for key, tensor in state.items() if has_codes(tensor)}
    if options.get("save_original_format", True):
        state = revert_weight_conversion(model, state)
    scheme = _split_weights(state, readable_in_fp8(model, state))
    scheme["modules_to_not_convert"] = sorted(_unquantized_modules(model, state))
    codes = sum(tensor.numel() for tensor in state.values() if tensor.dtype is FP8)
    is_all_codes = codes == sum(weight.numel() for weight in weights.values())

    # The scheme stays in the config, so that saving that again keeps the checkpoint whole.
    vars(model.config).pop("quantization_config", None)
    if codes:
        model.config.quantization_config = scheme
    options |= {"state_dict": state, "save_original_format": False}  # it is in its format already
    save = partial(stock, model, folder, **options)
    scales = {} if is_all_codes else list_scales(model, weights)
    if options.get("is_main_process", True):
        _write(save, Path(folder), options.get("variant"), scales)
    else:
        save()
