"""Recognises the modules of transformers' models."""

from __future__ import annotations

import inspect
from typing import Any

from transformers import PreTrainedModel
from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from ._attention_interface import Attention, obstacle
from ._experts import Experts
from ._layers import Layer, TransposedLinear
from ._pointwise import Gelu, GeluTanh, RmsNorm

GELUS: dict[type, type[Layer]] = {
    GELUActivation: Gelu,
    GELUTanh: GeluTanh,
    NewGELUActivation: GeluTanh,
}


def _is_llama_norm(kind: Any) -> bool:
    """Most decoders have a copy of it. Those that differ, as Gemma's does, have the same names."""
    if not kind.__name__.endswith("RMSNorm") or not inspect.isfunction(kind.forward):
        return False
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    own, llama = kind.forward.__code__, LlamaRMSNorm.forward.__code__
    return all(
        getattr(own, part) == getattr(llama, part) for part in ("co_code", "co_names", "co_consts")
    )


def find_layer(module: Any, names: frozenset[str]) -> type[Layer] | str | None:
    """As `_accelerate._find_layer`, for a module whose methods use these global names."""
    if isinstance(module, Conv1D):
        return (
            TransposedLinear
            if type(module).forward is Conv1D.forward
            else "it has a forward of its own"
        )
    if "ALL_ATTENTION_FUNCTIONS" in names and not isinstance(module, PreTrainedModel):
        return obstacle(module, names) or Attention
    if {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys():
        options = "has_post_expert_norm", "_is_expert_parallel"
        if any(getattr(module, option, False) for option in options):
            return "its experts have norms of their own, or are shared out between processes"
        if len(inspect.signature(module.forward).parameters) != 3:
            return "its experts take arguments of their own"
        return Experts
    if type(module) in GELUS:
        return GELUS[type(module)]
    return RmsNorm if _is_llama_norm(type(module)) else None
