"""A tensor that is stored as codes and scales, and that PyTorch sees as its values.

A model may do anything with a layer's `weight`: ask for its type, slice it, multiply by it. So a
quantized weight has the model's type, and an operator that is not listed here gets its values.
The listed ones keep the codes. They are the products, and what transformers does to a checkpoint's
tensors on their way to and from a model.

A write is never rounded, since a small change, such as a merged adapter, would be lost in the
codes' error. If it changes a value, the weight is *widened*: it holds plain values from then on.
Codes and scales are replaced and never written to, so tensors and mapped files can share them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import frexp
from typing import Any, TypeAlias, TypeGuard

import torch
from torch import Tensor
from torch.nn import Parameter

from .._private import GROUPED_MM, NO_TORCH_FUNCTION, TO_COPY, new_wrapper, written_arguments
from .._routes import FLOAT_TYPES, needs_gradient
from .blocks import unscaled
from .storage import Leaf, NoSuchView, Sizes, Storage, assemble, join, map_tensors, outline
from .views import VIEWS

aten = torch.ops.aten
TRANSPOSE = aten.transpose.int

Place: TypeAlias = tuple[Sizes, int]  # strides and an offset

VALUE_TYPES = (*FLOAT_TYPES, torch.float64)
NO_MEMORY = "halftile.torch: a quantized weight has no values in memory to share; dequantize() it"


@dataclass(eq=False)
class _Whole:
    """What a weight and its views share, so that each sees what is written to another."""

    stored: Storage
    dtype: torch.dtype

    def values(self) -> Tensor:
        return _values(self.stored, self.dtype)


class QuantizedTensor(Tensor):
    _whole: _Whole
    _part: tuple[Storage, Storage] | None  # of a view: its storage, and what it was taken from

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(
        cls,
        stored: Storage,
        dtype: torch.dtype,
        whole: _Whole | None = None,
        place: Place | None = None,
    ) -> QuantizedTensor:
        """A view has the `whole` of its base, and a `place` in it."""
        self = new_wrapper(
            cls,
            stored.shape,
            NO_MEMORY,  # `plain.data = weight` takes the memory, and no subclass can refuse that
            strides=place and place[0],
            storage_offset=place and place[1],
            dtype=dtype,
            device=stored.first.codes.device,
        )
        self._whole = whole or _Whole(stored, dtype)
        self._part = None if stored is self._whole.stored else (stored, self._whole.stored)
        return self

    @property
    def stored(self) -> Storage:
        """Plain values with a scale of 1, for a widened weight or a view that codes cannot be."""
        whole = self._whole
        if self._part is None:
            return whole.stored
        if self._part[1] is not whole.stored:
            self._part = unscaled(self._part_of(whole.values())), whole.stored
        return self._part[0]

    @property
    def _is_widened(self) -> bool:
        return not self._whole.stored.has_codes

    @property
    def _is_whole(self) -> bool:
        return self._part is None

    def _part_of(self, whole: Tensor) -> Tensor:
        elements = whole.view(-1).view(self.dtype)
        return elements.as_strided(self.shape, self.stride(), self.storage_offset())

    # The storage again, as torch.compile can read it. Further pieces are codes1, scale1 and so on.
    @property
    def codes0(self) -> Tensor:
        return self.stored.first.codes

    @property
    def scale0(self) -> Tensor:
        return self.stored.first.scale

    @property
    def zero0(self) -> Tensor | None:
        return getattr(self.stored.first, "zero", None)

    @property
    def tensor_scale0(self) -> Tensor | None:
        return getattr(self.stored.first, "tensor_scale", None)

    @property
    def form(self) -> tuple[Any, ...] | None:
        """None for several pieces."""
        stored = self.stored
        return stored.form if isinstance(stored, Leaf) else None

    @property
    def matrices(self) -> list[Storage]:
        return self.stored.matrices

    def __tensor_flatten__(self) -> tuple[list[str], object]:
        names, leaves = [], self.stored.leaves()
        for index, leaf in enumerate(leaves):
            tensors = {f"{name}{index}": tensor for name, tensor in leaf.tensors.items()}
            names += [*tensors]
            if index:
                vars(self).update(tensors)
        forms = tuple((type(leaf), leaf.form, tuple(leaf.tensors)[2:]) for leaf in leaves)
        return names, (outline(self.stored), forms, self.dtype, _place(self))

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Tensor], context: Any, *_: object
    ) -> QuantizedTensor:
        joins, forms, dtype, place = context
        inner = iter(tensors.values())
        leaves = (
            kind(next(inner), next(inner), *form, **{name: next(inner) for name in others})
            for kind, form, others in forms
        )
        return QuantizedTensor(assemble(iter(joins), leaves), dtype, None, place)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.stored.has_codes:
            return self._like_self(self.stored.first.codes.detach()).__reduce_ex__(protocol)
        if isinstance(self, Parameter):
            return quantized_parameter, (self.stored, self.dtype, self.requires_grad)
        return quantized_tensor, (self.stored, self.dtype)

    def __deepcopy__(self, memo: object) -> Tensor:
        stored = map_tensors(self.stored, Tensor.clone)
        return self._like_self(
            QuantizedTensor(stored, self.dtype) if stored.has_codes else stored.first.codes
        )

    def _like_self(self, copy: Tensor) -> Tensor:
        return Parameter(copy, self.requires_grad) if isinstance(self, Parameter) else copy

    def __repr__(self) -> str:  # type: ignore[override]
        stored = self.stored
        return f"QuantizedTensor({stored.first.kind}, shape={stored.shape}, dtype={self.dtype})"

    @property
    def data(self) -> Tensor:
        return _read(self) if self._is_widened else self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        """As any tensor does, it takes the type and shape too, and leaves its views alone."""
        if not isinstance(new, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(new).__name__}")
        with torch.inference_mode(self.is_inference()):
            if isinstance(new, QuantizedTensor) and new.stored.has_codes:
                whole = new._whole if new._is_whole else _Whole(new.stored, new.dtype)
            else:
                values = _read(new) if isinstance(new, QuantizedTensor) else new.detach()
                whole = _Whole(self.stored, values.dtype)
                if not self.holds(values):
                    whole.stored = unscaled(_trainable(values.contiguous()))
            fresh = QuantizedTensor(whole.stored, whole.dtype, whole)
            Tensor.data.__set__(self, fresh)  # type: ignore[attr-defined]
        vars(self).update(vars(fresh))

    def holds(self, values: Tensor) -> bool:
        """Whether these are what its codes stand for, in its type or in theirs."""
        if not self.stored.has_codes or self.is_meta or values.dtype not in VALUE_TYPES:
            return False
        if (values.shape, values.device) != (self.shape, self.device):
            return False
        exact = self.stored.values()
        return any(exact.to(t).to(values.dtype).equal(values) for t in {self.dtype, values.dtype})

    def element_size(self) -> int:
        return self.codes0.element_size()

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        if not self.stored.has_codes:
            return self.codes0.nbytes
        return sum(t.nbytes for leaf in self.stored.leaves() for t in leaf.tensors.values())

    def dequantize(self) -> Tensor:
        return _Dequantize.apply(self) if needs_gradient(self) else _read(self)

    def numpy(self, *, force: bool = False) -> Any:
        values = self.dequantize().numpy(force=force)
        values.flags.writeable = self._is_widened  # or a write to this copy would be lost
        return values

    # PyTorch's own versions of the next five would use memory that this tensor does not have.
    def data_ptr(self) -> int:
        """Tools compare these to find tied weights."""
        return self.codes0.data_ptr()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_widened:
            return self.dequantize().__dlpack__(*args, **kwargs)
        raise BufferError(NO_MEMORY)

    def share_memory_(self) -> QuantizedTensor:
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
        if operator.is_view and torch.is_inference_mode_enabled() != args[0].is_inference():
            with torch.inference_mode(args[0].is_inference()):  # a view's mode is its base's
                return _dispatch(operator, args, kwargs or {})
        return _dispatch(operator, args, kwargs or {})


def has_codes(tensor: object) -> TypeGuard[QuantizedTensor]:
    """False for a plain tensor, and for a weight that has been widened."""
    return isinstance(tensor, QuantizedTensor) and tensor.stored.has_codes


def quantized_tensor(stored: Storage, dtype: torch.dtype, *_: object) -> Tensor:
    """Pickles call it, older ones with more arguments."""
    return QuantizedTensor(stored, dtype) if stored.has_codes else _values(stored, dtype).clone()


def quantized_parameter(
    stored: Storage, dtype: torch.dtype, requires_grad: bool = False
) -> Parameter:
    return Parameter(QuantizedTensor(stored, dtype), requires_grad)


def _values(stored: Storage, dtype: torch.dtype) -> Tensor:
    if isinstance(stored, Leaf) and not stored.has_codes:
        return stored.codes.detach()
    return stored.values().to(dtype).contiguous()


def _read(tensor: QuantizedTensor) -> Tensor:
    """A copy of its values or, once it is widened, the values themselves."""
    if tensor.stored.has_codes or tensor._is_widened:
        return _values(tensor.stored, tensor.dtype)
    return tensor.codes0.clone(memory_format=torch.contiguous_format)


def _trainable(values: Tensor) -> Tensor:
    """No gradient could ever pass a weight that was made in inference mode."""
    with torch.inference_mode(False):
        return values.clone() if values.is_inference() else values


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: QuantizedTensor) -> Tensor:
        return _read(tensor)

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


def _replace(change: Callable[[QuantizedTensor], object], value: Any) -> Any:
    """Of an operator's arguments, those that are QuantizedTensors."""
    if isinstance(value, list | tuple):
        return [_replace(change, item) for item in value]
    if isinstance(value, dict):
        return {name: _replace(change, item) for name, item in value.items()}
    return change(value) if type(value) is QuantizedTensor else value


def _find(value: Any) -> list[QuantizedTensor]:
    found: list[QuantizedTensor] = []
    _replace(found.append, value)
    return found


def _dispatch(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (
        operator is TRANSPOSE
        and args[1:] == (-2, -1)
        and (view := _transposed(args[0])) is not None
    ):
        return view
    if operator in (aten.detach.default, aten.alias.default):  # Parameter needs the same class
        return QuantizedTensor(args[0].stored, args[0].dtype, args[0]._whole, _place(args[0]))
    tensors = _find((args, kwargs))
    if any(tensor._is_widened for tensor in tensors):
        args, kwargs = _replace(lambda t: _read(t) if t._is_widened else t, (args, kwargs))
        return operator(*args, **kwargs)
    if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if operator.is_view:
        return _view(operator, args[0], args[1:], kwargs)
    if operator in KEEPS_CODES and all(tensor.stored.has_codes for tensor in tensors):
        result = KEEPS_CODES[operator](*args, **kwargs)
    return _on_values(operator, args, kwargs) if result is NotImplemented else result


def _place(tensor: Tensor) -> Place:
    return tensor.stride(), int(tensor.storage_offset())


def _transposed(base: QuantizedTensor) -> QuantizedTensor | None:
    """A short way to the view that a mixture of experts takes of its stacks at every call."""
    stored = base.stored
    if base.ndim < 2 or not stored.has_codes:
        return None
    *outer, down, across = base.stride()
    place = (*outer, across, down), int(base.storage_offset())
    return QuantizedTensor(stored.transposed, base.dtype, base._whole, place)


def _view(operator: Any, base: QuantizedTensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """It has a plain view's strides, which decide whether `contiguous` and `reshape` copy it."""
    ghost = torch.empty(2**48, dtype=base.dtype, device="meta")  # room for any place
    ghosts = operator(ghost.as_strided(base.shape, *_place(base)), *args, **kwargs)

    def wrap(stored: Storage, ghost: Tensor) -> QuantizedTensor:
        return QuantizedTensor(stored, ghost.dtype, base._whole, _place(ghost))

    parts: Any = NotImplemented
    if operator in VIEWS and base.stored.has_codes:
        with suppress(NoSuchView):
            parts = VIEWS[operator](base.stored, *args, **kwargs)
    if parts is NotImplemented:
        values = base._whole.values() if operator is aten.as_strided.default else _read(base)
        values = operator(values, *args, **kwargs)
        parts = list(map(unscaled, values)) if isinstance(values, list) else unscaled(values)
    return list(map(wrap, parts, ghosts)) if isinstance(parts, list) else wrap(parts, ghosts)


def _written(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[QuantizedTensor]:
    if operator.namespace == "c10d":  # whose schemas do not say
        return _find(args) if operator.__name__.partition(".")[0].endswith("_") else []
    return _find(written_arguments(operator, args, kwargs))


def _on_values(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    written = _written(operator, args, kwargs)
    if written and torch.Tag.inplace_view in operator.tags:
        raise RuntimeError(f"halftile.torch: {operator} cannot reshape a quantized weight in place")
    is_collective = operator.namespace == "c10d"
    is_update = not (is_collective or operator is aten.copy_.default)
    if is_update and any(tensor.requires_grad for tensor in written):
        raise RuntimeError(
            f"halftile.torch: {operator} would train a quantized weight; "
            "leave its requires_grad off, or replace it by nn.Parameter(weight.dequantize())"
        )
    values = {id(tensor): _read(tensor) for tensor in _find((args, kwargs))}
    args, kwargs = _replace(lambda tensor: values[id(tensor)], (args, kwargs))
    result = operator(*args, **kwargs)
    if written and is_collective:
        work = result[-1] if isinstance(result, tuple) else result
        torch.distributed.Work.unbox(work).wait()
    for tensor in written:
        _write(tensor, values[id(tensor)])
    return result


def _write(tensor: QuantizedTensor, values: Tensor) -> None:
    if tensor.is_meta or _read(tensor).equal(values):
        return
    whole = tensor._whole.values()
    tensor._part_of(whole).copy_(values)
    tensor._whole.stored = unscaled(_trainable(whole))


def _convert(
    tensor: QuantizedTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: Any,
) -> Any:
    dtype = dtype or tensor.dtype
    if dtype not in VALUE_TYPES:
        return NotImplemented
    return QuantizedTensor(map_tensors(tensor.stored, lambda t: t.to(device)), dtype)


def _clone(tensor: QuantizedTensor, memory_format: object = None) -> QuantizedTensor:
    """`contiguous` names a format, and transformers calls it on weights that must stay mapped."""
    is_layout_only = memory_format is torch.contiguous_format
    stored = tensor.stored if is_layout_only else map_tensors(tensor.stored, Tensor.clone)
    return QuantizedTensor(stored, tensor.dtype)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """Takes another quantized weight's codes, in whatever form it has them."""
    if not (
        isinstance(target, QuantizedTensor)
        and isinstance(source, QuantizedTensor)
        and target._is_whole
    ):
        return NotImplemented
    if source.shape != target.shape:
        return NotImplemented
    target._whole.stored = map_tensors(source.stored, lambda t: t.to(target.device, copy=True))
    return target


def _multiply(tensor: Tensor, factor: object) -> Any:
    """Only the scales change, and only if that rounds nothing. RWKV does this before it runs."""
    if not (isinstance(tensor, QuantizedTensor) and tensor._is_whole and _is_power_of_two(factor)):
        return NotImplemented
    with torch.inference_mode(False):  # as in `_trainable`
        leaves: list[Any] = [leaf.times(factor) for leaf in tensor.stored.leaves()]
    if None in leaves:
        return NotImplemented
    tensor._whole.stored = assemble(iter(outline(tensor.stored)), iter(leaves))
    return tensor


def _divide(tensor: Tensor, divisor: object) -> Any:
    return _multiply(tensor, 1 / divisor) if _is_power_of_two(divisor) else NotImplemented


def _is_power_of_two(number: object) -> TypeGuard[float]:
    return isinstance(number, int | float) and frexp(number)[0] == 0.5


def _cat(tensors: list[Any], dim: int = 0) -> Any:
    rank = tensors[0].ndim
    if not -rank <= dim < rank:
        return NotImplemented
    axis = dim % rank
    others = {(t.dtype, t.device, t.shape[:axis], t.shape[axis + 1 :], t.ndim) for t in tensors}
    if len(others) > 1 or not all(isinstance(t, QuantizedTensor) and t.numel() for t in tensors):
        return NotImplemented
    return QuantizedTensor(join([t.stored for t in tensors], axis), tensors[0].dtype)


def _stack(tensors: list[Tensor], dim: int = 0) -> Any:
    return _cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def _are_indices(chosen: object) -> TypeGuard[Tensor]:
    return isinstance(chosen, Tensor) and chosen.dtype in (torch.int32, torch.int64)


def _embedding(tensor: Tensor, chosen: Tensor, *_: object, **__: object) -> Any:
    """The values of the chosen rows, without those of the others."""
    if not (isinstance(tensor, QuantizedTensor) and tensor.ndim == 2 and _are_indices(chosen)):
        return NotImplemented
    if isinstance(stored := tensor.stored, Leaf) and chosen.numel():
        with suppress(NoSuchView):
            return _values(stored.rows(chosen.flatten()), tensor.dtype).view(*chosen.shape, -1)
    return NotImplemented


def _index(tensor: Tensor, indices: list[Tensor | None]) -> Any:
    """The values of the chosen rows, or the codes of the chosen experts, without the others."""
    chosen, *others = indices
    if not isinstance(tensor, QuantizedTensor) or others or type(chosen) is not Tensor:
        return NotImplemented
    if not (_are_indices(chosen) and chosen.is_cpu):
        return NotImplemented
    if tensor.ndim == 2:
        return _embedding(tensor, chosen.where(chosen >= 0, chosen + len(tensor)))
    if tensor.ndim == 3 and chosen.ndim == 1 and len(chosen):
        with suppress(NoSuchView):
            experts = {i: tensor.matrices[i].unsqueeze(0) for i in set(chosen.tolist())}
            return QuantizedTensor(join([experts[i] for i in chosen.tolist()], 0), tensor.dtype)
    return NotImplemented


def _product(operator: object, *args: Any, **kwargs: Any) -> Any:
    from ..ops.products import quantized_product  # which imports this module

    return quantized_product(operator, *args, **kwargs)


# A function here may give NotImplemented, for a case that it leaves to the values.
KEEPS_CODES: dict[object, Callable[..., Any]] = {
    aten.clone.default: _clone,
    TO_COPY: _convert,
    aten.copy_.default: _copy,
    aten.mul_.Tensor: _multiply,
    aten.div_.Tensor: _divide,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.index.Tensor: _index,
    aten.embedding.default: _embedding,
    **{
        operator: partial(_product, operator)
        for operator in (aten.mm.default, aten.addmm.default, aten.bmm.default, GROUPED_MM)
    },
}
