"""The one timer."""

import ctypes
import math
import threading
import time
import timeit
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from halftile import _native

Run = Callable[[], object]
Clock = Callable[[int], float]  # the seconds that so many runs take

BATCH_SECONDS = 0.001  # long enough that reading the clock costs nothing
IDLE_WAIT_SECONDS = 1

native = ctypes.CDLL(_native.__file__)
_stopwatch = (ctypes.c_int64 * 2).in_dll(native, "bench_stopwatch")
native.bench_end_loan.restype = ctypes.c_int64


def python_clock(run: Run) -> Clock:
    """Writes a partial's call out, as a user would: passing on its keywords costs 140 ns."""
    call = run if isinstance(run, partial) else partial(run)
    positional = {f"_{place}": argument for place, argument in enumerate(call.args)}
    arguments = ", ".join([*positional, *(f"{name}={name}" for name in call.keywords)])
    names = {"_function": call.func, "_keep_alive": run} | positional | call.keywords
    return timeit.Timer(f"_function({arguments})", globals=names).timeit


def c_clock(run: Run) -> Clock:
    """Has native/stopwatch.c repeat and time the C call beneath `run`."""

    def clock(repeats: int) -> float:
        _stopwatch[:] = [repeats, 0]
        try:
            run()
        finally:
            _stopwatch[0] = 0
        return float(_stopwatch[1]) * 1e-9

    return clock


def scratch_bytes(run: Run) -> int:
    """What a new context holds after the C call beneath `run`."""
    if native.bench_lend_context() != 0:
        raise MemoryError("the benchmark could not make a context")
    c_clock(run)(1)
    return int(native.bench_end_loan())


def _is_running(thread: Path) -> bool:
    try:
        return (thread / "stat").read_text().rpartition(") ")[2].startswith("R")
    except (FileNotFoundError, ProcessLookupError):  # it has ended
        return False


def wait_for_idle_threads() -> None:
    """Thread pools spin for a while after their work, and would slow whoever is timed next."""
    own = str(threading.get_native_id())
    deadline = time.monotonic() + IDLE_WAIT_SECONDS
    while any(_is_running(t) for t in Path("/proc/self/task").iterdir() if t.name != own):
        if time.monotonic() > deadline:
            raise RuntimeError("a thread will not stop spinning; is OMP_WAIT_POLICY=active set?")
        time.sleep(0.001)


def _batch(clocks: Sequence[Clock], repeats: int) -> float:
    return sum(clock(repeats) for clock in clocks) / (repeats * len(clocks))


class Timing:
    """The time of one run, in the best batch so far.

    Several runs are copies on different memory, and take turns so that none stays in a cache. A run
    that solves several such copies itself is charged for one.
    """

    def __init__(
        self, runs: Iterable[Run], clock: Callable[[Run], Clock] = python_clock, solves: int = 1
    ) -> None:
        self.clocks = list(map(clock, runs))
        self.solves = solves
        self.seconds = math.inf

    def round(self, seconds: float) -> None:
        wait_for_idle_threads()
        deadline = time.perf_counter() + seconds
        best = _batch(self.clocks, 1)
        while time.perf_counter() < deadline:
            repeats = 1 if len(self.clocks) > 1 else math.ceil(BATCH_SECONDS / best)
            best = min(best, _batch(self.clocks, repeats))
        self.seconds = min(self.seconds, best / self.solves)


def best_time(runs: Iterable[Run], seconds: float) -> float:
    timing = Timing(runs)
    timing.round(seconds)
    return timing.seconds
