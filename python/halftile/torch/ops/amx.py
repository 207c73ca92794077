"""The work that PyTorch does faster, on Intel's matrix units, than halftile's vector kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from .._private import has_amx

HAS_AMX = has_amx()

# Fewer rows are bound by memory. On less work, oneDNN's cost for each call is most of the time.
FEWEST_ROWS = 8
LEAST_WORK = 2**22  # multiply-adds


def amx_takes(math: str | None, x: Tensor) -> bool:
    return (
        x.dtype is torch.bfloat16
        and math != "strict"  # the units flush subnormals to zero
        and bool(torch.backends.mkldnn.enabled)
    )


def amx_is_faster(math: str, x: Tensor, rows: int, work: int) -> bool:
    """For a product of `x` and unquantized weights, on a CPU that `HAS_AMX`."""
    return rows >= FEWEST_ROWS and work >= LEAST_WORK and amx_takes(math, x)
