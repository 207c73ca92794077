"""Pickled models name classes and functions by the modules that held them when they were saved."""

from __future__ import annotations

import sys
from functools import partial
from pkgutil import resolve_name
from types import ModuleType

# Within this package: a module that is gone, a name in it, and what stands for that name today.
MOVED = {
    "_frozen": {
        "Fp8Tensor": "quantized.tensor:fp8_tensor",
        "frozen_parameter": "quantized.tensor:fp8_parameter",
    },
    "_save": {"save_pretrained": "checkpoints.save:save_pretrained"},
    "_state": {
        "_split_weights": "quantized.state:_split_weights",
        "gather_weights": "quantized.state:gather_weights",
    },
    "_storage": {
        "Blocks": "quantized.storage:Blocks",
        "Joined": "quantized.storage:Joined",
        "_from_bytes": "quantized.storage:_from_bytes",
    },
}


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
