"""Seeds for the optimizers that are given none.

Each new optimizer needs new noise: one that is built for every round of training would otherwise
round the same weights down every time. Yet data-parallel ranks need the same noise, or their copies
of a weight drift apart. A constant fails the first need. PyTorch's generator fails the second, as
ranks are often seeded differently, and so does a count of optimizers once one rank builds a spare.

What ranks do share is a parameter's values and its gradient, so its seed is a checksum of those at
its first step. Each parameter has its own, as a group may also hold some that ranks do not share.
"""

from __future__ import annotations

import zlib
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ._shards import sum_over_processes

MOST_SAMPLES = 2**16

# Each parameter's latest checksum, and how many times in a row it has come again. They go by its
# storage and its offset there, as `Module.to` cannot swap a tensor that has a weak reference.
_latest: WeakKeyDictionary[torch.UntypedStorage, dict[int, tuple[int, int]]] = WeakKeyDictionary()


def _checksum(tensor: Tensor, start: int) -> int:
    values = (tensor.coalesce().values() if tensor.is_sparse else tensor).reshape(-1)
    sample = values[:: 1 + len(values) // MOST_SAMPLES].clone(memory_format=torch.contiguous_format)
    return zlib.crc32(sample.view(torch.uint8).numpy().data, start)


def draw_seed(parameter: Tensor, values: Tensor, gradient: Tensor, group_number: int) -> int:
    """`values` and `gradient` are this process's parts."""
    checksum = _checksum(gradient, _checksum(values, group_number))
    checksum = sum_over_processes(checksum, parameter) % 2**32
    # A round that moved no weight would otherwise be replayed for ever.
    latest, offset = _latest.setdefault(values.untyped_storage(), {}), int(values.storage_offset())
    last, repeats = latest.get(offset, (None, 0))
    repeats = repeats + 1 if checksum == last else 0
    latest[offset] = checksum, repeats
    return repeats << 32 | checksum
