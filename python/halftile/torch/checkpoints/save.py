"""Writes a quantized model as a checkpoint that transformers opens without halftile."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from .._private import keys_not_to_save, saves_only_an_adapter
from ..frozen.weights import FrozenWeight
from ..quantized.blocks import Blocks
from ..quantized.groups import Groups
from ..quantized.state import find_places, take_weight
from ..quantized.tensor import QuantizedTensor, has_codes
from .files import MODELOPT_FILE, safetensors_names, spare_scales_name
from .save_fp8 import FP8, fp8_layout
from .save_packed import packed_layout
from .spare_scales import list_scales


def teach_saving(model: nn.Module) -> None:
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and any(
            isinstance(p, QuantizedTensor | FrozenWeight) for p in part.parameters()
        ):
            vars(part)["save_pretrained"] = partial(save_pretrained, part)


def _gathered(model: PreTrainedModel, given: dict[str, Any] | None) -> dict[str, Any]:
    """The tensors to save, under the model's own keys, each quantized weight as one."""
    state = dict(model.state_dict() if given is None else given)
    for key, weight in model.named_parameters(remove_duplicate=False):
        if (
            isinstance(weight, QuantizedTensor)
            and (taken := take_weight(state, key, weight)) is not None
        ):
            state[key] = taken
    quantized = {
        key: state.pop(key) for key in list(state) if isinstance(state[key], QuantizedTensor)
    }
    for key, weight in quantized.items():
        is_fp8 = has_codes(weight) and isinstance(weight.stored.first, Blocks)
        if is_fp8 and weight.codes0.dtype is not FP8:
            raise ValueError(
                f"save_pretrained: {key} is {weight.codes0.dtype}, but FP8 checkpoints hold "
                "float8_e4m3fn; save the state_dict"
            )
    state = remove_tied_weights_from_state_dict(state, model) | quantized
    own = model.state_dict(keep_vars=True)
    for key, source in model.all_tied_weights_keys.items():
        if key in quantized and source in state and own[key] is own[source]:
            del state[key]
    for key in keys_not_to_save(model):
        state.pop(key, None)
    return state


def _expand_tied(model: PreTrainedModel, state: dict[str, Any]) -> None:
    """transformers ties only plain weights, and tries all that the config says are tied."""
    places, tied = find_places(model), model.all_tied_weights_keys
    for key, weight in model.named_parameters(remove_duplicate=False):
        is_tied = len(places[id(weight)]) > 1 or key in tied or key in tied.values()
        if is_tied and has_codes(state.get(key)):
            state[key] = state[key].dequantize()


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
    if any(isinstance(weight, FrozenWeight) for weight in model.parameters()):
        model = deepcopy(model)  # which has its weights as they were
    has_codes_or_had = any(isinstance(weight, QuantizedTensor) for weight in model.parameters())
    if saves_only_an_adapter(model) or not has_codes_or_had:
        return stock(model, *args, **kwargs)
    options = (
        inspect.signature(PreTrainedModel.save_pretrained).bind(model, *args, **kwargs).arguments
    )
    del options["self"]
    folder = options.pop("save_directory")
    options |= options.pop("kwargs", {})

    state = _gathered(model, options.get("state_dict"))
    weights = {key: tensor for key, tensor in state.items() if has_codes(tensor)}
    _expand_tied(model, state)
    is_original = options.get("save_original_format", True)
    rename = partial(revert_weight_conversion, model) if is_original else dict
    has_groups = any(has_codes(t) and isinstance(t.stored.first, Groups) for t in state.values())
    layout = (packed_layout if has_groups else fp8_layout)(model, state, rename)

    # The scheme stays in the config, so that saving that again keeps the checkpoint whole.
    vars(model.config).pop("quantization_config", None)
    if layout.scheme is not None:
        model.config.quantization_config = layout.scheme
    options |= {"state_dict": layout.tensors, "save_original_format": False}  # it has that already
    save = partial(stock, model, folder, **options)
    scales = list_scales(model, {key: w for key, w in weights.items() if key not in layout.kept})
    if options.get("is_main_process", True):
        _write(save, Path(folder), options.get("variant"), scales)
    else:
        save()
