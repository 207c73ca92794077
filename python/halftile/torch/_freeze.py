"""Makes a model's calls into programs of halftile's kernels, for inference."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .._types import DType, Math
from ._accelerate import Model, prepare, prepare_saving
from ._marks import mark_of, set_mark
from .frozen.unit import Frozen, Unit
from .frozen.weights import FrozenWeight, freeze_weights, lock
from .fusion.packing import math_for


def freeze(
    model: Model,
    *,
    weights: DType | None = None,
    group_size: int | None = None,
    zero_point: bool = False,
    head: bool | DType = False,
    skip: str | Iterable[str] = (),
    math: Math | None = None,
    skip_padding: bool = False,
) -> Model:
    """Prepares the model for inference, in place. It is called as before.

    Its first call traces it, packs its weights and fuses its operators. Training it or changing a
    weight is an error.

    Args:
        weights, group_size, zero_point, head, skip: as for `accelerate`.
        math: as for `halftile.linear`. Left alone, it is "default" for float32, "fast" for 16-bit
            types, and "int8" on integer or 4-bit weights.
        skip_padding: leaves out the positions that `attention_mask` hides, and gives zeros there.

    >>> import torch, halftile.torch as htt
    >>> model = htt.freeze(torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.ReLU()))
    >>> model(torch.ones(3, 4)).shape
    torch.Size([3, 2])
    >>> htt.report(model).replaced
    {'0': 'linear, packed, with activation'}
    """
    if type(skip_padding) is not bool:
        raise TypeError(f"freeze: skip_padding must be True or False, not {skip_padding!r}")
    with lock:
        recipe = weights, group_size, zero_point, head
        modules = set(prepare("freeze", model, *recipe, skip, "default" if math is None else math))
        frozen = Frozen(math, skip_padding, has_weights=True)
        freeze_weights(model, modules, frozen.forget)
        for module in model.eval().modules():
            _add_unit(module, frozen, module in modules)
        prepare_saving(model)
    return model


def _add_unit(module: nn.Module, frozen: Frozen, is_chosen: bool) -> None:
    old = mark_of(module)
    assert old is not None
    math = _math_of(module, frozen) if is_chosen and old.math else None
    set_mark(module, math, old.why_wide, Unit(frozen))


def _math_of(module: nn.Module, frozen: Frozen) -> Math:
    """For the operators that no program has a kernel of its own for."""
    weights = [w for w in module.parameters() if isinstance(w, FrozenWeight) and w.ndim > 1]
    has_integers = any(weight.store.has_integers for weight in weights)
    return frozen.math or math_for(weights[0].dtype if weights else torch.float32, has_integers)


def compile_graph(graph: torch.fx.GraphModule, inputs: object) -> Callable[..., Any]:
    """The back end "halftile" of `torch.compile`. The weights are its inputs, so none is packed."""
    set_mark(graph.eval(), "default", unit=Unit(Frozen(None, False, has_weights=True)))
    return graph
