"""Opens FP8 checkpoints without expanding them."""

from __future__ import annotations

import os
from collections import defaultdict
from copy import deepcopy
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .._accelerate import accelerate
from ..quantized.state import store_weight
from ..quantized.storage import FP8_TYPES, Blocks
from ..quantized.tensor import Fp8Tensor
from .files import Files
from .schemes import read_scheme, take_weights

Loaded: TypeAlias = tuple[Any, dict[str, Any]]  # a model, and transformers' loading info


def from_pretrained(
    name_or_folder: str | os.PathLike[str], model_class: Any = None, **kwargs: Any
) -> Any:
    """Opens a checkpoint as `model_class.from_pretrained` does, and accelerates the model.

    FP8 weights stay FP8, mapped from their files. `model_class` is by default
    `AutoModelForCausalLM`. `weights`, `skip` and `math` go to `accelerate`, and the other arguments
    to transformers. A PEFT adapter is loaded onto its base model. An FP8 checkpoint that is
    damaged, incomplete or of an unknown scheme is a `ValueError`.
    """
    import transformers

    model_class = model_class or transformers.AutoModelForCausalLM
    options = {key: kwargs.pop(key) for key in ("weights", "skip", "math") if key in kwargs}
    wants_info = kwargs.pop("output_loading_info", False)
    name = os.fspath(name_or_folder)
    model, info = _open_fp8(name, model_class, dict(kwargs)) or model_class.from_pretrained(
        name, output_loading_info=True, **kwargs
    )
    accelerate(model, **options)
    return (model, info) if wants_info else model


def _open_fp8(name: str, model_class: Any, kwargs: dict[str, Any]) -> Loaded | None:
    """None for a checkpoint that is not quantized."""
    given = Files(name, kwargs)
    base_name = given.base_name()
    if base_name not in (None, name):  # these two say where the adapter is
        kwargs = {key: kwargs[key] for key in kwargs.keys() - {"revision", "subfolder"}}
    files = Files(base_name or name, kwargs)
    quantization = files.quantization_config()
    scheme = None if quantization is None else read_scheme(quantization)
    tensors = files.tensors()
    weights = take_weights(tensors, scheme)
    if not weights:
        if scheme is None:
            return None
        cause = (
            f"its {files.chosen} has no FP8 weights"
            if files.chosen
            else f"has none of {', '.join(files.candidates())}"
        )
        raise ValueError(f"from_pretrained: {files.name} names a scheme, but {cause}")
    adapter_name = kwargs.pop("adapter_name", None)
    adapter_options = given.hub_options | (kwargs.pop("adapter_kwargs", None) or {})
    model, info = _build(files, model_class, tensors, weights, kwargs)
    if base_name is not None:
        model.load_adapter(name, adapter_name, adapter_kwargs=adapter_options)
    return model, info


def _configure(files: Files, model_class: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The model's own class, and a config that keeps transformers' quantizers away.

    Arguments that change the config are taken out of `kwargs`.
    """
    from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

    config = deepcopy(kwargs.pop("config", None))
    trust = {"trust_remote_code": kwargs.pop("trust_remote_code", None)}
    if not isinstance(config, PreTrainedConfig):
        config_class = getattr(model_class, "config_class", None) or AutoConfig
        config, unused = config_class.from_pretrained(
            config or files.name, return_unused_kwargs=True, **trust, **kwargs
        )
        for key in (
            kwargs.keys() - unused.keys() - {"attn_implementation", "experts_implementation"}
        ):
            del kwargs[key]
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
        vars(part).pop("compression_config", None)
    if issubclass(model_class, PreTrainedModel):
        return model_class, config
    with torch.device("meta"):
        outline = model_class.from_config(deepcopy(config), **trust)
    is_whole = type(config) is type(outline.config)  # or only a larger model's text part
    return type(outline), config if is_whole else config.get_text_config()


def _build(
    files: Files,
    model_class: Any,
    tensors: dict[str, Tensor],
    weights: dict[str, Blocks],
    kwargs: dict[str, Any],
) -> Loaded:
    """transformers renames, stacks and ties the tensors, as it would those of a 16-bit model."""
    from transformers import GenerationConfig

    asked = kwargs.pop("dtype", kwargs.pop("torch_dtype", None))
    model_class, config = _configure(files, model_class, kwargs)
    stored_types = (t.dtype for t in tensors.values() if t.is_floating_point())
    dtype = (
        (config.dtype or next(stored_types, torch.bfloat16)) if asked in (None, "auto") else asked
    )
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    if (generation := files.read_json("generation_config.json")) is not None:
        kwargs.setdefault("generation_config", GenerationConfig.from_dict(generation))
    state = tensors | {key: Fp8Tensor(stored, dtype) for key, stored in weights.items()}
    model, info = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, **kwargs
    )
    if missing := sorted(info["missing_keys"]):
        raise ValueError(
            f"from_pretrained: {files.name} lacks {len(missing)} of the model's tensors, "
            f"such as {missing[0]}"
        )
    model.name_or_path = model.config.name_or_path = files.name
    _settle(model)
    return model, info


def _settle(model: Any) -> None:
    """Keeps the codes of the weights that products read, and expands the few others."""
    from transformers.pytorch_utils import Conv1D

    owners: dict[Fp8Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, weight in (*module._parameters.items(), *module._buffers.items()):
            if isinstance(weight, Fp8Tensor):
                owners[weight].append((module, name))
    for weight, places in owners.items():
        module, name = places[0]
        is_product = isinstance(module, nn.Linear | Conv1D) or weight.ndim == 3
        is_fp8 = all(leaf.codes.dtype in FP8_TYPES for leaf in weight.stored.leaves())
        if is_product and is_fp8 and len(places) == 1 and name in module._parameters:
            # Slices of one tensor must not share scales, since each may be replaced by itself.
            store_weight(
                module, name, weight.stored.map(lambda w: Blocks(w.codes, w.scale.clone(), w.block))
            )
        else:
            values = weight.dequantize()
            values = nn.Parameter(values) if name in module._parameters else values
            for module, name in places:
                setattr(module, name, values)
