"""Pickled models name classes and functions by the modules that held them when they were saved."""

from __future__ import annotations

import sys
from functools import partial
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from torch import nn

from ._marks import set_mark
from ._private import attention_implementation, set_attention_implementation

LAYER = "_pickles:Layer"
ATTENTION_NAMES = {"halftile": "sdpa", "halftile_eager": "eager"}

# Within this package: a module that is gone, a name in it, and what stands for that name today.
MOVED = {
    "_attention_interface": {"Attention": LAYER},
    "_experts": {"Experts": LAYER},
    "_frozen": {
        "Fp8Tensor": "quantized.tensor:quantized_tensor",
        "frozen_parameter": "quantized.tensor:quantized_parameter",
    },
    "_layers": {
        "_new_layer": "_pickles:new_layer",
        **dict.fromkeys(("Linear", "TransposedLinear", "Convolution", "EncoderLayer"), LAYER),
        **dict.fromkeys(("CallsAttention", "MultiheadAttention"), LAYER),
    },
    "_pointwise": dict.fromkeys(("Gelu", "GeluTanh", "RmsNorm"), LAYER),
    "_save": {"save_pretrained": "checkpoints.save:save_pretrained"},
    "_state": {
        "_split_weights": "quantized.state:_split_weights",
        "gather_weights": "quantized.state:gather_weights",
    },
    "_storage": {
        "Blocks": "quantized.blocks:Blocks",
        "Joined": "quantized.storage:Joined",
        "_from_bytes": "quantized.blocks:_from_bytes",
    },
}


class Layer:
    """Release 0.1.0 mixed a class into each layer's. This one leaves once the state is set."""

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        self.__class__ = type(self).__bases__[1]
        self.__setstate__({k: v for k, v in state.items() if not k.startswith("halftile_")})
        set_mark(self, state["halftile_math"])
        config = state.get("config")
        if stock_name := ATTENTION_NAMES.get(str(attention_implementation(config))):
            set_attention_implementation(config, stock_name)


def new_layer(layer: type, stock: type[nn.Module]) -> object:
    return object.__new__(type(stock.__name__, (layer, stock), {}))


def _find(places: dict[str, str], name: str) -> object:
    """Only when asked, since some of the modules import transformers."""
    if name not in places:
        raise AttributeError(name)
    return resolve_name(f"{__package__}.{places[name]}")


def register_moved_modules() -> None:
    for name, places in MOVED.items():
        module = ModuleType(f"{__package__}.{name}")
        vars(module)["__getattr__"] = partial(_find, places)
        sys.modules[module.__name__] = module
