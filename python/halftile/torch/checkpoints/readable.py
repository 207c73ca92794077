"""Which tensors of a quantized checkpoint transformers would read right.

It pairs codes with scales by patterns over their names, and takes codes that it has not paired for
values. So the names go through its own patterns here, before anything is written.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from transformers import FineGrainedFP8Config, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION, HfQuantizer

from .._private import as_if_loaded, own_parameters
from ..quantized.packed import PACKED_SUFFIX
from ..quantized.state import SCALE_SUFFIX

# From a key in the files to one of the model's, and the pattern of the converter that takes it.
Router = Callable[[str], tuple[str, str | None]]


def _router(model: PreTrainedModel, quantizer: HfQuantizer | None) -> Router:
    rules = get_model_conversion_mapping(model, hf_quantizer=quantizer)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    own = model.state_dict(keep_vars=True)
    own |= {key + PACKED_SUFFIX: tensor for key, tensor in own.items()}
    rename = partial(
        rename_source_key, base_model_prefix=model.base_model_prefix, meta_state_dict=own
    )

    def route(key: str) -> tuple[str, str | None]:
        target, pattern = rename(key, renamings, converters)
        return rename(key, [], []) if target not in own and key in own else (target, pattern)

    return route


def readable_in_fp8(model: PreTrainedModel, keys: Collection[str]) -> set[str]:
    """Those of a checkpoint's keys that may hold codes. None may, for some architectures."""
    scheme = FineGrainedFP8Config(dequantize=True)  # as on a CPU
    try:
        fp8 = _router(model, AutoHfQuantizer.from_config(scheme, pre_quantized=True))
    except ValueError:  # it cannot both dequantize a tensor and split it, and refuses the model
        return set()
    plain = _router(model, None)
    routes = {key: fp8(key) for key in keys}
    if any(target != plain(key)[0] for key, (target, _) in routes.items()):
        return set()
    return {
        key
        for key, (target, pattern) in routes.items()
        if key.endswith(".weight")
        and fp8(key + SCALE_SUFFIX) == (target, f"{pattern}{SCALE_SUFFIX}")
    }


def packed_targets(model: PreTrainedModel, keys: Collection[str]) -> dict[str, str] | None:
    """The model's own key for each of a checkpoint's that may be packed, experts aside.

    None if no key may be: in a packed checkpoint, a weight that needs converting is lost.
    """
    route = _router(model, None)
    routes = {key: route(key) for key in keys if key.endswith(".weight")}
    if any(pattern is not None for _, pattern in routes.values()):
        return None
    return {
        key: target
        for key, (target, _) in routes.items()
        if route(key + PACKED_SUFFIX) == (target + PACKED_SUFFIX, None)
    }


def opens_packed(model: PreTrainedModel) -> bool:
    """Not if transformers may have to split a weight, or would build the model of other modules."""
    for rule in get_model_conversion_mapping(model):
        if isinstance(rule, WeightConverter) and len(rule.target_patterns) > 1:
            return False
    patches: dict[str, Any] = MODULES_TO_PATCH_FOR_QUANTIZATION
    found = (patches.get(type(module).__name__) for module in model.modules())
    return not any(p and "compressed-tensors" in p["quantization_methods"] for p in found)


def packable_layers(model: PreTrainedModel, names: Collection[str]) -> set[str]:
    """Those of these linear layers without whose `weight` transformers can open the model.

    A packed layer has none, and some models reach for it to initialize it, although it is loaded.
    """
    outline = as_if_loaded(model)
    layers = {outline.get_submodule(name): name for name in names}
    weights = {layer: own_parameters(layer).pop("weight", None) for layer in layers}
    with torch.random.fork_rng(devices=[]):
        while True:
            try:
                outline.initialize_weights()  # which goes on from where it stopped
                return set(layers.values())
            except AttributeError as error:
                if not isinstance(layer := error.obj, torch.nn.Linear) or layer not in layers:
                    return set()
                own_parameters(layer)["weight"] = weights[layer]
                del layers[layer]
            except RuntimeError:  # it needs values, so there is no telling
                return set()
