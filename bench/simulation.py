"""What a call would take on many cores, from the time of each of its tasks on one."""

import ctypes
import heapq
import math
from dataclasses import dataclass

import numpy as np

from .data import Array
from .timer import Run, c_clock, native

FORK_AND_JOIN_SECONDS = 2e-6  # of each phase; OpenMP's takes about as long on two cores
LOG_WORDS = 1 << 20


class _Log(ctypes.Structure):
    """As in native/task_log.c."""

    _fields_ = (
        ("nanoseconds", ctypes.c_int64),
        ("length", ctypes.c_int64),
        ("words", ctypes.c_int64 * LOG_WORDS),
    )


_log = _Log.in_dll(native, "bench_task_log")


@dataclass(frozen=True)
class Phase:
    """One call of ht_parallel."""

    workers: int
    tasks: Array  # the seconds of each

    def span(self) -> float:
        """As src/core/parallel.c schedules: a worker's own run of tasks, then each next one's."""
        if self.workers <= 1:
            return float(self.tasks.sum())
        runs = [run[::-1].tolist() for run in np.array_split(self.tasks, self.workers)]
        # When each worker is next free, and the run that it takes from.
        free = [(0.0, worker) for worker in range(self.workers)]
        for _ in self.tasks:
            time, run = free[0]
            while not runs[run]:
                run = (run + 1) % self.workers
            heapq.heapreplace(free, (time + runs[run].pop(), run))
        return max(free)[0] + FORK_AND_JOIN_SECONDS


def _logged_phases() -> list[Phase]:
    if _log.length > LOG_WORDS:
        raise MemoryError("the call has more tasks than the log holds")
    words = np.ctypeslib.as_array(_log.words)[: _log.length]
    phases = []
    while len(words):
        workers, tasks = words[:2].tolist()
        phases.append(Phase(workers, words[2 : 2 + tasks] * 1e-9))
        words = words[2 + tasks :]
    return phases


class Plan:
    """A call planned for so many threads, with the least time yet of each of its parts."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.serial = math.inf
        self.phases: list[Phase] = []

    def time(self, run: Run, repeats: int) -> None:
        if native.bench_lend_simulated_context(self.threads) != 0:
            raise RuntimeError(f"the benchmark could not make a context of {self.threads} threads")
        try:
            for _ in range(repeats):
                self._time_once(run)
        finally:
            native.bench_end_loan()

    def _time_once(self, run: Run) -> None:
        _log.nanoseconds = _log.length = 0
        self.serial = min(self.serial, c_clock(run)(1) - _log.nanoseconds * 1e-9)
        phases = _logged_phases()
        self.phases = [
            Phase(new.workers, np.minimum(new.tasks, old.tasks))
            for new, old in zip(phases, self.phases or phases, strict=True)
        ]

    @property
    def workers(self) -> int:
        return max((phase.workers for phase in self.phases), default=1)

    @property
    def work(self) -> float:
        return self.serial + sum(float(phase.tasks.sum()) for phase in self.phases)

    @property
    def span(self) -> float:
        return self.serial + sum(phase.span() for phase in self.phases)
