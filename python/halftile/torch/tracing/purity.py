"""Refuses Python that a graph cannot stand for, before it runs.

Installed libraries log, lock and read the environment in ways that change no result, so most of
these checks are for a program's own code.
"""

from __future__ import annotations

import dis
import random
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from functools import lru_cache
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from .graph import Untraceable

INSTALLED = ("<frozen", *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
HANDOVERS = {("threading", "start"), ("threading", "wait"), ("concurrent.futures.thread", "submit")}
IMPURE_MODULES = {"logging", "queue", "random", "time", "datetime", "os", "posix", "io", "_io"}
IMPURE_FUNCTIONS = {"print", "input", "open", "is_inference_mode_enabled"}
KNOWN_EXTENSIONS = {*sys.stdlib_module_names, "torch", "numpy"}
LOCKS = (type(threading.Lock()), type(threading.RLock()))
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


@lru_cache(4096)
def _is_installed_file(name: str) -> bool:
    return name.startswith(INSTALLED) or "-packages" in name


def is_installed(code: CodeType) -> bool:
    return _is_installed_file(code.co_filename)


def is_own(holder: type | ModuleType) -> bool:
    """Whether a class or a Python module is the program's own."""
    name = holder.__name__ if isinstance(holder, ModuleType) else holder.__module__
    if str(name).partition(".")[0] in (*KNOWN_EXTENSIONS, "halftile"):
        return False
    return not _is_installed_file(getattr(sys.modules.get(name), "__file__", None) or "")


def check_state(value: object) -> None:
    """For an object that a call can reach."""
    if isinstance(value, (*LOCKS, threading.local, ContextVar)):
        raise Untraceable("it can reach a lock, or state that is a thread's own")
    if isinstance(value, Iterator):
        raise Untraceable("it can reach an iterator")
    if isinstance(value, GENERATORS) or type(getattr(value, "__self__", None)) in GENERATORS:
        raise Untraceable("it can reach a generator of random numbers")


@lru_cache(4096)
def globals_named(code: CodeType) -> frozenset[str]:
    """`co_names` has the names of attributes too."""
    steps = dis.get_instructions(code)
    return frozenset(step.argval for step in steps if step.opname.endswith(("_GLOBAL", "_NAME")))


def check_code(code: CodeType) -> None:
    """`type` would tell a symbol from a number, as `isinstance` does not."""
    if not is_installed(code) and "type" in globals_named(code):
        raise Untraceable("its code names type")


def check_call(frame: FrameType, event: str, function: Any) -> None:
    """A profiler's event. `frame` is the callee's, or for a built-in function the caller's."""
    if event == "call":
        home, name, caller = frame.f_globals.get("__name__", ""), frame.f_code.co_name, frame.f_back
        if (home, name) in HANDOVERS:
            raise Untraceable("it works on several threads")
        is_impure = home in IMPURE_MODULES and is_installed(frame.f_code)
    else:
        owner = function.__self__
        home = function.__module__ or (owner if type(owner) is type else type(owner)).__module__
        name, caller = function.__name__, frame
        if function.__module__ and home.partition(".")[0] not in KNOWN_EXTENSIONS:
            raise Untraceable(f"it calls {home}.{name}, an extension")
        is_impure = home in IMPURE_MODULES or name in IMPURE_FUNCTIONS
    if is_impure and (home == "random" or (caller and not is_installed(caller.f_code))):
        raise Untraceable(f"it calls {name}")
