"""Opens quantized checkpoints without expanding them."""

from __future__ import annotations

import os
from collections import defaultdict
from copy import deepcopy
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .._accelerate import accelerate
from ..quantized.groups import Groups
from ..quantized.state import Place, own_tensors, store_weight, teach_model
from ..quantized.storage import Storage
from ..quantized.tensor import VALUE_TYPES, QuantizedTensor, has_codes
from .files import Files
from .schemes import read_scheme, take_weights
from .spare_scales import restore_codes

Loaded: TypeAlias = tuple[Any, dict[str, Any]]  # a model, and transformers' loading info

OPTIONS = ("weights", "group_size", "zero_point", "head", "skip", "math")  # of `accelerate`


def from_pretrained(
    name_or_folder: str | os.PathLike[str], model_class: Any = None, **kwargs: Any
) -> Any:
    """Opens a checkpoint as `model_class.from_pretrained` does, and accelerates the model.

    Quantized weights stay so, mapped from their files. `model_class` is by default
    `AutoModelForCausalLM`. The arguments that `accelerate` has go to it, and the others to
    transformers. A PEFT adapter is loaded onto its base model. A quantized checkpoint that is
    damaged, incomplete or of an unknown scheme is a `ValueError`.
    """
    import transformers

    model_class = model_class or transformers.AutoModelForCausalLM
    options = {key: kwargs.pop(key) for key in OPTIONS if key in kwargs}
    wants_info = kwargs.pop("output_loading_info", False)
    name = os.fspath(name_or_folder)
    given = Files(name, kwargs)
    base_name = given.base_name()
    elsewhere = {"revision", "subfolder"} if base_name not in (None, name) else set()
    base_kwargs = {key: kwargs[key] for key in kwargs.keys() - elsewhere}  # those are the adapter's
    files = Files(base_name or name, base_kwargs)
    adapter_name = base_kwargs.pop("adapter_name", None)
    adapter_options = given.hub_options | (base_kwargs.pop("adapter_kwargs", None) or {})
    loaded = _open_quantized(files, model_class, base_kwargs)
    model, info = loaded or model_class.from_pretrained(name, output_loading_info=True, **kwargs)
    if scales := files.spare_scales():
        restore_codes(model, scales)
    if loaded and base_name is not None:
        model.load_adapter(name, adapter_name, adapter_kwargs=adapter_options)
    if files.is_pickled or kwargs.get("disable_mmap"):
        _leave_files(model)
    accelerate(model, **options)
    return (model, info) if wants_info else model


def _open_quantized(files: Files, model_class: Any, kwargs: dict[str, Any]) -> Loaded | None:
    """None for a checkpoint that is not quantized."""
    quantization = files.quantization_config()
    scheme = None if quantization is None else read_scheme(quantization)
    tensors = files.tensors()
    weights = take_weights(tensors, scheme)
    if not weights:
        if scheme is None:
            return None
        _check_without_weights(files)
    model, info = _build(files, model_class, tensors, weights, kwargs)
    if weights and quantization is not None:  # or saving the config would erase it
        model.config.quantization_config = quantization
    return model, info


def _check_without_weights(files: Files) -> None:
    """A quantized model's config may have been saved beside plain weights, which is no harm."""
    present = list(filter(files.find, files.candidates()))
    if not present:
        cause = f"has none of {', '.join(files.candidates())}"
    elif len(present) > 1:
        cause = f"its {present[0]} has no quantized weights, and hides {present[1]}"
    else:
        return
    raise ValueError(f"from_pretrained: {files.name} names a scheme, but {cause}")


def _leave_files(model: nn.Module) -> None:
    """`torch.save` empties a file before it reads the tensors, which must not be mapped from it."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu:
            tensor.data = deepcopy(tensor.data) if has_codes(tensor) else tensor.data.clone()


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
        outline = model_class.from_config(deepcopy(config), dtype=torch.float32, **trust)
    is_whole = type(config) is type(outline.config)  # or only a larger model's text part
    return type(outline), config if is_whole else config.get_text_config()


def _build(
    files: Files,
    model_class: Any,
    tensors: dict[str, Tensor],
    weights: dict[str, Storage],
    kwargs: dict[str, Any],
) -> Loaded:
    """transformers renames, stacks and ties the tensors, as it would those of a 16-bit model."""
    from transformers import GenerationConfig

    asked = kwargs.pop("dtype", kwargs.pop("torch_dtype", None))
    model_class, config = _configure(files, model_class, kwargs)
    saved_as = (files.read_json("config.json") or {}).get("architectures") or []
    dtype = _model_type(asked, config, tensors)
    if (generation := files.read_json("generation_config.json")) is not None:
        kwargs.setdefault("generation_config", GenerationConfig.from_dict(generation))
    state = tensors | {key: QuantizedTensor(stored, dtype) for key, stored in weights.items()}
    model, info = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, **kwargs
    )
    if missing := _lost_keys(model, info["missing_keys"], saved_as):
        raise ValueError(
            f"from_pretrained: {files.name} lacks {len(missing)} of the model's tensors, "
            f"such as {missing[0]}"
        )
    model.name_or_path = model.config.name_or_path = files.name
    _settle(model)
    return model, info


def _model_type(asked: Any, config: Any, tensors: dict[str, Tensor]) -> torch.dtype:
    if isinstance(asked, dict):  # transformers gives every part the type of the whole
        asked = asked.get("", torch.get_default_dtype())
    if asked not in (None, "auto"):
        return getattr(torch, asked) if isinstance(asked, str) else asked
    types = config.dtype, *(tensor.dtype for tensor in tensors.values())
    return next((dtype for dtype in types if dtype in VALUE_TYPES), torch.bfloat16)


def _lost_keys(model: Any, missing: set[str], saved_as: list[str]) -> list[str]:
    """Those that the saved model had. The others are a new head, or a pooler that it needs."""
    import transformers

    if not missing or type(model).__name__ in saved_as:
        return sorted(missing)
    body = model.base_model
    prefix = "" if body is model else f"{model.base_model_prefix}."
    kind = getattr(transformers, saved_as[0], None) if saved_as else None
    if kind is not None and type(model.config) is kind.config_class:
        with torch.device("meta"):
            body = kind(deepcopy(model.config)).base_model
    return sorted(missing & body.state_dict(prefix=prefix).keys())


def _settle(model: Any) -> None:
    """Keeps the codes of the weights that products read, and expands the few others."""
    from transformers.pytorch_utils import Conv1D

    owners: dict[QuantizedTensor, list[Place]] = defaultdict(list)
    for module in model.modules():
        for name, weight in own_tensors(module):
            if isinstance(weight, QuantizedTensor):
                owners[weight].append((module, name))
    for weight, places in owners.items():
        modules = [module for module, _ in places]
        is_parameter = isinstance(weight, nn.Parameter)
        is_matrix = any(isinstance(m, nn.Linear | Conv1D) for m in modules) and weight.ndim == 2
        is_stack = weight.ndim == 3 and not isinstance(modules[0], nn.Conv1d | nn.ConvTranspose1d)
        is_free = len(places) == 1 or isinstance(weight.stored, Groups)  # `accelerate` tied those
        if (is_matrix or is_stack) and has_codes(weight) and is_free and is_parameter:
            store_weight(places, weight.stored)
        else:
            values = weight.detach().dequantize()
            values = nn.Parameter(values) if is_parameter else values
            for module, name in places:
                setattr(module, name, values)
    if any(map(has_codes, owners)):
        teach_model(model)
