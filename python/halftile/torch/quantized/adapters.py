"""PEFT's adapters are there to be trained, so none of their weights is quantized.

Some begin as a copy of one of the model's layers, as `modules_to_save` does. Nothing tells a layer
why it is copied, so the copy gets plain weights when PEFT puts it among its adapters.
"""

from __future__ import annotations

from functools import cache
from weakref import WeakSet

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from .tensor import has_codes

_holders: WeakSet[nn.Module] = WeakSet()  # the dicts in which PEFT keeps adapters by name


def _is_for_adapters(parent: nn.Module, name: str) -> bool:
    return name in getattr(type(parent), "adapter_layer_names", ())


def _holders_in(model: nn.Module) -> list[nn.Module]:
    return [
        child
        for module in model.modules()
        for name, child in module.named_children()
        if _is_for_adapters(module, name)
    ]


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    return {inner for holder in _holders_in(model) for inner in holder.modules()}


def _expand(adapter: nn.Module) -> None:
    for module in adapter.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if has_codes(weight):
                values = weight.detach().dequantize()
                setattr(module, name, nn.Parameter(values, weight.requires_grad))


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if type(child) is nn.ModuleDict and _is_for_adapters(parent, name):
        _holders.add(child)
    elif type(parent) is nn.ModuleDict and child is not None and parent in _holders:
        _expand(child)


@cache
def _install() -> None:
    """Once, and only in a process that quantizes something."""
    register_module_module_registration_hook(_on_new_child)


def keep_adapters_plain(model: nn.Module) -> None:
    """Those that it is given later."""
    _install()
    _holders.update(_holders_in(model))
