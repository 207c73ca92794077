"""Moves a model's layers onto halftile."""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from types import FunctionType
from typing import TypeVar, get_args

from torch import nn

from .._types import DType, Math
from . import _layers
from ._layers import Layer
from .quantized.quantize import quantize_model
from .quantized.tensor import has_codes

Model = TypeVar("Model", bound=nn.Module)

# A stock class, the method that a subclass must have left alone, and what replaces it.
STOCK_LAYERS: tuple[tuple[type[nn.Module], str, type[Layer]], ...] = (
    (nn.Linear, "forward", _layers.Linear),
    (nn.Conv1d, "_conv_forward", _layers.Convolution),
    (nn.Conv2d, "_conv_forward", _layers.Convolution),
    (nn.MultiheadAttention, "forward", _layers.MultiheadAttention),
    (nn.TransformerEncoderLayer, "forward", _layers.EncoderLayer),
)


def accelerate(
    model: Model,
    *,
    weights: DType | None = None,
    skip: str | Iterable[str] = (),
    math: Math = "default",
) -> Model:
    """Moves the model's linear layers, convolutions and attention onto halftile, in place.

    Args:
        weights: an FP8 type, to which the linear weights are quantized. They are then frozen. The
            output head, tied weights and PEFT's adapters stay as they are.
        skip: modules to leave as they are, with all that is in them. Each is a module's name or its
            last parts (`"lm_head"`, `"layers.0"`), and may have shell wildcards.
        math: as for `halftile.linear`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: model must be a torch.nn.Module, not {type(model).__name__}")
    if math not in get_args(Math):
        raise ValueError(f"accelerate: math must be one of {get_args(Math)}, not {math!r}")
    skipped = _skipped(model, [skip] if isinstance(skip, str) else skip)
    modules = [module for module in model.modules() if module not in skipped]
    layers = {m: layer for m in modules if isinstance(layer := _find_layer(m), type)}

    if weights is not None:
        quantize_model(model, modules, weights)
    for module, layer in layers.items():
        _layers.mix_in(module, layer, math)
    if _uses_transformers():
        from . import _attention_interface
        from .checkpoints.save import teach_saving

        for module in layers:
            if isinstance(module, _attention_interface.Attention):
                _attention_interface.switch_attention(module)
        teach_saving(model)
    return model


def _uses_transformers() -> bool:
    """Importing it takes seconds, and a model that has its layers has done that."""
    return (
        "transformers.modeling_utils" in sys.modules or "transformers.pytorch_utils" in sys.modules
    )


def _skipped(model: nn.Module, patterns: Iterable[str]) -> set[nn.Module]:
    skipped: set[nn.Module] = set()
    named = list(model.named_modules(remove_duplicate=False))
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"accelerate: skip must hold names of modules, not {pattern!r}")
        found = [m for name, m in named if fnmatchcase(f".{name}", f"*.{pattern}")]
        if not found:
            raise ValueError(f"accelerate: skip has {pattern!r}, but the model has no such module")
        skipped.update(inner for module in found for inner in module.modules())
    return skipped


@cache
def _names_used(kind: type) -> frozenset[str]:
    """The globals and attributes that the class's methods name."""
    methods = (
        m for base in kind.__mro__ for m in vars(base).values() if isinstance(m, FunctionType)
    )
    codes = (getattr(inspect.unwrap(method), "__code__", method.__code__) for method in methods)
    return frozenset(name for code in codes for name in code.co_names)


def _find_layer(module: nn.Module) -> type[Layer] | str | None:
    """What replaces the module; or why nothing does; or None if it is of no interest."""
    if isinstance(module, Layer):
        mixed_in = type(module).__bases__[0]
        return mixed_in if issubclass(mixed_in, Layer) else None
    layer = _layer_for_class(module)
    if not isinstance(layer, type):
        return layer
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy, and has not run yet"
    return "its forward has been replaced" if "forward" in vars(module) else layer


def _layer_for_class(module: nn.Module) -> type[Layer] | str | None:
    kind: type = type(module)
    for stock, method, layer in STOCK_LAYERS:
        if isinstance(module, stock):
            is_stock = getattr(kind, method) is getattr(stock, method)
            return layer if is_stock else "it has a forward of its own"
    if isinstance(module, nn.modules.conv._ConvNd):
        return "halftile has no 3-D or transposed convolution"
    names = _names_used(kind)
    if _uses_transformers():
        from . import _transformers

        if found := _transformers.find_layer(module, names):
            return found
    if "scaled_dot_product_attention" in names:
        return _layers.CallsAttention
    is_attention = "Attention" in kind.__name__ and not names.isdisjoint(("softmax", "Softmax"))
    return "it computes attention by itself" if is_attention else None


@dataclass(frozen=True)
class Report:
    """By the modules' names: what each is now, or why it was left to PyTorch."""

    replaced: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        lines = [
            f"replaced {count}: {kind}" for kind, count in Counter(self.replaced.values()).items()
        ]
        return "\n".join(lines + [f"left {name}: {reason}" for name, reason in self.left.items()])


def report(model: nn.Module) -> Report:
    """Says which of the model's layers run on halftile, and why the others do not."""
    result = Report({}, {})
    for name, module in model.named_modules():
        if not isinstance(module, Layer):
            if reason := _find_layer(module):
                result.left[name] = reason if isinstance(reason, str) else "it was skipped"
        elif obstacle := module.halftile_obstacle():
            result.left[name] = obstacle
        else:
            result.replaced[name] = ", ".join([module.halftile_kind, *_code_types(module)])
    return result


def _code_types(module: nn.Module) -> list[str]:
    weights = (p for p in module.parameters(recurse=False) if has_codes(p))
    return sorted({str(p.codes0.dtype).removeprefix("torch.") for p in weights})
