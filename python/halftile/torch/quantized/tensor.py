"""A tensor that is stored in FP8, and that PyTorch sees as its values.

A model may do anything with a layer's `weight`: ask for its type, slice it, multiply by it. So a
quantized weight has the model's type, and an operator that is not listed here gets its values.
The listed ones keep the codes. They are the products, and what transformers does to a checkpoint's
tensors on their way to and from a model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import accumulate, pairwise
from math import frexp
from typing import Any, NoReturn, TypeGuard

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_leaves, tree_map_only

from .._routes import FLOAT_TYPES, is_plain, needs_gradient
from .storage import Blocks, Joined, Sizes, Storage, count_blocks, join, map_tensors

aten = torch.ops.aten


class Fp8Tensor(Tensor):
    """Read-only, except that the whole of it may be replaced, or scaled by a power of two."""

    stored: Storage
    is_slice: bool  # so it may share scales with other elements, and cannot be replaced

    # The storage again, as torch.compile can read it. Further pieces are codes1, scale1 and so on.
    codes0: Tensor
    scale0: Tensor
    block: Sizes | None  # None for several pieces

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Storage, dtype: torch.dtype, is_slice: bool = False) -> Fp8Tensor:
        self = Tensor._make_wrapper_subclass(
            cls, stored.shape, dtype=dtype, device=stored.leaves()[0].codes.device
        )
        self.is_slice = is_slice
        self._hold(stored)
        return self

    def _hold(self, stored: Storage) -> None:
        self.stored = stored
        self.block = stored.block if isinstance(stored, Blocks) else None
        vars(self).pop("matrices", None)
        for index, leaf in enumerate(stored.leaves()):
            vars(self).update({f"codes{index}": leaf.codes, f"scale{index}": leaf.scale})

    def __tensor_flatten__(self) -> tuple[list[str], object]:
        names = [name for name in vars(self) if name.startswith(("codes", "scale"))]
        return names, (_outline(self.stored), self.dtype, self.is_slice)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], context: Any, *_: object) -> Fp8Tensor:
        outline, dtype, is_slice = context
        return Fp8Tensor(_fill(outline, iter(tensors.values())), dtype, is_slice)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        if isinstance(self, Parameter):
            return fp8_parameter, (self.stored, self.dtype, self.requires_grad)
        return Fp8Tensor, (self.stored, self.dtype, self.is_slice)

    def __deepcopy__(self, memo: object) -> Tensor:
        copy = Fp8Tensor(map_tensors(self.stored, Tensor.clone), self.dtype, self.is_slice)
        return Parameter(copy, self.requires_grad) if isinstance(self, Parameter) else copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Fp8Tensor({self.codes0.dtype}, shape={self.stored.shape}, dtype={self.dtype})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """As for any tensor, an earlier `data` keeps the old values, and so can be put back."""
        fresh = _view(self, map_tensors(self.stored, torch.empty_like))
        fresh.copy_(values)
        self._hold(fresh.stored)

    @cached_property
    def matrices(self) -> list[Storage]:
        """Those of a stack of experts."""
        return [self.stored.narrow(0, i, i + 1).squeeze(0) for i in range(len(self))]

    def element_size(self) -> int:
        return self.codes0.element_size()

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(leaf.codes.nbytes + leaf.scale.nbytes for leaf in self.stored.leaves())

    def dequantize(self) -> Tensor:
        return _Dequantize.apply(self) if needs_gradient(self) else _values(self)

    def numpy(self, *, force: bool = False) -> Any:
        values = self.dequantize().numpy(force=force)
        values.flags.writeable = False  # a write to this copy would be lost
        return values

    # PyTorch's own versions of the next three would use memory that this tensor does not have.
    def __dlpack__(self, *_: object, **__: object) -> NoReturn:
        raise BufferError("halftile.torch: a weight in FP8 has no values to share; dequantize() it")

    def share_memory_(self) -> Fp8Tensor:
        map_tensors(self.stored, Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        return all(leaf.codes.is_shared() for leaf in self.stored.leaves())

    def tolist(self) -> list[Any]:
        return self.dequantize().tolist()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: object, args: Sequence[Any], kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        keep_codes = KEEPS_CODES.get(operator, operator.decompose)
        # A view is an inference tensor only if its base is.
        escapes = operator.is_view and torch.is_inference_mode_enabled() != args[0].is_inference()
        with torch.inference_mode(args[0].is_inference()) if escapes else nullcontext():
            result = keep_codes(*args, **kwargs)
            return _on_values(operator, args, kwargs) if result is NotImplemented else result


def fp8_parameter(stored: Storage, dtype: torch.dtype, requires_grad: bool = False) -> Parameter:
    return Parameter(Fp8Tensor(stored, dtype), requires_grad)


def _values(tensor: Fp8Tensor) -> Tensor:
    return tensor.stored.values().to(tensor.dtype).contiguous()


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: Fp8Tensor) -> Tensor:
        return _values(tensor)

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


def _outline(stored: Storage) -> tuple[Any, ...]:
    if isinstance(stored, Blocks):
        return None, stored.block
    return stored.axis, tuple(map(_outline, stored.parts))


def _fill(outline: tuple[Any, ...], tensors: Iterator[Tensor]) -> Storage:
    axis, inside = outline
    if axis is None:
        return Blocks(next(tensors), next(tensors), inside)
    return Joined([_fill(part, tensors) for part in inside], axis)


def _refuse_write(operator: object) -> NoReturn:
    raise RuntimeError(
        f"halftile.torch: {operator} would write to a weight that is stored in FP8; "
        "replace the whole of it, with copy_ or load_state_dict, and give it to no optimizer"
    )


def _read_only(values: Tensor) -> Fp8Tensor:
    """Stands for a view, since writing to a copy would be lost without a word."""
    block = tuple(max(size, 1) for size in values.shape)
    one = torch.ones(count_blocks(values.shape, block), device=values.device)
    return Fp8Tensor(Blocks(values, one, block), values.dtype, is_slice=True)


def _on_values(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    for index, formal in enumerate(operator._schema.arguments):
        actual = args[index] if index < len(args) else kwargs.get(formal.name)
        is_written = formal.alias_info is not None and formal.alias_info.is_write
        if is_written and any(isinstance(leaf, Fp8Tensor) for leaf in tree_leaves(actual)):
            _refuse_write(operator)
    args, kwargs = tree_map_only(Fp8Tensor, _values, (args, kwargs))
    result = operator(*args, **kwargs)
    return tree_map_only(Tensor, _read_only, result) if operator.is_view else result


def _view(base: Fp8Tensor, stored: Storage) -> Fp8Tensor:
    return Fp8Tensor(stored, base.dtype, base.is_slice)


def _axis(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"halftile.torch: a tensor of rank {rank} has no dimension {dim}")
    return dim % rank


def _convert(
    tensor: Fp8Tensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: Any,
) -> Any:
    dtype = dtype or tensor.dtype
    if dtype not in (*FLOAT_TYPES, torch.float64) or tensor.is_slice:
        return NotImplemented
    return Fp8Tensor(map_tensors(tensor.stored, lambda t: t.to(device, copy=True)), dtype)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(target, Fp8Tensor) or target.is_slice:
        return NotImplemented
    if isinstance(source, Fp8Tensor) and _format(source.stored) == _format(target.stored):
        for old, new in zip(target.stored.leaves(), source.stored.leaves()):
            old.codes.copy_(new.codes)
            old.scale.copy_(new.scale)
    else:
        values = (
            source.stored.values() if isinstance(source, Fp8Tensor) else torch.as_tensor(source)
        )
        target.stored.assign(values.detach().to("cpu", torch.float32).expand(target.shape))
    return target


def _multiply(tensor: Tensor, factor: object) -> Any:
    """Only the scales change, and only if that rounds nothing. RWKV does this before it runs."""
    if not isinstance(tensor, Fp8Tensor) or tensor.is_slice or not _is_power_of_two(factor):
        return NotImplemented
    scales = [leaf.scale for leaf in tensor.stored.leaves()]
    products = [scale.double() * factor for scale in scales]
    if not all(new.to(old.dtype).double().equal(new) for old, new in zip(scales, products)):
        return NotImplemented
    for old, new in zip(scales, products):
        old.copy_(new)
    return tensor


def _divide(tensor: Tensor, divisor: object) -> Any:
    return _multiply(tensor, 1 / divisor) if _is_power_of_two(divisor) else NotImplemented


def _is_power_of_two(number: object) -> TypeGuard[float]:
    return isinstance(number, int | float) and frexp(number)[0] == 0.5


def _format(stored: Storage) -> object:
    leaves = stored.leaves()
    return _outline(stored), [(leaf.shape, leaf.codes.dtype, leaf.scale.dtype) for leaf in leaves]


def _slice(
    tensor: Fp8Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    axis = _axis(dim, tensor.ndim)
    start, end, step = slice(start, end, step).indices(tensor.shape[axis])
    if step != 1 or start >= end:
        return NotImplemented
    is_slice = tensor.is_slice or end - start < tensor.shape[axis]
    return Fp8Tensor(tensor.stored.narrow(axis, start, end), tensor.dtype, is_slice)


def _select(tensor: Fp8Tensor, dim: int, index: int) -> Any:
    size = tensor.shape[dim]
    if not -size <= index < size:
        return NotImplemented
    return _squeeze(_slice(tensor, dim, index % size, index % size + 1), dim)


def _split(tensor: Fp8Tensor, sizes: int | list[int], dim: int = 0) -> Any:
    size = tensor.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, size - start) for start in range(0, size, max(sizes, 1))]
    if min(sizes, default=0) <= 0 or sum(sizes) != size:
        return NotImplemented
    return [_slice(tensor, dim, *ends) for ends in pairwise([0, *accumulate(sizes)])]


def _squeeze(tensor: Fp8Tensor, dim: int) -> Fp8Tensor:
    stored = tensor.stored
    return _view(tensor, stored.squeeze(dim % tensor.ndim) if tensor.shape[dim] == 1 else stored)


def _unsqueeze(tensor: Fp8Tensor, dim: int) -> Fp8Tensor:
    return _view(tensor, tensor.stored.unsqueeze(_axis(dim, tensor.ndim + 1)))


def _transpose(tensor: Fp8Tensor, a: int = 0, b: int = -1) -> Fp8Tensor:
    return _view(tensor, tensor.stored.transpose(_axis(a, tensor.ndim), _axis(b, tensor.ndim)))


def _cat(tensors: list[Any], dim: int = 0) -> Any:
    axis = _axis(dim, tensors[0].ndim)
    others = {(t.dtype, t.device, t.shape[:axis], t.shape[axis + 1 :], t.ndim) for t in tensors}
    if len(others) > 1 or not all(isinstance(t, Fp8Tensor) and t.numel() for t in tensors):
        return NotImplemented
    return Fp8Tensor(join([t.stored for t in tensors], axis), tensors[0].dtype, is_slice=True)


def _stack(tensors: list[Tensor], dim: int = 0) -> Any:
    return _cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def _addmm(bias: Tensor | None, x: Tensor, weight: Tensor, **factors: object) -> Any:
    if factors or not (
        isinstance(weight, Fp8Tensor) and is_plain(x) and x.ndim == weight.ndim == 2
    ):
        return NotImplemented
    from .._linear import linear  # which imports this module

    # Autograd has seen the product already, so it gets a view that needs no gradient.
    return linear(x, _view(weight, weight.stored), bias, "default", transposed=True)


# A function here may give NotImplemented, for a case that it leaves to the values.
KEEPS_CODES: dict[object, Callable[..., Any]] = {
    aten.alias.default: lambda tensor: _view(tensor, tensor.stored),
    aten.detach.default: lambda tensor: _view(tensor, tensor.stored),
    aten.clone.default: _convert,
    aten._to_copy.default: _convert,
    aten.copy_.default: _copy,
    aten.mul_.Tensor: _multiply,
    aten.div_.Tensor: _divide,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.squeeze.dim: _squeeze,
    aten.unsqueeze.default: _unsqueeze,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.addmm.default: _addmm,
    aten.mm.default: lambda x, weight: _addmm(None, x, weight),
}
