"""Matrix products: what a linear layer becomes under autograd, and what models call themselves."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from ... import _products
from ..._types import Math
from .._dispatch import current_math
from .._private import GROUPED_MM, has_tangents, view_base
from .._routes import has_kernel, is_plain, is_watched, register
from ..quantized.storage import Leaf, NoSuchView
from ..quantized.tensor import QuantizedTensor, has_codes
from .amx import HAS_AMX, amx_is_faster, amx_takes
from .linear import linear, stored_linear

aten = torch.ops.aten

GROUP_ALIGNMENT = 16  # bytes: PyTorch refuses other rows, or pads them


def _math_for(math: Math, a: Tensor, b: Tensor) -> Math:
    """Models multiply positions by frequencies in float32 because no coarser product will do."""
    if math in ("fast", "int8") and a.dtype is torch.float32 and type(b) is not QuantizedTensor:
        return math if isinstance(view_base(b), Parameter) else "default"
    return math


def addmm(math: Math, bias: Tensor | None, a: Tensor, b: Tensor, **factors: Any) -> Tensor | None:
    if factors or a.ndim != 2 or (bias is not None and bias.shape != b.shape[1:]):
        return None
    return linear(_math_for(math, a, b), a, b, bias, transposed=True)


def mm(math: Math, a: Tensor, b: Tensor) -> Tensor | None:
    return addmm(math, None, a, b)


def _matmul(a: Tensor, b: Tensor, math: str) -> Tensor:
    return _products.matmul(a, b, math=cast(Math, math))


def _result(a: Tensor, b: Tensor, math: str) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]))


matmul = register("matmul", _matmul, _result)


def _is_stack_for(x: Tensor, stack: Tensor) -> bool:
    """Whether halftile can multiply the rows of `x` by each matrix of a stack."""
    is_quantized = has_codes(stack) and stack.is_cpu and stack.dtype is x.dtype
    return (
        has_kernel(x, None if is_quantized else stack)
        and stack.ndim == 3
        and x.shape[-1] == stack.shape[1]
        and x.numel() * stack.numel() > 0
    )


def _times_matrix(math: Math, x: Tensor, stack: Tensor, index: int) -> Any:
    if type(stack) is QuantizedTensor:
        with suppress(NoSuchView):
            return stored_linear(math, x, stack.matrices[index], None, transposed=True)
        stack = stack.dequantize()
    return linear(math, x, stack[index], None, transposed=True)


def bmm(math: Math, a: Tensor, b: Tensor) -> Tensor | None:
    if type(a) is QuantizedTensor and type(b) is not QuantizedTensor and a.ndim == b.ndim == 3:
        flipped = bmm(math, b.transpose(-2, -1), a.transpose(-2, -1))
        return None if flipped is None else flipped.transpose(-2, -1).contiguous()
    if a.ndim != 3 or not _is_stack_for(a, b) or a.shape[0] != b.shape[0]:
        return None
    if type(b) is QuantizedTensor:
        return torch.stack([_times_matrix(math, x, b, index) for index, x in enumerate(a)])
    if HAS_AMX and amx_is_faster(math, a, a.shape[1], a.shape[1] * b.numel()):
        return None
    return matmul(a, b, _math_for(math, a, b))


def _whole_stack(math: Math, x: Tensor, stack: Tensor) -> Any:
    """As `grouped_linear` takes it. None where each expert needs a call of its own."""
    if is_watched():
        return None
    if type(stack) is not QuantizedTensor:
        return None if HAS_AMX and amx_takes(math, x) else stack.transpose(1, 2)
    stored = stack.stored.transposed
    return stored.operand if isinstance(stored, Leaf) else None


def grouped_mm(
    math: Math, x: Tensor, stack: Tensor, ends: Tensor | None = None, *others: object
) -> Tensor | None:
    """A mixture of experts: the rows up to each of `ends` meet that expert's matrix."""
    if (
        ends is None
        or any(other is not None for other in others)
        or not (x.ndim == 2 and _is_stack_for(x, stack))
        or not (is_plain(ends) and ends.dtype is torch.int32 and ends.shape == stack.shape[:1])
    ):
        return None
    if type(stack) is not QuantizedTensor and any(
        size * x.itemsize % GROUP_ALIGNMENT for size in stack.shape[1:]
    ):
        return None
    bounds = [0, *ends.tolist(), len(x)]
    if bounds != sorted(bounds):
        return None
    if (weights := _whole_stack(math, x, stack)) is not None:
        experts = np.arange(len(stack)).repeat(np.diff(bounds[:-1]))[:, None]
        result = _products.grouped_linear(x[: len(experts)], weights, experts, math=math)[:, 0]
        if len(result) == len(x):
            return result
        parts = [result]
    else:
        parts = [
            _times_matrix(math, x[start:end], stack, index)
            for index, (start, end) in enumerate(pairwise(bounds[:-1]))
            if start < end
        ]
    return torch.cat([*parts, x.new_zeros((len(x) - bounds[-2], stack.shape[2]))])


PRODUCTS: dict[object, Callable[..., Tensor | None]] = {
    aten.mm.default: mm,
    aten.addmm.default: addmm,
    aten.bmm.default: bmm,
    GROUPED_MM: grouped_mm,
}


def quantized_product(operator: object, *args: Any, **kwargs: Any) -> Any:
    """One of PRODUCTS, for a quantized weight's `__torch_dispatch__`."""
    if has_tangents():
        return NotImplemented
    with torch.no_grad():  # autograd has seen the call already
        result = PRODUCTS[operator](current_math(), *args, **kwargs)
    return NotImplemented if result is None else result
