"""Moves a model's work onto halftile."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar, get_args

from torch import nn

from .._types import DType, Math
from ._marks import mark_of, set_mark
from .frozen.weights import FrozenWeight
from .quantized.quantize import quantize_model
from .quantized.recipe import read_recipe

Model = TypeVar("Model", bound=nn.Module)


def accelerate(
    model: Model,
    *,
    weights: DType | None = None,
    group_size: int | None = None,
    zero_point: bool = False,
    head: bool | DType = False,
    skip: str | Iterable[str] = (),
    math: Math = "default",
) -> Model:
    """Runs the model's products, convolutions, attention and norms on halftile, in place.

    That changes its speed and the last bits of its results, and nothing else.

    Args:
        weights: the type to which the linear weights are quantized: `"int8"`, `"int4"`, `"mxfp4"`,
            `"nvfp4"` or an FP8 type. They do not train. The output head, tied weights and PEFT's
            adapters stay as they are.
        group_size: for int8 and int4, the inputs that share a scale: a multiple of 16, or -1 for
            all. The default is 32.
        zero_point: gives each group of int4 a zero point too.
        head: quantizes the output head too, and the embeddings that are tied to it: as the other
            weights, or to the type that it names.
        skip: modules to leave as they are, with all that is in them. Each is a module's name or its
            last parts (`"lm_head"`, `"layers.0"`), and may have shell wildcards.
        math: as for `halftile.linear`.
    """
    prepare("accelerate", model, weights, group_size, zero_point, head, skip, math)
    prepare_saving(model)
    return model


def prepare(
    caller: str,
    model: nn.Module,
    weights: DType | None,
    group_size: int | None,
    zero_point: bool,
    head: bool | DType,
    skip: str | Iterable[str],
    math: Math,
) -> list[nn.Module]:
    """Gives the modules that were not skipped."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, not {type(model).__name__}")
    if math not in get_args(Math):
        raise ValueError(f"{caller}: math must be one of {get_args(Math)}, not {math!r}")
    if weights is not None and any(isinstance(w, FrozenWeight) for w in model.parameters()):
        raise ValueError(f"{caller}: a frozen model's weights cannot be quantized")
    skipped = _skipped(caller, model, [skip] if isinstance(skip, str) else skip)
    if any(isinstance(w, FrozenWeight) for m in skipped for w in m.parameters(recurse=False)):
        raise ValueError(f"{caller}: skip names a module whose weights are frozen already")
    modules = [module for module in model.modules() if module not in skipped]
    if weights is not None:
        recipe = read_recipe("weights", weights, group_size, zero_point)
        head_recipe = (
            None if head is False else recipe if head is True else read_recipe("head", head)
        )
        wide = quantize_model(model, modules, recipe, head_recipe)
    elif group_size is not None or zero_point or head:
        raise ValueError(f"{caller}: group_size, zero_point and head need weights")
    else:
        wide = {module: mark.why_wide for module in modules if (mark := mark_of(module))}
    for module in modules:
        if (mark := mark_of(module)) and mark.unit and mark.math:
            continue  # it is frozen
        # This one never calls its `out_proj`, but computes with the weights itself.
        is_left = isinstance(module, nn.MultiheadAttention) and module.out_proj in skipped
        set_mark(module, None if is_left else math, wide.get(module, ""))
    for module in skipped:
        if mark_of(module) is None:
            set_mark(module, None)
    return modules


def prepare_saving(model: nn.Module) -> None:
    if "transformers.modeling_utils" in sys.modules:  # importing it takes seconds
        from .checkpoints.save import teach_saving

        teach_saving(model)


def _skipped(caller: str, model: nn.Module, patterns: Iterable[str]) -> set[nn.Module]:
    skipped: set[nn.Module] = set()
    named = list(model.named_modules(remove_duplicate=False))
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{caller}: skip must hold names of modules, not {pattern!r}")
        found = [m for name, m in named if fnmatchcase(f".{name}", f"*.{pattern}")]
        if not found:
            raise ValueError(f"{caller}: skip has {pattern!r}, but the model has no such module")
        skipped.update(inner for module in found for inner in module.modules())
    return skipped
