"""Which way a call goes: to PyTorch, to halftile through the dispatcher, or straight to halftile.

Every layer asks these questions on every call, so they are written for speed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVarTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling
from torch.nn import Parameter

from .._builtin import builtin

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
        and (is_compiling() or not tensor.is_neg())
    )


@builtin
def are_plain_floats(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether those that are not None are plain, of a rank that fits, and of one of FLOAT_TYPES."""


def _will_be_plain_floats(tensors: tuple[Tensor | None, ...]) -> bool:
    """The same, for the stand-ins that torch.compile traces with."""
    given = [tensor for tensor in tensors if tensor is not None]
    return all(
        is_plain(t) and t.ndim <= MAX_RANK and t.dtype in FLOAT_TYPES and t.dtype is given[0].dtype
        for t in given
    )


def has_kernel(*tensors: Tensor | None) -> bool:
    """Whether these are plain tensors of one type, and no mode gives the call another meaning."""
    compiling = is_compiling()
    return (_will_be_plain_floats if compiling else are_plain_floats)(tensors) and not (
        torch.is_autocast_enabled("cpu")
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or (not compiling and torch._C._is_tracing())  # torch 2.10 cannot compile the question
    )


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_watched() -> bool:
    """Whether something records operators. If not, the dispatcher's cost buys nothing."""
    return (
        is_compiling() or profiler._is_profiler_enabled or torch._C._len_torch_dispatch_stack() > 0
    )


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
