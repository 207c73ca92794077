"""What threads share in the module. Any Python runs these; `make test-free-threaded` has no GIL."""

import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halftile as ht
from processes import run_code

THREADS = 4


def at_once(work):
    start = threading.Barrier(THREADS)
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(lambda _: work(start.wait()), range(THREADS)))


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="always has a GIL")
def test_the_gil_stays_off():
    assert not sys._is_gil_enabled()


def test_each_thread_names_its_own_arguments():
    x = np.float32([1e6])
    calls = [
        (lambda: ht.cast(x, "float16", saturate=True), 65504),
        (lambda: ht.cast(dtype="float32", x=x), 1e6),
        (lambda: ht.cast(x, "float16"), np.inf),
        (lambda: ht.cast(**{"out_dtype": "bfloat16", "x": x}), 999424),
    ]

    def work(thread):
        call, expected = calls[thread]
        return all(call()[0] == expected for _ in range(20_000))

    assert all(at_once(work))


def test_a_shared_report_and_stream_miss_no_call():
    x = np.ones((1, 4), np.float16)

    def work(_):
        for _ in range(5_000):
            ht.attention(x, x, x, report=report, stochastic=stream)

    report, stream = ht.AttentionReport(), ht.Stream(0)
    work(0)
    alone = np.array([report.f32_products + report.int16_products, stream.offset])
    at_once(work)
    total = [report.f32_products + report.int16_products, stream.offset]
    assert alone.all() and total == list((1 + THREADS) * alone)


def test_a_list_may_change_during_a_call():
    partials = [np.ones(8, np.float32)]

    def work(thread):
        for _ in range(5_000):
            if thread % 2:
                partials[1:] = [np.zeros(8, np.float32) for _ in range(3)]
            else:
                assert (ht.reduce(partials) == 1).all()
                ht.release_scratch()

    at_once(work)


def test_threads_bring_the_first_torch_tensors_at_once():
    run_code("""
        import torch, halftile as ht
        from test_free_threading import THREADS, at_once
        x = torch.ones(64, 64)
        assert at_once(lambda _: ht.linear(x, x).min().item()) == [64] * THREADS
    """)
