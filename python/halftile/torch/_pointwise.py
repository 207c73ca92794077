"""Norms and activations that models spell as several of PyTorch's operators, or as a slow one."""

from __future__ import annotations

from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from .. import _elementwise
from .._types import Activation
from ._layers import Layer
from ._routes import has_kernel, needs_gradient, register


def _result(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _elementwise.rms_norm(x, weight, eps=eps)


def _activate(x: Tensor, activation: str) -> Tensor:
    return _elementwise.reduce([x], activation=cast(Activation, activation))


rms_norm = register("rms_norm", _rms_norm, _result)
activate = register("activation", _activate, _result)


def _suits(x: Tensor, weight: Tensor | None = None) -> bool:
    """PyTorch's result would have the strides of `x`, and ours is contiguous."""
    return (
        has_kernel(x, weight) and not needs_gradient(x, weight) and x.ndim > 0 and x.is_contiguous()
    )


class RmsNorm(Layer):
    halftile_kind = "norm"

    def forward(self: Any, hidden_states: Tensor) -> Any:
        weight = self.weight
        if _suits(hidden_states, weight) and weight.shape == hidden_states.shape[-1:]:
            return rms_norm(hidden_states, weight, self.variance_epsilon)
        return super().forward(hidden_states)


class Gelu(Layer):
    halftile_kind = "activation"
    activation: ClassVar[str] = "gelu"

    def forward(self, input: Tensor) -> Any:
        return activate(input, self.activation) if _suits(input) else super().forward(input)


class GeluTanh(Gelu):
    activation = "gelu_tanh"
