"""The machine's limits, measured by native/limits.c on as many threads as halftile uses."""

import ctypes
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import halftile as ht

from .data import Array, zeros
from .problems import Problem
from .timer import native, wait_for_idle_threads

CACHE_LINE = 64
LOOP_BYTES = 2**27  # read in a trial, at least, so that starting the threads does not count
BURSTS = 64, 256  # the elements taken from each buffer in turn; neither is always the faster
# The loop in native/limits.c for each instruction set and arithmetic.
PEAKS = {
    "avx2": {"f32": "avx2", "int16": "avx2", "int8": "avx2"},
    "avx_vnni": {"f32": "avx2", "int16": "avx_vnni", "int8": "avx_vnni"},
    "avx512": {"f32": "avx512", "int16": "avx512", "int8": "avx512"},
    "avx512_vnni": {"f32": "avx512", "int16": "avx512_vnni", "int8": "avx512_vnni"},
    "avx512_bf16": {
        "f32": "avx512",
        "int16": "avx512_vnni",
        "int8": "avx512_vnni",
        "bf16": "avx512_bf16",
    },
}


class Stream(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("width", ctypes.c_int64))


def _on_all_threads(work: Callable[[int], object], trials: int) -> float:
    """The least time in which every thread does its part, each on a CPU of its own."""
    cpus = sorted(os.sched_getaffinity(0))
    count = ht.get_num_threads()
    barrier = threading.Barrier(count)
    spans: list[list[tuple[float, float]]] = [[] for _ in range(trials)]

    def worker(part: int) -> None:
        if count == len(cpus):  # with CPUs to spare, the scheduler knows best which share a core
            os.sched_setaffinity(0, [cpus[part]])
        for trial in spans:
            barrier.wait()
            start = time.perf_counter()
            work(part)
            trial.append((start, time.perf_counter()))

    wait_for_idle_threads()
    threads = [threading.Thread(target=worker, args=[part]) for part in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return min(max(end for _, end in trial) - min(start for start, _ in trial) for trial in spans)


def _peak(name: str) -> float:
    loop = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)((name, native))
    steps = 2_000_000
    return (
        int(loop(1))
        * steps
        * ht.get_num_threads()
        / _on_all_threads(lambda _: loop(steps), trials=8)
    )


@cache
def multiply_adds_per_second() -> dict[str, float]:
    loops = PEAKS.get(ht.isa(), {"f32": "portable"})
    return {arithmetic: _peak(f"bench_{arithmetic}_{isa}") for arithmetic, isa in loops.items()}


def _loop_seconds(sources: Sequence[Array], result: Array | None, burst: int) -> float:
    def stream(array: Array) -> Stream:
        return Stream(array.ctypes.data, array.itemsize * burst // CACHE_LINE)

    read = (Stream * len(sources))(*map(stream, sources))
    written = ctypes.byref(Stream() if result is None else stream(result))
    steps, parts = sources[0].size // burst, ht.get_num_threads()
    repeats = math.ceil(LOOP_BYTES / sum(source.nbytes for source in sources))

    def work(part: int) -> None:
        counts = steps * part // parts, steps * (part + 1) // parts, repeats
        native.bench_plain_loop(read, len(sources), written, *map(ctypes.c_int64, counts))

    return _on_all_threads(work, trials=2) / repeats


def plain_loop_seconds(sources: Sequence[Array], result: Array) -> float:
    """The time to read these dense arrays, which have equally many elements, and write that one."""
    return min(_loop_seconds(sources, result, burst) for burst in BURSTS)


@cache
def uncached_bytes() -> int:
    """Enough that next to none of it is still in a cache when its turn comes again."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    largest = max((int(size.read_text().strip("K\n")) << 10 for size in sizes), default=32 << 20)
    return 6 * largest


def copies(problem: Problem, nbytes: int) -> int:
    """Of operands of this size, through which calls must rotate."""
    return math.ceil(uncached_bytes() / nbytes) if problem.cold else 1


@cache
def _uncached_memory() -> Array:
    return zeros((uncached_bytes() // 4,), "f32")


def bytes_read_per_second() -> float:
    """The better of one and four streams a thread. In a virtual machine it changes over time."""
    memory = _uncached_memory()
    seconds = (_loop_seconds(list(memory.reshape(n, -1)), None, max(BURSTS)) for n in (1, 4))
    return memory.nbytes / min(seconds)
