"""Recognises the norms and activations that models spell as several of PyTorch's operators.

Hundreds of classes do, with the same names for different sums. So a module is known by its answers:
it is given rows of very different sizes and a random weight, and each formula must match on all.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import BuiltinFunctionType, MethodDescriptorType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._dispatch import MARK
from ._private import MODULE_STATE, holds_at_most_a_weight, own_parameters, with_parameters
from .ops.pointwise import activate, rms_norm

# Their norms do nothing but compute. A program's own may also count, log or keep its input.
LIBRARIES = ("transformers", "transformers_modules", "kernels", "diffusers")
ROW_SIZES = (1e-6, 1e-4, 1e-3, 1e-2, 1.0, 4.0, 1e2, 1e5)
CONSTANTS = (type(None), bool, int, float, str, torch.Size, torch.dtype)
BUILTINS = (BuiltinFunctionType, MethodDescriptorType, type)
ONE = torch.ones(1, dtype=torch.float32, device="cpu")


@dataclass(frozen=True)
class Formula:
    kind: str
    run: Callable[[Tensor, Any], Tensor]  # of the input and the weight, which may be None


def home_of(function: object) -> str:
    """The module that it was written in. A wrapper can copy its names, but not its globals."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def _methods(kind: type) -> Iterator[tuple[type, str]]:
    """Those that a call may run and are not nn.Module's, each with a class that has it."""
    bases = [base for base in kind.__mro__ if base not in (nn.Module, object)]
    for name in {"forward"}.union(*map(vars, bases)) - {"__init__", "extra_repr"}:
        yield from ((base, name) for base in bases if callable(getattr(base, name, None)))


def places_read(kind: type) -> list[tuple[object, str]]:
    """Where a call may find functions and settings, besides the module: each object and name."""
    places: set[tuple[object, str]] = {*_methods(kind)}
    for base, method in _methods(kind):
        function = inspect.unwrap(getattr(base, method))
        home = sys.modules.get(home_of(function))
        for name in function.__code__.co_names if home else ():
            own = (each for each in (kind, home) if hasattr(each, name))
            places |= {(o, name) for o in own if not isinstance(getattr(o, name), ModuleType)}
            places |= {(o, name) for o in (torch, functional) if callable(vars(o).get(name))}
            places |= {(Tensor, name)} if callable(getattr(Tensor, name, None)) else set()
    return sorted(places, key=repr)


def _is_stock(value: object) -> bool:
    library = home_of(value).partition(".")[0]
    return isinstance(value, CONSTANTS + BUILTINS) or library in (*LIBRARIES, "torch")


def may_have_formula(module: nn.Module) -> bool:
    """Whether it is safe to question, and answers only from its attributes and `places_read`."""
    kind = type(module)
    attributes = vars(module).keys() - MODULE_STATE - {MARK}
    homes = (home_of(getattr(*method)) for method in _methods(kind))
    return (
        any(word in kind.__name__.lower() for word in ("norm", "gelu"))
        and all(home.partition(".")[0] in LIBRARIES for home in homes)
        and all(isinstance(vars(module)[name], CONSTANTS) for name in attributes)
        and all(_is_stock(getattr(*place)) for place in places_read(kind))
        and holds_at_most_a_weight(module)
    )


def _norm(eps: float, x: Tensor, weight: Tensor | None) -> Tensor:
    return rms_norm(x, weight, eps)


def _offset_norm(eps: float, x: Tensor, weight: Tensor) -> Tensor:
    """Gemma's. The sum is in float32."""
    return rms_norm(x, weight + ONE, eps)


def _activation(name: str, x: Tensor, weight: None) -> Tensor:
    return activate(x, name)


def _candidates(module: nn.Module, has_weight: bool) -> Iterator[Formula]:
    for eps in (value for value in vars(module).values() if type(value) is float and value >= 0):
        yield Formula("norm", partial(_norm, eps))
        if has_weight:
            yield Formula("norm", partial(_offset_norm, eps))
    if not has_weight:
        for name in "gelu", "gelu_tanh":
            yield Formula("activation", partial(_activation, name))


def _agree(got: Tensor, expected: Tensor, x: Tensor) -> bool:
    """To float32's rounding. An activation's tail is only as exact as its input's last bit."""
    return bool(
        ((got - expected).abs() <= 4e-6 * expected.abs() + 1e-6 * x.abs().clamp(max=8)).all()
    )


@torch.no_grad()
def find_formula(module: nn.Module, like: Tensor) -> Formula | None:
    """The one that it computes on inputs of this type, rank and width."""
    width, parameters = like.shape[-1], own_parameters(module)
    has_weight = parameters.get("weight") is not None
    if like.ndim < 2 or not width or (has_weight and parameters["weight"].shape != (width,)):
        return None
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    sizes = torch.tensor(ROW_SIZES, dtype=torch.float32)[:, None]
    x = draw((*(2,) * (like.ndim - 2), len(sizes), width)) * sizes
    weight = draw(width) if has_weight else None
    twin = with_parameters(module, parameters | ({"weight": weight} if has_weight else {}))
    try:
        expected, own = twin.forward(x.clone()), module.forward(x.to(like.dtype, copy=True))
        if (own.dtype, own.shape, own.is_contiguous()) != (like.dtype, x.shape, True):
            return None
    except Exception:  # it wants other shapes or more arguments, or gives more than a tensor
        return None
    candidates = _candidates(module, has_weight)
    return next((each for each in candidates if _agree(each.run(x, weight), expected, x)), None)
