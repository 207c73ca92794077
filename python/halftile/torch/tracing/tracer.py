"""Runs a module's Python, and records the operators that it calls."""

from __future__ import annotations

import gc
import operator
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ... import _products
from .._dispatch import MARK
from .._private import is_mutating, storage_key, without_overrides
from .._routes import PLAIN_CLASSES
from ..frozen.weights import FrozenWeight, Pack
from . import kinds, views
from .graph import Graph, Node, Source, Untraceable, constant, is_tensor, key_of, map_nested
from .kinds import ALIASES, CASTS, FIXED, READERS, SAME_SHAPE, WRITERS, is_pointwise
from .layers import as_weight
from .operators import FORMS, pointwise
from .sizes import SYMBOLS, KeptSymbol, as_symbol, pin, product, size_of, unify, value_of
from .watch import CONSTANTS, Watch

# It would reach the mode as one operator. This copy shows its layers and its attention.
OPENED = without_overrides(functional.multi_head_attention_forward)


class Binding(NamedTuple):
    tensor: weakref.ref[Tensor]
    node: Node
    time: int
    is_own: bool  # made by the call
    place: tuple[weakref.ref[Tensor], Any] | None = None  # a tensor and the index that it came from


def written_copy(write: Callable[..., object], x: Tensor, *args: Any, **options: Any) -> Tensor:
    copy = x.clone()
    write(copy, *args, **options)
    return copy


def under_autocast(dtype: torch.dtype, op: Any, *args: Any, **options: Any) -> Any:
    with torch.autocast("cpu", dtype):
        return op(*args, **options)


def _flat(index: Any) -> tuple[Any, ...]:
    parts = index if type(index) is tuple else (index,)
    return tuple(
        x for part in parts for x in ((part.start, part.stop) if type(part) is slice else (part,))
    )


class Tracer(TorchFunctionMode):
    def __init__(self, graph: Graph, watch: Watch, module: nn.Module, has_gradients: bool) -> None:
        self.graph, self.watch, self.has_gradients = graph, watch, has_gradients
        self.bindings: dict[int, Binding] = {}
        self.live: dict[Node, Tensor] = {}  # the model's tensors that may change between calls
        self.touched: set[Node] = set()
        self.modules: tuple[nn.Module, ...] = (module,)
        self.called: set[nn.Module] = set()
        self._clock = count()
        self._writes: dict[int, int] = {}  # the time of the last, for each storage
        self._outside = weakref.WeakValueDictionary[int, Any]()  # storages that were there before
        self._recorded: dict[Any, Any] = {}

    def call_module(
        self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        if vars(module)[MARK].math is None:
            raise Untraceable("a module in it is skipped")
        if module.training:
            raise Untraceable("a module in it is training")
        outer, self.modules = self.modules, (*self.modules, module)
        self.called.add(module)
        try:
            return call(module, *args, **kwargs)
        finally:
            self.modules = outer

    def add_input(self, tensor: Tensor, name: str) -> Node:
        if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu:
            raise Untraceable(f"it uses a {type(tensor).__name__} on {tensor.device}")
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise Untraceable("it uses a sparse or nested tensor")
        node = Node(None, dtype=tensor.dtype, name=name, least_source=Source.ARGUMENTS)
        self._read_shape(node, tensor)
        self._bind(tensor, node, is_own=False)
        return node

    def _bind(self, tensor: Tensor, node: Node, is_own: bool = True, place: Any = None) -> None:
        old = self.bindings.get(id(tensor))
        if old is not None and old.tensor() is tensor:
            is_own, place = old.is_own, old.place
        elif not is_own and type(tensor) in PLAIN_CLASSES:
            self._outside[storage_key(tensor)] = tensor.untyped_storage()
        self.bindings[id(tensor)] = Binding(
            weakref.ref(tensor), node, next(self._clock), is_own, place
        )

    def _read_shape(self, node: Node, tensor: Tensor) -> None:
        sizes = enumerate(tensor.shape)
        varying = (Node(size_of, node, axis, value=size) for axis, size in sizes)
        node.sizes = tuple(tensor.shape if node.is_constant else varying)

    def node_of(self, value: Any) -> Any:
        if type(value) in SYMBOLS:
            return value.size
        if type(value) is KeptSymbol:
            return value.size.value
        if not isinstance(value, Tensor):
            if not isinstance(value, CONSTANTS):
                raise Untraceable(f"it gives a {type(value).__name__} to an operator")
            return value
        binding = self.bindings.get(id(value))
        if binding is None or binding.tensor() is not value:
            return self._from_model(value)
        may_be_stale = self._writes and binding.is_own and type(value) is Tensor
        if may_be_stale and self._writes.get(storage_key(value), -1) > binding.time:
            raise Untraceable("it writes to a tensor through a view")
        if self.has_gradients and not binding.is_own and value.requires_grad:
            raise Untraceable("it has a tensor that requires a gradient")
        self.touched.add(binding.node)
        return binding.node

    def _from_model(self, tensor: Tensor) -> Node:
        if not self.watch.has(tensor):
            raise Untraceable("it uses a tensor that no operator of PyTorch's made")
        if type(tensor) is FrozenWeight:
            self._bind(tensor, node := constant(tensor), is_own=False)
            return node
        node = self.add_input(tensor, f"live{len(self.live)}")
        self.live[node] = tensor
        for size in node.shape:
            pin(self.graph, size)
        return self.node_of(tensor)

    def has_leaked(self) -> bool:
        """Once the results are gone, whether something still holds what the trace made."""
        tensors: Any = (binding.tensor for binding in self.bindings.values() if binding.is_own)
        return any(made() is not None for made in (*tensors, *self.graph.symbols))

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        profiler, was_collecting = sys.getprofile(), gc.isenabled()
        try:
            gc.disable()  # the Python that a collection runs would pass for the call's
            with self:
                sys.setprofile(self.watch.follow)
                return forward(*args, **kwargs)
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if was_collecting:
                gc.enable()
            if not (profiler is None or callable(profiler)):  # cProfile's
                profiler.enable()

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is functional.multi_head_attention_forward:
            with self:
                return OPENED(*args, **kwargs or {})
        try:
            sys.setprofile(None)
            return self._call(op, args, kwargs or {})
        except Exception as error:  # if the model caught it, no guard would say when it comes
            raise Untraceable(f"an operator raised {error!r}") from error
        finally:
            sys.setprofile(self.watch.follow)

    def _call(self, op: Any, args: Any, options: dict[str, Any]) -> Any:
        name = getattr(op, "__name__", "")
        if name == "__get__":
            return self._attribute(op, args[0])
        if name in ("size", "numel", "nelement", "__len__"):
            return self._measure(name, self.node_of(args[0]), *args[1:], **options)
        if name == "_set_grad_enabled" or op is torch.device:
            return op(*args, **options)
        if torch.is_grad_enabled():
            raise Untraceable("it turns gradients on")
        if kinds.draws_random_numbers(name, args, options):
            raise Untraceable("it draws random numbers")
        if "dropout" in name:
            return args[0]
        if name.startswith("as_strided"):
            raise Untraceable("it relies on a tensor's strides")
        is_learning = options.get("training") and args[1] is not None  # a batch norm's statistics
        if options.get("out") is not None or is_mutating(op) or is_learning:
            raise Untraceable(f"it calls {name} to write to a tensor")
        if options.get("inplace") or WRITERS.fullmatch(name):
            return self._write(name, op, args, options)
        return self._record(ALIASES.get(name, name), op, args, options)

    def _attribute(self, getter: Any, tensor: Tensor) -> Any:
        name = getattr(getter.__self__, "__name__", "")
        node, result = self.node_of(tensor), getter(tensor)
        if name == "shape":
            return self._measure("size", node)
        if name in ("_version", "nbytes", "_base", "grad"):
            raise Untraceable(f"it reads a tensor's {name}")
        if isinstance(result, Tensor):
            return self._record(name, operator.attrgetter(name), (tensor,), {})
        return result

    def _measure(self, name: str, node: Node, dim: Any = None) -> Any:
        if name == "size" and dim is None:
            return torch.Size([as_symbol(self.graph, size) for size in node.shape])
        is_count = name in ("numel", "nelement")
        return as_symbol(self.graph, product(node.shape) if is_count else node.shape[dim or 0])

    def _write(self, name: str, op: Any, args: Any, options: dict[str, Any]) -> Any:
        """The tensor stands for a new node from here on, and so does one that it is a slice of.

        Any other view of that memory may not be used again.
        """
        target = args[0] if args else None
        if type(target) is not Tensor:
            raise Untraceable(f"it calls {name} on a weight or a list")
        old = self.node_of(target)
        if storage_key(target) in self._outside:
            raise Untraceable("it writes to an argument or a buffer")
        if name.startswith(("__set__", "__delete__")):
            raise Untraceable("it sets an attribute of a tensor")
        self.fix_layout(target, old)
        plain = name.rstrip("_")
        if options.get("inplace"):
            value = self._record(name, op, args, options | {"inplace": False})
        elif is_pointwise(plain) and hasattr(Tensor, plain):
            value = self._record(plain, getattr(Tensor, plain), args, options)
        elif kinds.reshapes_in_place(name):
            raise Untraceable(f"it calls {name}")
        else:
            value = self._record("", written_copy, (op, *args), options)
        new = self.node_of(value)
        if new.rank != old.rank or not torch.can_cast(new.dtype, old.dtype):
            raise Untraceable(f"its call of {name} fails")
        for sizes in zip(new.shape, old.shape):
            unify(self.graph, *sizes)
        place = self.bindings[id(target)].place
        if place and (base := place[0]()) is not None and storage_key(base) == storage_key(target):
            index = map_nested(partial(as_symbol, self.graph), place[1])
            self._write("__setitem__", Tensor.__setitem__, (base, index, value), {})
        else:
            self._writes[storage_key(target.copy_(value))] = next(self._clock)
        self._bind(target, views.convert(new, old.dtype))
        return None if name == "__setitem__" else target

    def fix_layout(self, tensor: Tensor, node: Node) -> None:
        """If it is contiguous only as some of its sizes are 1, they must be so in every call."""
        sizes = zip(node.shape, tensor.stride(), torch.empty(tensor.shape, device="meta").stride())
        for size, stride, usual in sizes if tensor.is_contiguous() and tensor.numel() else ():
            if stride != usual and type(size) is Node:
                self.graph.guards.append(Node(operator.eq, size, 1, value=True))

    def _concrete(self, value: Any) -> Any:
        if type(value) is FrozenWeight:
            self._bind(values := value.store.values(), self.node_of(value), is_own=False)
            return values
        return value.size.value if type(value) in SYMBOLS else value

    def _record(self, name: str, op: Any, args: Any, options: dict[str, Any]) -> Any:
        nodes, node_options = map_nested(self.node_of, (args, options))
        which = name if isinstance(op, operator.attrgetter) else op
        key = which, torch.is_autocast_enabled("cpu"), key_of((nodes, node_options))
        known: Any = self._recorded.get(key)
        is_new = known is None
        if is_new and name in FORMS:
            with suppress(TypeError, ValueError, IndexError, AttributeError):
                known = FORMS[name](self.graph, *nodes, **node_options)
        result = self._on_pack(known, nodes, args)
        if result is None:
            values, value_options = map_nested(self._concrete, (args, options))
            result = op(*values, **value_options)
        parts = [*result] if isinstance(result, tuple | list) else [result]
        if name in READERS or not any(isinstance(part, Tensor) for part in parts):
            return self._read(name, Node(op, *nodes, value=result, options=node_options))
        if not self._fits(known, parts):
            known = self._as_it_stands(name, op, nodes, node_options, result)
        self._recorded[key] = known
        for part, node in zip(parts, known if type(known) is list else [known]):
            if isinstance(part, Tensor):
                if not part.is_cpu or part.layout is not torch.strided or part.is_nested:
                    raise Untraceable("it makes a tensor that is sparse, nested or not on the CPU")
                self._attribute_to_module(node)
                is_view = name == "__getitem__" and not any(map(is_tensor, _flat(nodes[1])))
                self._bind(part, node, place=(weakref.ref(args[0]), nodes[1]) if is_view else None)
        return result

    def _attribute_to_module(self, node: Node) -> None:
        fresh = [node]
        while fresh:
            if not (each := fresh.pop()).modules and each.op is not None:
                each.modules = self.modules
                fresh += each.inputs

    def _on_pack(self, node: Any, nodes: Any, args: Any) -> Tensor | None:
        """A layer's result, without unpacking weights that an earlier trace has packed."""
        if type(node) is Node and node.op is torch.embedding and type(args[-1]) is FrozenWeight:
            table = args[-1].store.table
            return table.embed(args[0]) if table else None
        if type(node) is not Node or node.op is not _products.linear:
            return None
        given = {each: arg for each, arg in zip(nodes, args) if type(each) is Node} | {None: None}
        x, weight, bias = node.args
        if (found := as_weight(weight)) is None or x not in given or bias not in given:
            return None
        store, arrangement = found
        if not isinstance(pack := store.held, Pack) or (store, arrangement) not in pack.members:
            return None
        sums = pack.multiply(self._concrete(given[x]), store)
        sums = sums if bias is None else sums + self._concrete(given[bias])
        return sums.to(node.dtype).contiguous()

    @staticmethod
    def _fits(known: Any, parts: list[Any]) -> bool:
        nodes = known if type(known) is list else [known]
        return len(nodes) == len(parts) and all(
            node is None
            if not isinstance(part, Tensor)
            else is_tensor(node)
            and (node.dtype, [*map(value_of, node.shape)]) == (part.dtype, [*part.shape])
            for node, part in zip(nodes, parts)
        )

    def _as_it_stands(self, name: str, op: Any, args: Any, options: Any, result: Any) -> Any:
        is_single = isinstance(result, Tensor)
        if is_single and name in CASTS and is_tensor(args[0]):
            return views.convert(args[0], result.dtype)
        if torch.is_autocast_enabled("cpu") and not is_pointwise(name):
            op, args = under_autocast, (torch.get_autocast_dtype("cpu"), op, *args)
        if is_single and is_pointwise(name):
            node = pointwise(self.graph, op, args, options, result.dtype)
            node.name = name
            if self._fits(node, [result]):
                return node
        dtype = result.dtype if is_single else None
        node = Node(partial(op), *args, dtype=dtype, options=options, name=name)  # unlike any form
        if is_single:
            if any(each.dtype is None for each in node.inputs):  # which may be axes
                rank = Node(Tensor.dim, node, value=result.ndim)
                self.graph.guards.append(Node(operator.eq, rank, result.ndim, value=True))
            self._read_shape(node, result)
            if name in SAME_SHAPE and args and is_tensor(args[0]):
                node.sizes = args[0].sizes
            return node
        self.graph.guards.append(
            Node(operator.eq, Node(len, node, value=len(result)), len(result), value=True)
        )
        parts: list[Node | None] = []
        for index, part in enumerate(result):
            if not isinstance(part, Tensor | None):
                raise Untraceable(f"{name} gives it a {type(part).__name__}")
            parts.append(
                None if part is None else Node(operator.getitem, node, index, dtype=part.dtype)
            )
            if part is not None:
                self._read_shape(parts[-1], part)  # type: ignore[arg-type]
        return parts

    def _read(self, name: str, node: Node) -> Any:
        """A value goes from a tensor into Python."""
        if name in FIXED or not node.inputs:
            return node.value
        if name not in READERS:
            raise Untraceable(f"it calls {name} on a tensor")
        if node.is_constant:
            return node.value
        # A check for NaN is nearly always false. Other answers would need many programs.
        if node.source is Source.PRODUCTS and node.value is not False:
            raise Untraceable("it branches on the values of its activations")
        if name == "item":
            return as_symbol(self.graph, node)
        self.graph.pins += type(node.value) is not bool
        self.graph.guards.append(Node(operator.eq, node, node.value, value=True))
        return node.value
