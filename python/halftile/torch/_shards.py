"""The part of a tensor that this process holds. FSDP2's are `DTensor`s; any other is whole."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def _is_distributed(tensor: Tensor) -> TypeGuard[DTensor]:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and not in every build
    return module is not None and isinstance(tensor, module.DTensor)


def is_partial(tensor: Tensor) -> bool:
    """Whether its values are a sum over processes that has yet to be taken."""
    return _is_distributed(tensor) and any(place.is_partial() for place in tensor.placements)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if _is_distributed(tensor) else tensor


def local_gradient(parameter: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of `local(parameter)`. Tensor parallelism may leave it cut in another way."""
    if _is_distributed(parameter) and _is_distributed(gradient):
        return gradient.redistribute(parameter.device_mesh, parameter.placements).to_local()
    return gradient


def shard_number(tensor: Tensor) -> int:
    """Equal on the processes that hold copies of one part, and different on the others."""
    number = 0
    if _is_distributed(tensor):
        mesh = tensor.device_mesh
        for place, size, index in zip(tensor.placements, mesh.shape, mesh.get_coordinate() or ()):
            if not place.is_replicate():
                number = number * size + index
    return number


def sum_over_processes(number: int, tensor: Tensor) -> int:
    """All the processes that hold a part of `tensor` must call this."""
    if not _is_distributed(tensor) or tensor.device_mesh.get_coordinate() is None:
        return number
    from torch.distributed.tensor import DTensor, Partial

    mesh, term = tensor.device_mesh, torch.tensor(number, device="cpu")
    return int(DTensor.from_local(term, mesh, [Partial()] * mesh.ndim).full_tensor())
