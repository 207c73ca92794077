"""The tensors inside a Scaled or a Quantized, which are NumPy's or PyTorch's."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._builtin import builtin

Part: TypeAlias = NDArray[Any]  # or a torch tensor, which has all of the methods that are used


@builtin
def as_native(tensor: object) -> Part:
    """A NumPy array on the memory of another library's tensor. Anything else passes through."""


def as_part(tensor: object, name: str) -> Part:
    part = np.asarray(tensor) if isinstance(tensor, np.generic) else as_native(tensor)
    if not hasattr(part, "__dlpack__"):
        raise TypeError(
            f"{name} must be a NumPy array, a torch tensor or a DLPack tensor, not "
            f"{type(part).__name__}"
        )
    return part


def type_name(tensor: Part) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def reinterpret(tensor: Part, name: str) -> Part:
    if isinstance(tensor, np.ndarray):
        return tensor.view(name)
    return tensor.view(getattr(sys.modules["torch"], name))


def contiguous(tensor: Part) -> Part:
    return np.ascontiguousarray(tensor) if isinstance(tensor, np.ndarray) else tensor.contiguous()


def broadcast(tensor: Part, shape: tuple[int, ...]) -> Part:
    return (
        np.broadcast_to(tensor, shape) if isinstance(tensor, np.ndarray) else tensor.expand(shape)
    )


def of_kind(array: NDArray[Any], model: Part) -> Part:
    """On the array's memory."""
    return array if isinstance(model, np.ndarray) else sys.modules["torch"].from_numpy(array)


def take(tensor: Part, keys: tuple[Any, ...]) -> Part:
    """Indexes the axes before the last."""
    if isinstance(tensor, np.ndarray):  # which would take a torch tensor [1] for an integer
        keys = tuple(np.asarray(key) if hasattr(key, "__dlpack__") else key for key in keys)
    elif type_name(tensor).endswith("int8") and not all(type(key) in (int, slice) for key in keys):
        return of_kind(take(np.asarray(tensor), keys), tensor)  # torch would copy byte by byte
    rows: Part = tensor[(*keys, slice(None))]
    return rows
