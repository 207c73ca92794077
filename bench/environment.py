"""Settings that the C library and the peers read as they load."""

import os
import sys

import halftile as ht

ALWAYS = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",  # NumPy is no peer, so it needs no threads
}
# Everyone gets huge pages, and freed memory comes back without page faults.
TUNED_MALLOC = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:"
    "glibc.malloc.trim_threshold=0x400000000",
}
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OV_CPU_MAX_ISA": "AVX2",
}


def held_to_avx2() -> bool:
    """On a CPU that has more."""
    return ht.isa() == "avx2" != ht.available_isas()[-1]


def establish(threads: int, *, tune_malloc: bool = True) -> None:
    """Starts this program again with the settings, unless it has them.

    A whole model keeps the allocator that its users have, as allocating is part of its time.
    """
    wanted = ALWAYS | (AVX2 if held_to_avx2() else {}) | {"OMP_NUM_THREADS": str(threads)}
    wanted |= TUNED_MALLOC if tune_malloc else {}
    if not wanted.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, dict(os.environ) | wanted)
