"""How a module is accelerated: it carries a mark, and its calls turn halftile's operators on.

The mark is read by one wrapper round the calls of all modules. Hooks would be slower, and would
change what PyTorch does. A wrapper on the module itself would have to hold the module: that would
outlive its last reference, and a shallow copy would call the original.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .._types import Math
from ._compiled import call_in_graph
from ._direct import Direct, choose_direct
from ._dispatch import MARK, TOP, thread
from ._private import frame_compiler, is_key_on, turn_key, uncompiled, wrap_module_calls
from .frozen.unit import Unit
from .ops.table import replace_operators


class Mark:
    """Pickled models name this class."""

    __slots__ = ("direct", "math", "ran", "unit", "was_called", "why_wide")

    def __init__(self, math: Math | None, why_wide: str = "", unit: Unit | None = None) -> None:
        _install()
        if "transformers.modeling_utils" in sys.modules:  # importing it takes seconds
            _install_in_transformers()
        self.math = math  # None for a module that was skipped
        self.direct: Direct | None = choose_direct if math and not unit else None
        self.unit = unit  # of a frozen model
        self.ran: set[str] = set()
        self.was_called = False
        self.why_wide = why_wide  # why a weight that was to be quantized could not be

    def __reduce__(self) -> tuple[object, ...]:
        return Mark, (self.math, self.why_wide, self.unit)


def mark_of(module: nn.Module) -> Mark | None:
    return vars(module).get(MARK)


def set_mark(
    module: nn.Module, math: Math | None, why_wide: str = "", unit: Unit | None = None
) -> None:
    vars(module)[MARK] = Mark(math, why_wide, unit)


def _with_marks(stock_call: Callable[..., Any]) -> Callable[..., Any]:
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        mark = module.__dict__.get(MARK)
        if mark is None:
            return stock_call(module, *args, **kwargs)
        if mark.unit is not None and thread.tracer is not None:
            return thread.tracer.call_module(stock_call, module, args, kwargs)
        if mark.unit is not None and (is_dynamo_compiling() or frame_compiler() is not None):
            return outside_graphs(module, *args, **kwargs)
        if is_dynamo_compiling():
            return call_in_graph(mark.math, stock_call, module, args, kwargs)
        if mark.direct is not None and len(args) == 1 and not kwargs and frame_compiler() is None:
            result = mark.direct(mark, module, args[0])
            if result is not None:
                return result
        outer, outer_module = thread.caller, thread.module
        is_nested = outer is not None and outer.math == mark.math  # so the key is as it should be
        was_on = is_nested or is_key_on(TOP)
        try:
            thread.caller, thread.module, mark.was_called = mark, module, True
            if not is_nested:
                turn_key(TOP, mark.math is not None)
            if mark.unit is not None and mark.math is not None:
                return mark.unit.call(stock_call, module, args, kwargs)
            return stock_call(module, *args, **kwargs)
        finally:
            thread.caller, thread.module = outer, outer_module
            if not is_nested:
                turn_key(TOP, was_on)

    outside_graphs = torch.compiler.disable(call, reason="a frozen model runs its own programs")
    return wraps(stock_call)(uncompiled(call, callees_too=False))


@cache
def _install() -> None:
    """Once, and only in a process that accelerates something."""
    replace_operators()
    wrap_module_calls(_with_marks)


@cache
def _install_in_transformers() -> None:
    from ._sdpa_function import wrap_attention_functions

    wrap_attention_functions()
