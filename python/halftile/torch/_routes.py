"""Which way a call goes: to PyTorch, to halftile through the dispatcher, or straight to halftile.

Every layer asks these questions on every call, so they are written for speed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVarTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from .._builtin import builtin
from ._private import has_tangents, is_in_functorch, is_profiling, is_tracing

Arguments = TypeVarTuple("Arguments")

MAX_RANK = 8
PLAIN_CLASSES = (Tensor, Parameter)
FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def is_plain(tensor: Tensor) -> bool:
    """Whether it is no more than values in the CPU's memory."""
    return (
        type(tensor) in PLAIN_CLASSES
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and (is_dynamo_compiling() or not tensor.is_neg())
    )


@builtin
def are_plain_floats(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether those that are not None are plain, of a rank that fits, and of one of FLOAT_TYPES."""


def has_kernel(*tensors: Tensor | None) -> bool:
    """`are_plain_floats`, also for the stand-ins that torch.compile traces with."""
    if not is_dynamo_compiling():
        return are_plain_floats(tensors)
    given = [tensor for tensor in tensors if tensor is not None]
    return all(
        is_plain(t) and t.ndim <= MAX_RANK and t.dtype in FLOAT_TYPES and t.dtype is given[0].dtype
        for t in given
    )


def is_transformed() -> bool:
    """Whether operators do more than compute: under `torch.func`, `jit.trace` or with tangents."""
    return (
        has_tangents()
        or is_in_functorch()
        or (not is_dynamo_compiling() and is_tracing())  # torch 2.10 cannot compile the question
    )


def needs_gradient(*values: object) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if getattr(value, "requires_grad", False):
                return True
    return False


def is_watched() -> bool:
    """Whether something records operators. If not, the dispatcher's cost buys nothing."""
    return is_dynamo_compiling() or is_profiling()


def register(
    name: str, run: Callable[[*Arguments], Tensor], result: Callable[..., Tensor]
) -> Callable[[*Arguments], Tensor]:
    """Makes `run` an operator without gradients, and gives a call that takes the cheaper way."""
    operator = torch.library.custom_op(
        f"halftile::{name}", run, mutates_args=(), device_types="cpu"
    )
    operator.register_fake(result)

    def call(*args: *Arguments) -> Tensor:
        return (operator if is_watched() else run)(*args)

    return call
