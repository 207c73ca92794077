"""Norms and activations that models spell as several of PyTorch's operators, or as a slow one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from ... import _elementwise
from ..._types import Activation, Math
from .._routes import has_kernel, register

GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def _result(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _elementwise.rms_norm(x, weight, eps=eps)


def _activate(x: Tensor, activation: str) -> Tensor:
    return _elementwise.reduce([x], activation=cast(Activation, activation))


rms_norm = register("rms_norm", _rms_norm, _result)
activate = register("activation", _activate, _result)


def _suits(x: Tensor, weight: Tensor | None = None) -> bool:
    """PyTorch's result would have the strides of `x`, and ours is contiguous."""
    return has_kernel(x, weight) and x.ndim > 0 and x.is_contiguous()


def gelu(math: Math, input: Tensor, approximate: str = "none") -> Tensor | None:
    return activate(input, GELUS[approximate]) if approximate in GELUS and _suits(input) else None


def torch_rms_norm(
    math: Math,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor | None:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    if not (_suits(x, weight) and eps >= 0 and tuple(normalized_shape) == x.shape[-1:]):
        return None
    return rms_norm(x, weight, eps) if weight is None or weight.shape == x.shape[-1:] else None
