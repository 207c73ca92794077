"""Which way a call goes: to PyTorch, to halftile through the dispatcher, or straight to halftile.

Every layer asks these questions on every call, so they are written for speed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling
from torch.nn import Parameter

P = ParamSpec("P")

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


def has_kernel(x: Tensor, *others: Tensor | None) -> bool:
    """Whether these are plain tensors of one type, and no mode gives the call another meaning."""
    if not is_plain(x):
        return False
    dtype = x.dtype
    for tensor in others:
        if tensor is not None and not (is_plain(tensor) and tensor.dtype is dtype):
            return False
    return dtype in FLOAT_TYPES and not (
        torch.is_autocast_enabled("cpu")
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def is_watched() -> bool:
    """Whether something records operators. If not, the dispatcher's cost buys nothing."""
    return (
        is_compiling() or profiler._is_profiler_enabled or torch._C._len_torch_dispatch_stack() > 0
    )


def is_bare(x: Tensor) -> bool:
    """Whether a call on `x` may go straight to the library, which makes the remaining checks."""
    return (
        not (is_watched() or torch.is_autocast_enabled("cpu") or torch._C._is_tracing())
        and type(x) in PLAIN_CLASSES
        and x.dtype in FLOAT_TYPES
    )


def register(
    name: str, run: Callable[P, Tensor], result: Callable[..., Tensor]
) -> Callable[P, Tensor]:
    """Makes `run` an operator without gradients, and gives a call that takes the cheaper way."""
    operator = torch.library.custom_op(
        f"halftile::{name}", run, mutates_args=(), device_types="cpu"
    )
    operator.register_fake(result)

    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        return (operator if is_watched() else run)(*args, **kwargs)

    return call
