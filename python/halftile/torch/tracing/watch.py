"""The Python state that a call depends on, beside its arguments.

That is the attributes of its modules, and the globals, closures and class attributes that its code
names. A graph stands for the call while they hold the same objects, if the call changes none.
"""

from __future__ import annotations

import enum
import logging
import random
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import (
    BuiltinFunctionType,
    CodeType,
    EllipsisType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    WrapperDescriptorType,
)
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from ..._builtin import builtin
from .._dispatch import MARK
from .._private import UNREAD_MODULE_STATE
from .graph import Untraceable

Snapshot: TypeAlias = tuple[tuple[object, ...], tuple[object, ...]]  # for `is_unchanged`

END = object()  # of a container's items in a snapshot; also stands for a name that is not there
LARGEST = 256  # a container with more items is a vocabulary or the like, and only its size counts
DEEPEST = 3  # objects within objects
INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
OWN_CODE = ("halftile.", "torch.")
HANDOVERS = {("threading", "start"), ("threading", "wait"), ("concurrent.futures.thread", "submit")}
OPAQUE = (type, ModuleType, FunctionType, logging.Logger, enum.Enum)


@builtin
def is_unchanged(watched: tuple[object, ...], items: tuple[object, ...]) -> bool:
    """`items` is END, and then what each watched thing held, with END after each.

    A dict holds its values, and a list its items. `(owner, name)` holds a dict's item or another
    object's attribute, and `(container,)` its length.
    """


def _snapshot(held: list[tuple[object, Iterable[object]]]) -> Snapshot:
    items = (item for _, own in held for item in (*own, END))
    return tuple(watched for watched, _ in held), (END, *items)


def _contents(copy: Any) -> Iterable[object]:
    return copy.values() if type(copy) is dict else copy


def _look_up(owner: Any, name: str) -> Any:
    return owner.get(name, END) if type(owner) is dict else getattr(owner, name, END)


def _is_installed(code: CodeType) -> bool:
    return code.co_filename.startswith((*INSTALLED, "<frozen")) or "-packages" in code.co_filename


class Watch:
    # Values that cannot change.
    CONSTANTS = (
        *(
            NoneType,
            EllipsisType,
            int,
            float,
            complex,
            str,
            bytes,
            range,
            type,
            enum.Enum,
            np.number,
        ),
        *(torch.dtype, torch.device, torch.layout, torch.memory_format),
        *(BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType, FunctionType),
    )

    def __init__(self, module: nn.Module) -> None:
        self.modules: list[nn.Module] = []
        self._seen: dict[int, object] = {}
        self._containers: list[tuple[Any, Any]] = []  # each with a copy
        self._names: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._sizes: list[tuple[Any, int]] = []
        self._followed: set[object] = set()
        self.add(module)

    def has(self, value: object) -> bool:
        return id(value) in self._seen

    def add(self, value: Any, depth: int = 0, *, is_limited: bool = True) -> None:
        if isinstance(value, self.CONSTANTS + OPAQUE) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            return
        if isinstance(value, nn.Module):
            self.modules.append(value)
            self._add_name(type(value), "forward", is_deep=False)
            self._containers.append((vars(value), vars(value).copy()))
            for name, item in vars(value).items():
                if name != MARK and name not in UNREAD_MODULE_STATE:
                    self.add(item, is_limited=name[0] != "_")
        elif isinstance(value, dict | list | tuple | set):
            if isinstance(value, set) or (is_limited and len(value) > LARGEST):
                return self._sizes.append((value, len(value)))
            if isinstance(value, dict | list):
                self._containers.append((value, (dict if isinstance(value, dict) else list)(value)))
            for item in [*value.values()] if isinstance(value, dict) else value:
                self.add(item, depth)
        elif isinstance(value, MethodType | partial):
            self.add(getattr(value, "__self__", None) or (value.args, value.keywords), depth)  # type: ignore[union-attr]
        elif depth < DEEPEST and type(getattr(value, "__dict__", None)) is dict:
            self.add(vars(value), depth + 1)

    def _add_name(self, owner: Any, name: str, *, is_deep: bool) -> None:
        value = _look_up(owner, name)
        self._names.setdefault((id(owner), name), (owner, name, value))
        if is_deep or isinstance(value, Tensor):
            self.add(value)

    def _follow(self, frame: FrameType, event: str, function: Any) -> None:
        code = frame.f_code
        if event == "c_call":
            owner = getattr(function, "__self__", None)
            if (function is print or owner is time or isinstance(owner, random.Random)) and (
                not _is_installed(code) or frame.f_globals is vars(random)
            ):
                raise Untraceable(f"it calls {function.__name__}")
        elif event == "call" and not frame.f_globals.get("__name__", "").startswith(OWN_CODE):
            if (frame.f_globals.get("__name__"), code.co_name) in HANDOVERS:
                raise Untraceable("it works on several threads")
            is_deep = not _is_installed(code)
            if is_deep and code.co_freevars:
                self._follow_closure(frame)
            if code not in self._followed:
                self._followed.add(code)
                self._follow_names(frame, is_deep)

    def _follow_names(self, frame: FrameType, is_deep: bool) -> None:
        """A library's own containers are caches and registries, so only its names count."""
        code, home = frame.f_code, frame.f_globals
        for name in filter(home.__contains__, code.co_names):
            self._add_name(home, name, is_deep=is_deep)
            if isinstance(owner := home[name], ModuleType | type) and is_deep:
                self._add_members(owner, code)
        own = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if is_deep and isinstance(own, nn.Module):
            self._add_members(type(own), code)

    def _add_members(self, owner: Any, code: CodeType) -> None:
        for name in code.co_names:
            if name in vars(owner) and _look_up(owner, name) is _look_up(owner, name):
                self._add_name(owner, name, is_deep=True)

    def _follow_closure(self, frame: FrameType) -> None:
        for function in self._functions(frame):
            for cell in function.__closure__ or ():
                self._add_name(cell, "cell_contents", is_deep=True)

    def _functions(self, frame: FrameType) -> Iterator[FunctionType]:
        """Those that were there before the call, and have this frame's code."""
        first = (
            frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
        )
        holders = [*map(vars, type(first).__mro__), *map(vars, self.modules)]
        found = [value for holder in holders for value in holder.values()]
        for value in (*found, *(value for _, _, value in self._names.values())):
            if (
                getattr(value := getattr(value, "__func__", value), "__code__", None)
                is frame.f_code
            ):
                yield value

    @contextmanager
    def following(self) -> Iterator[None]:
        """Watches what the code that runs meanwhile names."""
        profiler = sys.getprofile()
        sys.setprofile(self._follow)
        try:
            yield
        finally:
            if profiler is None or callable(profiler):
                sys.setprofile(profiler)
            else:  # cProfile's
                profiler.enable()

    def paused(self) -> _Pause:
        return _Pause()

    def snapshot(self) -> Snapshot:
        return _snapshot(
            [(container, _contents(copy)) for container, copy in self._containers]
            + [((owner, name), [value]) for owner, name, value in self._names.values()]
            + [((container,), [size]) for container, size in self._sizes]
        )

    def undo(self) -> bool:
        """Puts back what has changed, and says whether anything had."""
        if is_unchanged(*self.snapshot()):
            return False
        for container, copy in self._containers:
            if not is_unchanged(*_snapshot([(container, _contents(copy))])):
                container.clear()
                (container.update if type(copy) is dict else container.extend)(copy)
        for owner, name, value in self._names.values():
            if _look_up(owner, name) is not value is not END:
                owner.update({name: value}) if type(owner) is dict else setattr(owner, name, value)
        return True


class _Pause:
    def __enter__(self) -> None:
        self.profiler = sys.getprofile()
        sys.setprofile(None)

    def __exit__(self, *_: object) -> None:
        sys.setprofile(self.profiler)
