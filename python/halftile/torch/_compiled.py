"""Puts halftile's operators in the graphs that torch.compile traces.

It traces Python, and so would record PyTorch's operators before the dispatcher could replace them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._types import Math
from ._private import STOCK_ADDMM, STOCK_ATTENTION, STOCK_LINEAR, as_harmless, function_modes
from ._routes import is_transformed, needs_gradient
from .ops.attention import attention
from .ops.convolution import are_integers, convolution
from .ops.linear import autocast_linear
from .ops.pointwise import gelu


def _linear(math: Math, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return autocast_linear(math, input, weight, bias)


def _addmm(math: Math, *args: Tensor, **options: object) -> Any:
    if options or len(args) != 3 or args[1].ndim != 2:
        return None
    return autocast_linear(math, args[1], args[2], args[0], transposed=True)


def _convolve(
    math: Math,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    stride, padding, dilation = [
        each if isinstance(each, (tuple, list)) else [each] for each in (stride, padding, dilation)
    ]
    if not are_integers(*stride, *padding, *dilation, groups):
        return None
    return convolution(math, input, weight, bias, stride, padding, dilation, False, (), groups)


WITH_GRADIENTS = {STOCK_LINEAR: _linear, STOCK_ADDMM: _addmm}
WITHOUT_GRADIENTS = {
    torch.conv1d: _convolve,
    torch.conv2d: _convolve,
    STOCK_ATTENTION: attention,
    functional.gelu: gelu,
}


class _Replace(TorchFunctionMode):
    def __init__(self, math: Math | None) -> None:
        self.math = math

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        run: Any = WITH_GRADIENTS.get(function)
        if function in WITHOUT_GRADIENTS and not (
            needs_gradient(*args, *kwargs.values()) or torch.is_autocast_enabled("cpu")
        ):
            run = WITHOUT_GRADIENTS[function]
        if run is not None and self.math is not None and not is_transformed():
            result = run(self.math, *args, **kwargs)
            if result is not None:
                return result
        return function(*args, **kwargs)


def _touch_modes() -> None:
    """Only a graph's first change to the stack of modes counts as a side effect."""
    with _Replace(None):
        pass


def call_in_graph(
    math: Math | None, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any
) -> Any:
    """One mode serves a module and all that are in it."""
    for mode in function_modes():
        if isinstance(mode, _Replace):
            if mode.math == math:
                return call(module, *args, **kwargs)
            outer = mode.math
            as_harmless(setattr, mode, "math", math)
            try:
                return call(module, *args, **kwargs)
            finally:
                as_harmless(setattr, mode, "math", outer)
    as_harmless(_touch_modes)
    with _Replace(math):
        return call(module, *args, **kwargs)
