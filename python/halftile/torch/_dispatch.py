"""Puts halftile's operators in the place of PyTorch's, for one thread and for the time of a call.

PyTorch's dispatcher passes a call down a list of keys. halftile takes two that are spare:

    TOP        a plain call is answered here, and any other goes on down
    ...        autocast, torch.func and the like, whose plain calls come to TOP afresh
    autograd   records PyTorch's own operator
    BOTTOM     and here halftile computes it
    CPU        PyTorch's kernel, for whatever halftile declined

TOP is turned on for a thread, and costs nothing to an operator that has no kernel there. BOTTOM is
only added to single calls: on a thread, it would choose other kernels for many operators.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from .._types import Math
from ._private import (
    dispatch_key,
    has_dispatch_modes,
    has_tangents,
    is_key_on,
    key_bits,
    pass_through_control_flow,
    set_grad_enabled,
    turn_key,
    uncompiled,
)
from ._routes import needs_gradient

# Takes `math` and then the operator's arguments. None leaves the call to PyTorch.
Replacement: TypeAlias = Callable[..., Any]

TOP_NAME, BOTTOM_NAME = "TESTING_ONLY_GenericMode", "CustomRNGKeyId"
TOP, BOTTOM = dispatch_key(TOP_NAME), dispatch_key(BOTTOM_NAME)

# A replacement checks its tensors' classes and layouts itself, so their keys count as plain.
NOT_PLAIN = ~key_bits(
    *(TOP_NAME, "CPU", "BackendSelect", "ADInplaceOrView", "AutogradCPU"),
    *("Python", "PythonTLSSnapshot", "NestedTensorCPU", "AutogradNestedTensor"),
    "AutogradOther",  # a missing bias has it
)

_all_operators, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_all_operators.fallback(torch.library.fallthrough_kernel, TOP_NAME)
pass_through_control_flow(TOP)

MARK = "_halftile"  # the attribute of a module that holds its Caller
IN_BATCHES = "attention, in continuous batching"  # of a module whose other calls are PyTorch's


class Caller(Protocol):
    """The module that operators are running for."""

    math: Math | None
    ran: set[str]  # the kinds of operator that halftile has run for it


class _Thread(threading.local):
    caller: Caller | None = None
    module: object = None  # the caller's
    in_backward: Caller | None = None  # counts only while TOP is on
    tracer: Any = None  # while a frozen model is traced


thread = _Thread()


def current_math() -> Math:
    return (thread.caller and thread.caller.math) or "default"


def on_pytorch(function: Callable[..., Tensor], *args: object) -> Tensor:
    """Calls it with none of its operators replaced."""
    was_on = is_key_on(TOP)
    try:
        turn_key(TOP, False)
        return function(*args)
    finally:
        turn_key(TOP, was_on)


def as_part(name: str, function: Callable[..., Tensor], *args: object) -> Tensor:
    """Calls it for the caller's child of that name, which may be skipped or have other `math`."""
    caller = thread.caller
    try:
        thread.caller = getattr(getattr(thread.module, name, None), MARK, caller)
        return function(*args)
    finally:
        thread.caller = caller


@uncompiled
def _enter_backward(caller: Caller | None, gradients: object) -> None:
    """Autograd restores the thread's keys after each node."""
    thread.in_backward = caller
    turn_key(TOP, True)


def replace(operator: Any, kind: str, run: Replacement, *, is_primitive: bool = True) -> None:
    """Offers `run` the calls of one of PyTorch's operators. It need not think of gradients.

    An operator that is not primitive is made of others, and those serve its calls that are not
    plain.
    """

    def attempt(args: Any, kwargs: Any) -> Any:
        caller = thread.caller or thread.in_backward
        if caller is None or caller.math is None:  # PyTorch copies the keys to threads of its own
            return None
        result = run(caller.math, *args, **kwargs)
        if result is not None:
            caller.ran.add(kind)
        return result

    @uncompiled
    def at_top(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if keys.raw_repr() & NOT_PLAIN or has_tangents() or has_dispatch_modes():
            pass
        elif not needs_gradient(*args, *kwargs.values()):
            result = attempt(args, kwargs)
            if result is not None:
                return result
        elif is_primitive and args[0].is_cpu:
            result = operator.redispatch(keys.remove(TOP).add(BOTTOM), *args, **kwargs)
            if type(result) is Tensor and result.grad_fn is not None:
                caller = thread.caller or thread.in_backward
                result.grad_fn.register_prehook(partial(_enter_backward, caller))
            return result
        return operator.redispatch(keys.remove(TOP), *args, **kwargs)

    @uncompiled
    def at_bottom(keys: Any, *args: Any, **kwargs: Any) -> Any:
        grad_enabled = torch.is_grad_enabled()
        try:
            set_grad_enabled(False)  # autograd has seen the call already
            result = attempt(args, kwargs)
        finally:
            set_grad_enabled(grad_enabled)
        if result is not None:
            return result
        return operator.redispatch(keys.remove(BOTTOM), *args, **kwargs)

    _aten.impl(operator, at_top, TOP_NAME, with_keyset=True)
    if is_primitive:
        _aten.impl(operator, at_bottom, BOTTOM_NAME, with_keyset=True)
