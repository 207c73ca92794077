"""A frozen model's weights. Each is held once, as plain values, as codes or in a pack.

Whichever it is, PyTorch sees its values, and only the model's own code may write to it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from inspect import currentframe
from itertools import islice
from traceback import walk_stack
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import Parameter

from ... import _products
from ..._builtin import builtin
from ..._products import Packed
from .._dispatch import thread
from .._private import NO_TORCH_FUNCTION, map_tensors_in, new_wrapper, written_arguments
from .._routes import FLOAT_TYPES, is_plain
from ..quantized.blocks import Blocks
from ..quantized.groups import Groups
from ..quantized.state import find_places
from ..quantized.storage import Leaf
from ..quantized.tensor import QuantizedTensor, has_codes

aten = torch.ops.aten

SMALL = 2**16  # elements: a copy of so few costs nothing
MOST_UNPACKINGS = 2  # a weight that eager code keeps reading stays as it is
NO_MEMORY = "halftile.torch: a frozen weight has no values in memory to share; clone() it"

# Held while a model is traced, and while weights are packed or unpacked.
lock = threading.RLock()


class Arrangement(NamedTuple):
    """How a kernel takes a weight: with its axes in an order, and then in a shape."""

    order: tuple[int, ...]
    shape: tuple[int, ...]

    def apply(self, values: Tensor) -> Tensor:
        if values.ndim == len(self.shape) == 2 and self.order == (0, 1):
            return values
        return values.t() if len(self.shape) == 2 else values.permute(self.order).view(self.shape)


@dataclass(eq=False)
class Pack:
    """Weights that lie one below another."""

    packed: Packed
    stores: tuple[Store, ...]
    arrangements: tuple[Arrangement, ...]
    options: dict[str, Any]

    @property
    def members(self) -> list[tuple[Store, Arrangement]]:
        return [*zip(self.stores, self.arrangements)]

    def _part(self, whole: Tensor, store: Store, axis: int) -> Tensor:
        sizes = [each.shape[0] for each in self.arrangements]
        return whole.split(sizes, axis)[self.stores.index(store)]

    def multiply(self, x: Tensor, store: Store) -> Tensor:
        """By one of its weights, in float32."""
        math = self.options["math"]
        return self._part(
            _products.linear(x, self.packed, math=math, out_dtype="float32"), store, -1
        )

    def embed(self, indices: Tensor) -> Tensor:
        """For one whose `table` it is."""
        rows = _products.unpack(self.packed, rows=indices.flatten(), out_dtype=self.stores[0].dtype)
        return rows.view(*indices.shape, self.packed.shape[1])

    def values_of(self, stores: Sequence[Store]) -> list[Tensor]:
        is_coded = self.stores[0].outline is not None
        dtype = torch.float32 if is_coded else self.stores[0].dtype
        whole = _products.unpack(self.packed, out=torch.empty(self.packed.shape, dtype=dtype))
        found = []
        for store, arrangement in self.members:
            if store in stores:
                values = torch.empty(store.shape, dtype=dtype)
                arrangement.apply(values).copy_(self._part(whole, store, 0))
                outline = store.outline
                found.append(
                    QuantizedTensor(outline.encode(values), store.dtype) if outline else values
                )
        return found


@dataclass(eq=False)
class Store:
    """What a weight and its aliases share."""

    held: Tensor | Pack
    shape: torch.Size
    dtype: torch.dtype
    on_change: list[Callable[[], None]] = field(default_factory=list)
    outline: Leaf | None = None  # of packed codes: all but themselves
    is_shared: bool = False  # something needs its values as they are
    unpackings: int = 0

    def values(self) -> Tensor:
        """Its own, or a copy."""
        held = self.held
        return held.values_of([self])[0] if isinstance(held, Pack) else held

    def unpacked(self) -> Tensor:
        """Its own values, which it holds from now on."""
        if isinstance(held := self.held, Tensor):
            return held
        with lock, torch.inference_mode(False):
            if isinstance(pack := self.held, Pack):
                for store, values in zip(pack.stores, pack.values_of(pack.stores)):
                    store.held, store.outline = values, None
                    store.unpackings += 1
                self.announce_change()
            return self.values()

    def announce_change(self) -> None:
        for forget in self.on_change:
            forget()

    @property
    def codes(self) -> Any:
        """Its quantized storage, or the outline of that. None for plain values."""
        return self.outline or (self.held.stored if has_codes(self.held) else None)

    @property
    def table(self) -> Pack | None:
        """Its pack, if that has just its rows."""
        held, as_it_is = self.held, Arrangement((0, 1), tuple(self.shape))
        return held if isinstance(held, Pack) and held.members == [(self, as_it_is)] else None

    @property
    def has_integers(self) -> bool:
        return self.codes is not None and isinstance(self.codes.first, Groups)

    @property
    def may_be_packed(self) -> bool:
        return not self.is_shared and self.unpackings < MOST_UNPACKINGS and 0 not in self.shape


def operand_of(values: Tensor) -> Any:
    """As halftile's products take it."""
    if not isinstance(values, QuantizedTensor):
        return values
    stored = values.stored
    return stored.operand if has_codes(values) and isinstance(stored, Leaf) else values.dequantize()


@builtin
def page_out(tensor: Tensor) -> None:
    """Lets the system take back the memory of a tensor that is mapped from a file.

    The file stays mapped while any weight in it lives, and so would be held beside the packs.
    """


def _joined(parts: list[Tensor]) -> Any:
    """The operand that has all their rows. None if their scales do not allow one."""
    leaves: list[Any] = [part.stored if has_codes(part) else None for part in parts]
    first = leaves[0]
    if not any(leaves):
        return torch.cat(parts) if len(parts) > 1 else parts[0]
    if not all(isinstance(leaf, Leaf) and leaf.operand is not None for leaf in leaves):
        return None
    if len(parts) == 1:
        return first.operand

    def outline(leaf: Leaf) -> object:
        return type(leaf), leaf.form, [(name, t.dtype) for name, t in leaf.tensors.items()]

    if any(outline(leaf) != outline(first) for leaf in leaves) or "tensor_scale" in first.tensors:
        return None
    if isinstance(first, Blocks) and any(leaf.shape[0] % first.block[0] for leaf in leaves):
        return None
    tensors: Any = {
        name: torch.cat([each.tensors[name] for each in leaves]) for name in first.tensors
    }
    return replace(first, **tensors).operand


def pack(
    stores: Sequence[Store], arrangements: Sequence[Arrangement], **options: Any
) -> Packed | None:
    """The pack of just these. If they have none, they give their values to a new one."""
    stores, arrangements = tuple(stores), tuple(arrangements)
    held = stores[0].held
    if isinstance(held, Pack) and (held.members, held.options) == (
        [*zip(stores, arrangements)],
        options,
    ):
        return held.packed
    is_taken = any(isinstance(store.held, Pack) for store in stores)
    if (is_taken and len(stores) > 1) or len(set(stores)) < len(stores):
        return None
    parts = [each.apply(store.unpacked()) for store, each in zip(stores, arrangements)]
    if not all(store.may_be_packed for store in stores) or len({part.dtype for part in parts}) > 1:
        return None
    if (operand := _joined(parts)) is None:
        return None
    made = Pack(_products.pack(operand, **options), stores, arrangements, options)
    for part in parts:
        for tensor in part.stored.tensors.values() if has_codes(part) else [part]:  # type: ignore[union-attr]
            page_out(tensor)
    for store in stores:
        if (codes := store.codes) is not None:
            store.outline = replace(codes, codes=codes.codes.to("meta"))
        store.held = made
    return made.packed


def _is_asked_by_peft() -> bool:
    homes = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    return any(home.startswith("peft.") for home in islice(homes, 5))


def _refuse(change: str) -> NoReturn:
    raise RuntimeError(
        f"halftile.torch: a frozen model's weights cannot {change}; do that before freeze()"
    )


class FrozenWeight(Tensor):
    store: Store

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, store: Store, like: Tensor) -> FrozenWeight:
        place = dict(strides=like.stride(), storage_offset=like.storage_offset())
        self = new_wrapper(cls, like.shape, NO_MEMORY, dtype=like.dtype, device="cpu", **place)
        self.store = store
        return self

    @property
    def quantized(self) -> Tensor | None:
        return None if self.store.codes is None else self.store.values()

    def _copy(self) -> Tensor:
        """What a pickle or a copy of the model gets. That freezes itself anew."""
        values = self.store.values()
        return Parameter(values, False) if isinstance(self, Parameter) else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._copy().__deepcopy__({})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenWeight(shape={tuple(self.shape)}, dtype={self.dtype})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        """`model.to` sets it even where nothing changes."""
        if getattr(new, "store", None) is self.store:
            return
        if thread.caller is None or (new.shape, new.dtype) != (self.shape, self.dtype):
            _refuse("change, nor move to another type or device")
        self.store.unpacked()
        self.store.held = new.detach()
        self.store.announce_change()

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        # PEFT sets it whenever it switches adapters, even for inference.
        if wanted and not _is_asked_by_peft():
            _refuse("be trained")

    def requires_grad_(self, mode: bool = True) -> FrozenWeight:
        self.requires_grad = mode
        return self

    # PyTorch's own versions of these would use memory that this tensor does not have.
    def numpy(self, *, force: bool = False) -> Any:
        values = self.store.values().numpy(force=force)
        values.flags.writeable = False
        return values

    def tolist(self) -> list[Any]:
        return self.store.values().tolist()

    def data_ptr(self) -> int:
        """Tools compare these to find tied weights."""
        return id(self.store)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise BufferError(NO_MEMORY)

    def share_memory_(self) -> FrozenWeight:
        """Nothing can write to it, so a copy is as good."""
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: object, args: Sequence[Any], kwargs: Any = None
    ) -> Any:
        kwargs, is_own_call = kwargs or {}, thread.caller is not None
        if operator.is_view and torch.is_inference_mode_enabled() != args[0].is_inference():
            with torch.inference_mode(args[0].is_inference()):  # a view's mode is its base's
                return cls.__torch_dispatch__(operator, types, args, kwargs)
        if operator in (aten.detach.default, aten.alias.default):
            return FrozenWeight(args[0].store, args[0])
        written: list[FrozenWeight] = []
        map_tensors_in(FrozenWeight, written.append, written_arguments(operator, args, kwargs))
        if written and not is_own_call:
            _refuse("change")

        def values_of(weight: FrozenWeight) -> Tensor:
            return weight.store.unpacked() if is_own_call else weight.store.values()

        def frozen_view(view: Tensor) -> Tensor:
            if view is values[0]:
                return args[0]
            if operator.__name__.startswith("to.") and view.dtype is not args[0].dtype:
                return view
            return FrozenWeight(Store(view, view.shape, view.dtype, args[0].store.on_change), view)

        values, options = map_tensors_in(FrozenWeight, values_of, (args, kwargs))
        result = operator(*values, **options)
        for weight in written:
            weight.store.announce_change()
        is_view = operator.is_view and type(args[0]) is FrozenWeight
        return map_tensors_in(Tensor, frozen_view, result) if is_view else result


def freeze_weights(model: nn.Module, modules: set[nn.Module], forget: Callable[[], None]) -> None:
    """The modules' parameters and norms' statistics. `forget` drops what relies on them."""
    for places in find_places(model).values():
        tensor = getattr(*places[0])
        if not all(module in modules and _is_weight(module, name) for module, name in places):
            continue
        if type(tensor) is not FrozenWeight:
            if not (isinstance(tensor, QuantizedTensor) or is_plain(tensor)):
                continue
            tensor = _frozen(tensor, places)
        # A tied head of plain values gains nothing from packing, and its embeddings would lose.
        is_tied = len({type(module) for module, _ in places}) > 1
        tensor.store.is_shared |= is_tied and tensor.store.codes is None
        tensor.store.on_change.append(forget)


@torch.inference_mode(False)
def _frozen(tensor: Tensor, places: list[tuple[nn.Module, str]]) -> Any:
    """The same object if PyTorch allows, so that an optimizer that has it cannot write to it."""
    tensor.grad, values = None, tensor.data
    if type(values) is Tensor and (values.numel() <= SMALL or values.is_inference()):
        values = values.clone()  # cuts it off from any alias, as packing does the others
    frozen: Any = FrozenWeight(Store(values, values.shape, values.dtype), values)
    if isinstance(tensor, Parameter):
        frozen = Parameter(frozen, False)
    if type(tensor) in (Tensor, Parameter):
        vars(frozen).update(vars(tensor))
    try:
        torch.utils.swap_tensors(tensor, frozen)
        return tensor
    except RuntimeError:  # something has a view of it, or a weak reference
        for place in places:
            setattr(*place, frozen)
        return frozen


def _is_weight(module: nn.Module, name: str) -> bool:
    """A model may write to its other buffers, so they are read at each call."""
    tensor = getattr(module, name)
    is_statistic = name in ("running_mean", "running_var") and tensor.dtype in FLOAT_TYPES
    return isinstance(tensor, Parameter) or is_statistic
