"""Offers halftile the calls of one of transformers' attention functions.

The function keeps its name, and serves every call that halftile declines. One that a program has
registered or patched is left alone.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import update_wrapper
from inspect import isfunction
from pkgutil import resolve_name
from typing import Any

from torch.compiler import is_dynamo_compiling
from transformers import AttentionInterface

from ._deferred import computed
from ._dispatch import thread
from ._formulas import home_of
from ._private import uncompiled


class Offer:
    """Pickles as the function that it wraps, which a plain function cannot.

    `attend` takes that function, the calling module's mark and then the arguments. None declines.
    """

    def __init__(self, stock: Any, attend: Callable[..., Any]) -> None:
        update_wrapper(self, stock)
        self.stock, self.attend, self.globals = stock, attend, stock.__globals__
        # What it calls, such as `repeat_kv`.
        found = {name: self.globals.get(name) for name in stock.__code__.co_names}
        self.helpers = {name: value for name, value in found.items() if isfunction(value)}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.stock(*args, **kwargs)
        caller = thread.caller
        if caller and caller.math and self.helpers.items() <= self.globals.items():
            result = self.attend(self.stock, caller, *args, **kwargs)
            if result is not None:
                return result
        return self.stock(*map(computed, args), **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return resolve_name, (f"{self.stock.__module__}:{self.stock.__name__}",)


uncompiled(Offer.__call__, callees_too=False)


def offer(name: str, attend: Callable[..., Any]) -> None:
    stock = AttentionInterface().get(name)
    if home_of(stock).startswith("transformers.integrations."):
        wrapper = Offer(stock, attend)
        if all(home_of(helper).startswith("transformers.") for helper in wrapper.helpers.values()):
            AttentionInterface.register(name, wrapper)
