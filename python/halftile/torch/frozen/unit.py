"""Runs a frozen module's calls as programs, and traces a new one for a call that none stands for.

If a call cannot be traced, the module's own Python runs, and each module that it calls is tried in
the same way. So the largest parts that can be programs are.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._types import Math
from .._dispatch import MARK, thread
from .._private import (
    has_foreign_hooks,
    has_hooks,
    is_autocasting,
    is_collecting_outputs,
    is_intercepted,
    set_grad_enabled,
)
from .._routes import needs_gradient
from ..fusion.passes import fuse
from ..tracing.arguments import Arguments
from ..tracing.graph import Graph, Untraceable
from ..tracing.sizes import retire_symbols
from ..tracing.tracer import Tracer
from ..tracing.watch import Snapshot, Watch, is_unchanged
from .program import MISS, write_program
from .weights import freeze_weights, lock

CHANGES_STATE = "it changes Python state"
KEEPS_TENSOR = "it keeps a tensor or a size"
# Of buffers between calls. A call that needs more hardly notices the cost of new ones.
MOST_KEPT_BYTES = 2**28

# Each trace adds to a module's debt. Past FREE_DEBT, each unit of that doubles the calls that must
# miss before the next trace, so a module that no program serves for long soon stops pausing.
FREE_DEBT = 12
TRACE_DEBT, PINNED_DEBT, REFUSAL_DEBT = 1, 3, 5
LEAK_DEBT = 100  # what a trace leaves behind cannot be undone, so it must be the last
HITS_THAT_REPAY = 1000


class Program(NamedTuple):
    run: Callable[..., Any]
    module: nn.Module  # a shallow copy shares its units
    slots: int
    snapshot: Snapshot
    modes: tuple[object, ...]


@dataclass(eq=False)
class Frozen:
    """What the modules of a frozen model share."""

    math: Math | None
    skip_padding: bool
    units: list[Unit] = field(default_factory=list)
    idle_storages: list[list[torch.UntypedStorage]] = field(default_factory=list)
    has_weights: bool = False  # a copy has plain ones until its first call

    def __reduce__(self) -> tuple[object, ...]:
        return Frozen, (self.math, self.skip_padding)

    def forget(self) -> None:
        for unit in self.units:
            unit.programs = ()


def _modes() -> tuple[object, ...]:
    autocast = is_autocasting() and torch.is_autocast_enabled("cpu")
    return autocast and torch.get_autocast_dtype("cpu"), torch.get_default_dtype()


class Unit:
    def __init__(self, frozen: Frozen) -> None:
        frozen.units.append(self)
        self.frozen = frozen
        self.programs: tuple[Program, ...] = ()
        self.fused: set[str] = set()  # what programs do for this module, in words
        self.why_eager = ""
        self._debt = self._misses = self._hits = 0
        self._may_speculate = True

    def __reduce__(self) -> tuple[object, ...]:
        return Unit, (self.frozen,)

    def call(self, eager: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """`eager` runs the module's own Python."""
        if module.training:
            raise RuntimeError(
                "halftile.torch: a frozen model cannot be trained; call eval() on it"
            )
        if has_hooks(module):
            self.why_eager = "it has a hook"
        elif not is_intercepted():
            if (result := self._run_any(module, args, kwargs)) is not MISS:
                return result
            self._misses += 1
            if self._misses < 2 ** (self._debt - FREE_DEBT):
                self.why_eager = self.why_eager or "its calls keep needing new programs"
            elif not needs_gradient(*args, *kwargs.values()):
                return self._learn(eager, module, args, kwargs)
        return eager(module, *args, **kwargs)

    def _run_any(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        for program in (programs := self.programs):
            if program.module is not module or (result := self._run(program, args, kwargs)) is MISS:
                continue
            if program is not programs[0] and programs is self.programs:
                self.programs = program, *(other for other in programs if other is not program)
            self._hits, self.why_eager = self._hits + 1, ""
            return result
        return MISS

    def _run(self, program: Program, args: Any, kwargs: Any) -> Any:
        modes = _modes()
        if modes != program.modes or not is_unchanged(*program.snapshot):
            return MISS
        idle, has_gradients = self.frozen.idle_storages, torch.is_grad_enabled()
        try:
            storages = idle.pop()
        except IndexError:
            storages = []
        while len(storages) < program.slots:
            storages.append(torch.UntypedStorage(0))
        try:
            set_grad_enabled(False)
            with torch.autocast("cpu", enabled=False) if modes[0] else nullcontext():
                return program.run(args, kwargs, storages, has_gradients)
        except Exception:  # it has changed nothing, and PyTorch will raise the error, if it is one
            return MISS
        finally:
            set_grad_enabled(has_gradients)
            if sum([storage.nbytes() for storage in storages]) <= MOST_KEPT_BYTES:
                idle.append(storages)

    def _learn(self, eager: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        with lock:
            # Another thread may have traced it meanwhile.
            if (result := self._run_any(module, args, kwargs)) is not MISS:
                return result
            try:
                return self._add_program(module, args, kwargs)
            except Untraceable as refusal:
                reason = str(refusal)
            except Exception as error:
                cause = error.__context__
                reason = str(cause) if type(cause) is Untraceable else f"tracing raised {error!r}"
            # Another thread's trace would take this call's changes for its own, and undo them.
            result = eager(module, *args, **kwargs) if reason == CHANGES_STATE else MISS
        if result is MISS:
            result = eager(module, *args, **kwargs)  # if this raises too, the call was at fault
        self.why_eager = reason
        self._add_debt(LEAK_DEBT if reason == KEEPS_TENSOR else REFUSAL_DEBT)
        return result

    def _add_debt(self, debt: int) -> None:
        self._debt = max(self._debt - self._hits // HITS_THAT_REPAY, 0) + debt
        self._misses = self._hits = 0

    def _add_program(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Gives the call's result."""
        if not self.frozen.has_weights:
            _freeze_copy(self.frozen, module)
        has_gradients = torch.is_grad_enabled()
        with torch.no_grad():
            graph, arguments, watch = _trace(module, args, kwargs, has_gradients)
            with torch.autocast("cpu", enabled=False):
                notes = fuse(graph, arguments, self.frozen, self._may_speculate)
            run, slots = write_program(graph, arguments)
            program = Program(run, module, slots, watch.snapshot(), _modes())
        if (result := self._run(program, args, kwargs)) is MISS:
            if self._may_speculate and graph.is_speculative:
                self._may_speculate = False
                return self._add_program(module, args, kwargs)
            raise Untraceable("its program fails its own guards")
        self.programs = program, *(each for each in self.programs if is_unchanged(*each.snapshot))
        self._add_debt(PINNED_DEBT if graph.pins else TRACE_DEBT)
        for called in arguments.tracer.called | {module}:
            mark = vars(called)[MARK]
            mark.was_called, mark.unit.why_eager = True, ""
            mark.unit.fused |= notes.get(called, set())
        return result


def _freeze_copy(frozen: Frozen, module: nn.Module) -> None:
    marks = {each: vars(each).get(MARK) for each in module.modules()}
    own = {each for each, mark in marks.items() if mark and mark.math and mark.unit}
    freeze_weights(module, own, frozen.forget)
    # If only a part of the copy was called, the rest has yet to be frozen.
    frozen.has_weights = len(marks) >= len(frozen.units)


def _trace(
    module: nn.Module, args: Any, kwargs: Any, has_gradients: bool
) -> tuple[Graph, Arguments, Watch]:
    graph, watch = Graph(), Watch(module)
    tracer = Tracer(graph, watch, module, has_gradients)
    arguments = Arguments(tracer)
    args, kwargs = arguments.take(args, "args"), arguments.take(kwargs, "kwargs")
    arguments.find_padded(dict(zip(signature(module.forward).parameters, args)) | kwargs)
    if any(map(has_foreign_hooks, watch.modules)):
        raise Untraceable("a module in it has a hook")
    if any(map(has_hooks, watch.modules)):
        if is_collecting_outputs():
            raise Untraceable("its caller collects its modules' outputs")
        arguments.require(f"not {arguments.name(is_collecting_outputs)}()")
    try:
        thread.tracer = tracer
        try:
            arguments.give(tracer.run(module.forward, args, kwargs))
        finally:
            thread.tracer = None
            has_changed_state = watch.undo()
        if has_changed_state:
            raise Untraceable(CHANGES_STATE)
        del args, kwargs
        for generation in 1, 2:  # a cycle may be all that holds it
            if tracer.has_leaked():
                gc.collect(generation)
        if tracer.has_leaked():
            raise Untraceable(KEEPS_TENSOR)
    finally:
        retire_symbols(graph)
    graph.results = [result.node for result in arguments.results]
    return graph, arguments, watch
