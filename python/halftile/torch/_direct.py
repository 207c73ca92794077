"""Modules whose whole call is one of halftile's operators, and needs no dispatcher.

A direct call passes the module's `forward` by. So it is made only while that is its library's own,
and nothing could tell: no hook, patch or mode. It gives None otherwise, and the module is called
as usual.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter, is_
from typing import Any, TypeAlias

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.nn import functional

from ._dispatch import MARK
from ._formulas import Formula, added_methods, find_formula, home_of, may_have_formula
from ._private import (
    MODULE_STATE,
    STOCK_ADDMM,
    STOCK_LINEAR,
    is_autocasting,
    is_observed,
    own_parameters,
    uncompiled,
)
from ._routes import are_plain_floats, needs_gradient
from .ops.linear import autocast_linear, linear
from .quantized.tensor import Fp8Tensor

# Takes the module's mark, the module and its one argument.
Direct: TypeAlias = Callable[[Any, Any, Any], Tensor | None]


def is_transposed_linear(kind: type) -> bool:
    """GPT-2's `Conv1D`. Importing transformers takes seconds, and a model with one has done it."""
    return kind is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


@uncompiled
def choose_direct(mark: Any, module: nn.Module, x: object) -> Tensor | None:
    """Is a mark's `direct` until the module's first call."""
    kind, direct = type(module), None
    if kind is nn.Linear or is_transposed_linear(kind):
        if home_of(kind.forward) == kind.__module__:
            direct = partial(_call_linear, kind, kind.forward)
    elif may_have_formula(module):
        direct = _FormulaCall(module).call
    mark.direct = direct
    return None if direct is None else direct(mark, module, x)


@uncompiled
def _call_linear(kind: Any, forward: object, mark: Any, module: Any, x: Any) -> Tensor | None:
    transposed = kind is not nn.Linear
    if (
        type(module) is not kind
        or kind.forward is not forward
        or "forward" in module.__dict__
        or type(x) is not Tensor
        or is_observed(module, x)
        or not (
            torch.addmm is STOCK_ADDMM and x.is_contiguous()  # `forward` takes a view of it
            if transposed
            else functional.linear is STOCK_LINEAR
        )
    ):
        return None
    parameters = own_parameters(module)
    try:
        weight, bias = parameters["weight"], parameters["bias"]
    except KeyError:  # it is a plain attribute
        return None
    if is_grad_enabled() and type(weight) is not Fp8Tensor and needs_gradient(x, weight, bias):
        return None
    run = autocast_linear if is_autocasting() else linear
    return run(mark.math, x, weight, bias, transposed)


class _FormulaCall:
    """Finds what a norm or an activation computes, and finds it again after any change to it."""

    def __init__(self, module: nn.Module) -> None:
        self.kind, self.attribute_count = type(module), len(vars(module))
        self.methods_of = attrgetter("forward", *added_methods(self.kind))
        self.methods = self.methods_of(self.kind)
        self.names = [name for name in vars(module) if name not in MODULE_STATE | {MARK}]
        self.values = [vars(module)[name] for name in self.names]
        self.formulas: dict[object, Formula | None] = {}

    @uncompiled
    def call(self, mark: Any, module: nn.Module, x: Any) -> Tensor | None:
        attributes = module.__dict__
        if not (
            self.methods_of(self.kind) == self.methods
            and type(module) is self.kind
            and len(attributes) == self.attribute_count
            and all(map(is_, map(attributes.get, self.names), self.values))
        ):
            return choose_direct(mark, module, x)
        weight = own_parameters(module).get("weight")
        if (
            not are_plain_floats((x, weight))
            or x is None
            or not x.is_contiguous()  # PyTorch's result would have its strides
            or needs_gradient(x, weight)
            or is_observed(module, x)
        ):
            return None
        shape = x.shape
        if not shape:
            return None
        case = x.dtype, len(shape), shape[-1], None if weight is None else weight.shape
        if case not in self.formulas:
            self.formulas[case] = find_formula(module, x)
        formula = self.formulas[case]
        if formula is None:
            return None
        mark.ran.add(formula.kind)
        return formula.run(x, weight)
