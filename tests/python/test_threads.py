"""Thread counts, many Python threads, and forked workers."""

import ctypes
import json
import operator
import os
import platform
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import halftile as ht
from calls import NAMES, contents, make_call, tensors_in
from processes import run_code

LARGE = 1500  # enough rows for every operation to use its threads


@pytest.mark.parametrize("name", NAMES)
def test_the_thread_count_changes_no_bit(name):
    def result(threads):
        ht.set_num_threads(threads)
        return contents(make_call(name, LARGE)())

    assert result(1) == result(2) == result(3) == result(7)


@pytest.mark.parametrize("rows", [1, 5, 200])
def test_the_thread_count_changes_no_sum(rows):
    x = np.tile(np.float32([2**24, *[1] * 4094, -(2**24)]), (rows, 1))
    ones = np.ones((200 // rows, 4096), np.float32)

    def result(threads):
        ht.set_num_threads(threads)
        attended = ht.attention(ones[:1, :64], np.zeros((4096, 64), np.float32), x.T[:, :64])
        return contents([ht.linear(x, ones), ht.matmul(x, ones.T), ht.layer_norm(x), attended])

    assert result(1) == result(2) == result(3) == result(7)


def test_many_python_threads():
    def work(job):
        name, convert = job
        ht.set_num_threads(1 + len(name) % 3)
        with pytest.raises(ValueError, match=rf"\b{len(name)}\b"):
            ht.linear(np.ones(len(name), np.float32), np.ones((1, 0), np.float32))
        results = tensors_in(make_call(name, LARGE // 3, convert)())
        return contents([np.asarray(ht.cast(result, "float32")) for result in results])

    jobs = [(name, convert) for name in NAMES for convert in (np.asarray, torch.from_numpy)]
    expected = list(map(work, jobs))
    with ThreadPoolExecutor(8) as pool:
        same = map(operator.eq, pool.map(work, jobs * 4), expected * 4)
        assert [job for job, right in zip(jobs * 4, same) if not right] == []


def test_threads_share_a_stream_and_packed_weights(rng):
    x, w = rng.standard_normal((2, 64, 64), np.float32)
    packed = ht.pack(w)

    def draws(run):
        stream = ht.Stream(1)

        def draw(_):
            return ht.linear(x, packed, out_dtype="bfloat16", stochastic=stream).tobytes()

        return sorted(run(draw, range(400))), stream.offset

    with ThreadPoolExecutor(8) as pool:
        assert draws(pool.map) == draws(map)


@pytest.mark.parametrize(("call", "side"), [(ht.linear, 128), (ht.scaled_add, 512)])
def test_the_gil_is_released(call, side):
    """With switching turned off, the other thread can run only while a call has let go."""
    x, go, ran = np.zeros((side, side), np.float32), threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        for _ in range(10000):
            if ran:
                break
            call(x, x)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_workers_forked_in_the_middle_of_calls():
    run_code(f"""
        import multiprocessing, threading
        from calls import NAMES, contents, make_call
        import halftile as ht

        def work(name):
            return contents(make_call(name, {LARGE})())

        def keep_busy(call=make_call("linear", {LARGE})):
            while not done.is_set():
                call()

        ht.set_num_threads(3)
        expected, done = list(map(work, NAMES)), threading.Event()
        threading.Thread(target=keep_busy, daemon=True).start()
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            results = pool.map_async(work, NAMES, chunksize=1).get(120)
        done.set()
        assert results == expected
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_torch_tensors_use_torchs_threads_until_a_fork():
    run_code(
        """
        import multiprocessing, os, torch
        import halftile as ht

        def work():
            before = len(os.listdir("/proc/self/task"))
            result = ht.linear(x, x).numpy().tobytes()
            return result, len(os.listdir("/proc/self/task")) - before

        def in_a_child():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply_async(work).get(120)

        torch.set_num_threads(3)
        x = torch.randn(512, 512).mul(2)  # starts torch's threads
        ht.set_num_threads(8)
        expected, started = work()
        assert started == 0
        assert in_a_child() == (expected, 2)
        ht.set_num_threads(2)
        assert in_a_child() == (expected, 1)
        torch.set_num_threads(1)
        assert in_a_child() == (expected, 0)
        """
    )


@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity mask")
def test_the_default_follows_the_affinity_mask():
    code = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import halftile
        print(halftile.get_num_threads())
    """
    assert run_code(code) == "1"
    assert run_code(code, HALFTILE_NUM_THREADS="5") == "5"


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_torch_tensors_use_all_of_torchs_threads_unless_halftiles_count_is_set():
    """In a forked child, where the threads are halftile's own and so can be counted."""
    code = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import torch, halftile as ht
        torch.set_num_threads(3)
        x = torch.empty(512, 512)
        if os.fork() == 0:
            torch.get_num_threads()  # which may start threads
            before = len(os.listdir("/proc/self/task"))
            ht.linear(x, x)
            print(ht.get_num_threads(), 1 + len(os.listdir("/proc/self/task")) - before, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_code(code) == "1 3"
    assert run_code(code, HALFTILE_NUM_THREADS="2") == "2 2"


def a_cpu_of_each_core():
    cores = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else cpu, cpu)
    return list(cores.values())


CPUS = a_cpu_of_each_core()[:2] if sys.platform == "linux" else []
needs_two_cpus = pytest.mark.skipif(
    min(len(CPUS), ht.get_num_threads()) < 2, reason="pins to two CPUs"
)
PINNINGS = [
    {"OMP_PROC_BIND": "close"},
    {"OMP_PLACES": "threads"},
    {"GOMP_CPU_AFFINITY": " ".join(map(str, CPUS))},
]
OPENMP = "ctypes.CDLL('libgomp.so.1')"  # privately, as scikit-learn loads its own


def pinned(steps, pinning, allowed=CPUS):
    """The default count, the caller's CPUs and those of halftile's threads, after `steps`."""
    code = f"""
        import ctypes, os
        os.sched_setaffinity(0, {allowed})
        import numpy as np
        {steps}
        import halftile as ht
        before, x = set(os.listdir("/proc/self/task")), np.ones((512, 512), np.float32)
        ht.linear(x, x)
        started = set(os.listdir("/proc/self/task")) - before
        masks = [sorted(os.sched_getaffinity(int(thread))) for thread in [0, *started]]
        print([ht.get_num_threads(), *masks])
    """
    return json.loads(run_code(code, **pinning))


@needs_two_cpus
@pytest.mark.parametrize("pinning", PINNINGS)
@pytest.mark.parametrize("first", ["pass", "import halftile; halftile.isa()"])
def test_openmps_pinning_does_not_confine_halftiles_threads(pinning, first):
    assert pinned(f"{first}; {OPENMP}", pinning) == [2, CPUS[:1], CPUS[1:]]


@needs_two_cpus
def test_torchs_pinning_does_not_confine_halftiles_threads():
    assert pinned("import torch", PINNINGS[0]) == [2, CPUS[:1], CPUS[1:]]


@needs_two_cpus
@pytest.mark.parametrize("pinning", PINNINGS)
def test_a_deliberate_mask_holds_beside_openmps_pinning(pinning):
    for cpu in CPUS:  # as with taskset
        assert pinned(OPENMP, pinning, allowed=[cpu])[0] == 1
    moved = f"{OPENMP}; os.sched_setaffinity(0, {CPUS[1:]})"
    assert pinned(moved, pinning) == [1, CPUS[1:]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_that_cannot_start_leave_memory_for_scratch():
    run_code("""
        import os, resource, numpy as np, halftile as ht
        x, out = np.ones((2, 1024, 1024), np.float16)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        before = len(os.listdir("/proc/self/task"))
        resource.setrlimit(resource.RLIMIT_AS, (used + (150 << 20), -1))
        ht.set_num_threads(64)
        ht.linear(x, x, out=out)
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        assert (out == 1024).all() and 0 < len(os.listdir("/proc/self/task")) - before < 63
    """)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc what is allocated")
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_scratch_is_released(convert):
    class Heap(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    def allocated():
        mallinfo2 = ctypes.CDLL(None).mallinfo2
        mallinfo2.restype = Heap
        counts = mallinfo2().counts
        return counts[4] + counts[7]  # in mappings of its own, and in the heap

    x = convert(np.ones((1024, 1024), np.float16))
    for _ in range(2):
        assert ht.linear(x, x)[-1, -1] == 1024
        before = allocated()
        ht.release_scratch()
        assert before - allocated() > 100_000


@pytest.mark.parametrize("count", [0, -1, 1025, 2**32 + 1, 1.5, None])
def test_bad_thread_counts(count):
    with pytest.raises(ValueError if isinstance(count, int) else TypeError, match="thread count"):
        ht.set_num_threads(count)
