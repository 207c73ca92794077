"""Modules whose whole call is one of halftile's operators, and needs no dispatcher.

A direct call passes the module's `forward` by. So it is made only while that is its library's own,
and nothing could tell: no hook, patch or mode. It gives None otherwise, and the module is called
as usual.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, lru_cache
from operator import attrgetter, itemgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.nn import functional

from ._dispatch import MARK, on_pytorch
from ._formulas import Formula, find_formula, home_of, may_have_formula, places_read
from ._private import (
    CONV_METHODS,
    MODULE_STATE,
    STOCK_ADDMM,
    STOCK_CONV2D,
    STOCK_LINEAR,
    holds_at_most_a_weight,
    is_autocasting,
    is_observed,
    own_parameters,
    uncompiled,
)
from ._routes import are_plain_floats, needs_gradient
from .ops.convolution import are_integers, convolution
from .ops.linear import autocast_linear, linear
from .quantized.tensor import QuantizedTensor

# Takes the module's mark, the module and its one argument.
Direct: TypeAlias = Callable[[Any, Any, Any], Tensor | None]

conv_methods = attrgetter(*CONV_METHODS)

CONV_NAMES = *CONV_METHODS, "weight", "bias"  # a module's own attribute would hide each


def is_transposed_linear(kind: type) -> bool:
    """GPT-2's `Conv1D`. Importing transformers takes seconds, and a model with one has done it."""
    return kind is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


@uncompiled
def choose_direct(mark: Any, module: nn.Module, x: object) -> Tensor | None:
    """Is a mark's `direct` until the module's first call, and again after any change to it.

    Like modules share one. Weights that stream past empty the caches, and then each object that a
    call touches costs more than its Python does.
    """
    kind: Any = type(module)
    direct = None
    if kind is nn.Linear or is_transposed_linear(kind):
        if home_of(kind.forward) == kind.__module__:
            direct = _linear_call(kind, kind.forward)
    elif kind is nn.Conv2d:
        if all(home_of(method) == kind.__module__ for method in conv_methods(kind)):
            direct = _convolution_call(conv_methods(kind))
    elif may_have_formula(module):
        names = tuple(name for name in vars(module) if name not in MODULE_STATE | {MARK})
        places = tuple(places_read(kind))
        values = *(vars(module)[name] for name in names), *(getattr(*place) for place in places)
        direct = _formula_call(kind, names, places, *values)
    mark.direct = direct
    return None if direct is None else direct(mark, module, x)


@cache
def _linear_call(kind: Any, forward: object) -> Direct:
    transposed = kind is not nn.Linear

    @uncompiled
    def call(mark: Any, module: Any, x: Any) -> Tensor | None:
        if (
            type(module) is not kind
            or kind.forward is not forward
            or "forward" in (attributes := module.__dict__)
            or "weight" in attributes
            or "bias" in attributes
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
        if (
            is_grad_enabled()
            and type(weight) is not QuantizedTensor
            and needs_gradient(x, weight, bias)
        ):
            return None
        run = autocast_linear if is_autocasting() else linear
        return run(mark.math, x, weight, bias, transposed)

    return call


@cache
def _convolution_call(methods: tuple[object, object]) -> Direct:
    @uncompiled
    def call(mark: Any, module: Any, x: Any) -> Tensor | None:
        if (
            type(module) is not nn.Conv2d
            or conv_methods(nn.Conv2d) != methods
            or not module.__dict__.keys().isdisjoint(CONV_NAMES)
            or functional.conv2d is not STOCK_CONV2D
            or type(x) is not Tensor
            or is_observed(module, x)
            or is_autocasting()
            or module.padding_mode != "zeros"
            or not type(module.stride) is type(module.padding) is type(module.dilation) is tuple
            or not are_integers(*module.stride, *module.padding, *module.dilation, module.groups)
        ):
            return None
        parameters = own_parameters(module)
        try:
            arguments = x, parameters["weight"], parameters["bias"]
        except KeyError:
            return None
        if needs_gradient(*arguments):
            return None
        geometry = module.stride, module.padding, module.dilation
        result = convolution(mark.math, *arguments, *geometry, False, (), module.groups)
        if result is None and x.ndim == 4:
            return on_pytorch(STOCK_CONV2D, *arguments, *geometry, module.groups)
        return result

    return call


@lru_cache(256, typed=True)
def _formula_call(
    kind: type, names: tuple[str, ...], places: tuple[tuple[object, str], ...], *values: object
) -> Direct:
    """For a norm or an activation. `values` are of its attributes, and then of the places."""
    (homes, keys), found = zip(*places), [*values[len(names) :]]
    size, values_of = len(MODULE_STATE) + len(names) + 1, itemgetter(*names, names[0])
    own = *values[: len(names)], values[0]  # a getter gives a tuple only for several names
    types = [*map(type, own)]  # 1, 1.0 and True are equal
    formulas: dict[object, Formula | None] = {}

    @uncompiled
    def call(mark: Any, module: nn.Module, x: Any) -> Tensor | None:
        attributes = module.__dict__
        try:
            now = values_of(attributes)
            is_same = (
                [*map(type, now)] == types and now == own and [*map(getattr, homes, keys)] == found
            )
        except (KeyError, AttributeError, RuntimeError, ValueError):  # gone, or now a tensor
            is_same = False
        if not (
            is_same
            and len(attributes) == size
            and type(module) is kind
            and holds_at_most_a_weight(module)
        ):
            mark.direct = choose_direct
            return None
        weight = own_parameters(module).get("weight")
        if (
            type(x) is not Tensor
            or not are_plain_floats((x, weight))
            or not x.is_contiguous()  # PyTorch's result would have its strides
            or not (shape := x.shape)
            or (is_grad_enabled() and needs_gradient(x, weight))
            or is_observed(module, x)
        ):
            return None
        case = x.dtype, len(shape), shape[-1], None if weight is None else weight.shape
        if case not in formulas:
            formulas[case] = find_formula(module, x)
        if (formula := formulas[case]) is None:
            return None
        mark.ran.add(formula.kind)
        return formula.run(x, weight)

    return call
