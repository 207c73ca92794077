"""The Python state that a call depends on, beside its arguments.

That is all that can be reached from its modules, and from the names that its code uses. A graph
stands for the call while those hold the same objects, if the call itself changes none.
"""

from __future__ import annotations

import enum
import logging
from collections import deque
from collections.abc import Iterable
from functools import partial
from types import (
    BuiltinFunctionType,
    CodeType,
    EllipsisType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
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
from .._private import MODULE_STATE, READ_MODULE_STATE
from .purity import check_call, check_code, check_state, globals_named, is_installed, is_own

Snapshot: TypeAlias = tuple[tuple[object, ...], tuple[object, ...]]  # for `is_unchanged`

END = object()  # of a container's items in a snapshot; also stands for a name that is not there
LARGEST = 256  # a container with more items is a vocabulary or the like, and only its size counts
DEEPEST = 5  # objects within objects

NUMBERS = (int, float, complex, np.number)
TORCH_ENUMS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
FUNCTIONS = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType, FunctionType)
CONSTANTS = (NoneType, EllipsisType, str, bytes, range, type, enum.Enum)
CONSTANTS += NUMBERS + TORCH_ENUMS + FUNCTIONS  # type: ignore[assignment]
OPAQUE = (*CONSTANTS, CodeType, logging.Logger)


@builtin
def is_unchanged(watched: tuple[object, ...], items: tuple[object, ...]) -> bool:
    """`items` is END, and then what each watched thing held, with END after each.

    A dict holds its values, and another container its items. `(owner, name)` holds a dict's item or
    another object's attribute, and `(container,)` its length.
    """


def _snapshot(held: list[tuple[object, Iterable[object]]]) -> Snapshot:
    items = (item for _, own in held for item in (*own, END))
    return tuple(watched for watched, _ in held), (END, *items)


def _contents(copy: Any) -> Iterable[object]:
    return copy.values() if type(copy) is dict else copy


def _look_up(owner: Any, name: str) -> Any:
    try:
        return owner[name] if type(owner) is dict else getattr(owner, name)
    except (KeyError, AttributeError, ValueError):  # the last for an empty cell
        return END


class Watch:
    def __init__(self, module: nn.Module) -> None:
        self.modules: list[nn.Module] = []
        self._seen: dict[int, object] = {}
        self._held: list[tuple[object, Iterable[object]]] = []  # as in a snapshot
        self._copies: list[tuple[Any, Any]] = []  # of the containers
        self._names: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._followed: set[object] = set()
        self.add(module)

    def has(self, value: object) -> bool:
        return id(value) in self._seen

    def add(self, value: Any, depth: int = 0) -> None:
        is_function = type(value) is FunctionType
        if isinstance(value, type | ModuleType):
            return self._add_settings(value, depth)
        if (isinstance(value, OPAQUE) and not is_function) or id(value) in self._seen:
            return
        check_state(value)
        self._seen[id(value)] = value
        if is_function:
            self._add_function(value, depth)
        elif isinstance(value, nn.Module):
            self._add_module(value)
        elif isinstance(value, Tensor):
            if any(name[0] != "_" and name != "store" for name in vars(value)):
                self.add(vars(value), depth)
        elif isinstance(value, dict | list | set | deque | tuple):
            self._add_container(value, depth)
        elif isinstance(value, MethodType):
            self.add((value.__self__, value.__func__), depth)
        elif isinstance(value, partial):
            self.add((value.func, value.args, value.keywords), depth)
        elif depth < DEEPEST:
            self._add_object(value, depth + 1)

    def _add_module(self, module: nn.Module) -> None:
        self.modules.append(module)
        self._add_name(module, "__class__")
        self.add(self._add_name(type(module), "forward"))
        self._add_container(vars(module), 0, is_modules=True, is_shallow=True)
        for name, item in vars(module).items():
            if name in READ_MODULE_STATE:
                self._add_container(item, 0, is_modules=True)
            elif name != MARK and name not in MODULE_STATE:
                self.add(item)

    def _add_container(
        self, container: Any, depth: int, *, is_modules: bool = False, is_shallow: bool = False
    ) -> None:
        """A module's own dicts are many, and their keys never change without their values."""
        copy: Any = dict(container) if isinstance(container, dict) else [*container]
        is_large = len(copy) > LARGEST and not is_modules
        if not isinstance(container, tuple):
            self._copies.append((container, copy))
            self._held.append(
                ((container,), [len(copy)]) if is_large else (container, _contents(copy))
            )
        if isinstance(container, dict) and copy and not (is_large or is_modules):
            self._held.append((dict.keys(container), [*dict.keys(container)]))
        for item in () if is_large or is_shallow else _contents(copy):
            self.add(item, depth)

    def _add_settings(self, holder: Any, depth: int) -> None:
        """A class or a Python module may serve as a config."""
        if holder in self._followed or not is_own(holder):
            return
        self._followed.add(holder)
        for each in filter(is_own, getattr(holder, "__mro__", [holder])):
            for name, value in [*vars(each).items()]:
                is_code = callable(value) or hasattr(value, "__get__") or type(value) is ModuleType
                if not (name.startswith("_") or is_code):
                    self.add(self._add_name(holder, name), depth)

    def _add_object(self, value: object, depth: int) -> None:
        self._add_settings(type(value), depth)
        if type(getattr(value, "__dict__", None)) is dict:
            self.add(vars(value), depth)
        for kind in type(value).__mro__:
            for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
                if type(member) is MemberDescriptorType:
                    self.add(self._add_name(value, name), depth)

    def _add_function(self, function: FunctionType, depth: int) -> None:
        if is_installed(function.__code__):
            return self.add(getattr(function, "__wrapped__", None), depth)
        for name in "__code__", "__defaults__", "__kwdefaults__":  # a notebook may reload them
            self.add(self._add_name(function, name), depth)
        for cell in function.__closure__ or ():
            self.add(self._add_name(cell, "cell_contents"), depth)

    def _add_name(self, owner: Any, name: str) -> Any:
        """Gives its value."""
        value = _look_up(owner, name)
        self._names.setdefault((id(owner), name), (owner, name, value))
        return value

    def follow(self, frame: FrameType, event: str, function: Any) -> None:
        """As a profiler, this sees each function of the call before it runs."""
        if event not in ("call", "c_call"):
            return
        check_call(frame, event, function)
        home, code = frame.f_globals, frame.f_code
        if event == "c_call" or home.get("__name__", "").startswith(("halftile.", "torch.")):
            return
        if not is_installed(code) and code.co_argcount:
            self._add_members(type(frame.f_locals.get(code.co_varnames[0])), code)
        if code not in self._followed:
            self._followed.add(code)
            check_code(code)
            for name in filter(home.__contains__, globals_named(code)):
                self._add_global(home, name, code)

    def _add_global(self, home: dict[str, Any], name: str, code: CodeType) -> None:
        """A library's own containers are caches and registries, so only its names count."""
        value = self._add_name(home, name)
        if isinstance(value, Tensor) or not is_installed(code):
            self._add_named(value, code)

    def _add_members(self, owner: Any, code: CodeType) -> None:
        """Those of a class or a Python module that the code may name."""
        if (owner, code) in self._followed:
            return
        self._followed.add((owner, code))
        holders = [*map(vars, getattr(owner, "__mro__", [owner]))]
        for name in code.co_names:
            is_there = not name.startswith("__") and any(name in each for each in holders)
            if is_there and _look_up(owner, name) is _look_up(owner, name):  # not made anew
                self._add_named(self._add_name(owner, name), code)

    def _add_named(self, value: Any, code: CodeType) -> None:
        if isinstance(value, ModuleType | type):
            self._add_members(value, code)
        else:
            self.add(value)

    def snapshot(self) -> Snapshot:
        names = (((owner, name), [value]) for owner, name, value in self._names.values())
        return _snapshot([*self._held, *names])

    def undo(self) -> bool:
        """Puts back what has changed, and says whether anything had."""
        has_changed = False
        for container, copy in self._copies:
            now = dict(container) if isinstance(container, dict) else [*container]
            if not is_unchanged(*_snapshot([(now, _contents(copy)), ([*now], [*copy])])):
                has_changed = True
                container.clear()
                (getattr(container, "update", None) or container.extend)(copy)
        for owner, name, value in self._names.values():
            if _look_up(owner, name) is not value:
                has_changed = True
                if value is not END and type(owner) is dict:
                    owner[name] = value
                elif value is not END:
                    setattr(owner, name, value)
        return has_changed or not is_unchanged(*self.snapshot())
