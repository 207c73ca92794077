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


def as_key(key: Any) -> Any:
    """As NumPy and PyTorch both read it: they differ on uint8, and on a tensor of one element."""
    if key is None or type(key) in (int, slice):
        return key
    array = np.asarray(key)
    if array.dtype.kind not in "iu" and array.size:
        return array
    return array.astype(np.int64) if array.ndim else int(array)


def take(tensor: Part, keys: tuple[Any, ...]) -> Part:
    """Indexes the axes before the last."""
    is_copy = any(type(key) is np.ndarray for key in keys)
    if is_copy and not isinstance(tensor, np.ndarray) and type_name(tensor).endswith("int8"):
        return of_kind(take(tensor.numpy(), keys), tensor)  # torch would copy byte by byte
    rows: Part = tensor[(*keys, slice(None))]
    return rows
