"""The one timer."""

import ctypes
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from halftile import _native

Run = Callable[[], object]
Clock = Callable[[Run, int], float]  # the seconds that so many runs take

BATCH_SECONDS = 0.001  # long enough that reading the clock costs nothing
IDLE_WAIT_SECONDS = 1

native = ctypes.CDLL(_native.__file__)
_stopwatch = (ctypes.c_int64 * 2).in_dll(native, "bench_stopwatch")


def python_clock(run: Run, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return time.perf_counter() - start


def c_clock(run: Run, repeats: int) -> float:
    """Has native/stopwatch.c repeat and time the C call beneath `run`."""
    _stopwatch[:] = [repeats, 0]
    try:
        run()
    finally:
        _stopwatch[0] = 0
    return float(_stopwatch[1]) * 1e-9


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


def _batch(runs: Sequence[Run], clock: Clock, repeats: int) -> float:
    return sum(clock(run, repeats) for run in runs) / (repeats * len(runs))


def best_time(runs: Sequence[Run], seconds: float, clock: Clock = python_clock) -> float:
    """The time of one run, in the best of the batches that fit in `seconds`.

    Several runs are copies on different memory, and take turns so that none stays in a cache.
    """
    wait_for_idle_threads()
    deadline = time.perf_counter() + seconds
    best = _batch(runs, clock, 1)
    while time.perf_counter() < deadline:
        repeats = 1 if len(runs) > 1 else math.ceil(BATCH_SECONDS / best)
        best = min(best, _batch(runs, clock, repeats))
    return best


@dataclass(eq=False)
class Timing:
    """The best time so far of something that is timed in several rounds."""

    runs: Sequence[Run]
    clock: Clock = python_clock
    seconds: float = math.inf

    def round(self, seconds: float) -> None:
        self.seconds = min(self.seconds, best_time(self.runs, seconds, self.clock))
