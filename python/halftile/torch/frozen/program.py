"""Writes a graph as one Python function, without loops or branches but for its guards.

Kernels write into a few buffers, which layers take in turn and calls hand on. So all layers use the
same views of them, and a call makes each view once.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from ... import _attention
from ..._builtin import builtin
from .._private import storage_key
from ..fusion.cache import extend
from ..tracing import views
from ..tracing.arguments import Arguments, order_of
from ..tracing.graph import Graph, Node, Shape, current, is_tensor
from ..tracing.kinds import is_pointwise
from ..tracing.layers import KERNELS
from ..tracing.sizes import are_same, multiply, product, size_of, value_of

MISS = object()  # what a program gives for a call that it does not stand for

SIGNS: dict[object, str] = {
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
    operator.add: "+",
    multiply: "*",
}
# Any other operator's result is taken to share the memory of its operands.
ALLOCATING = {"cat", "softmax", "mean", "sum", "embedding", "group_norm", "batch_norm", "extend"}
ALLOCATING |= {
    "max_pool2d",
    "avg_pool2d",
    "index_select",
    "written_copy",
    "to",
    "unpadded",
    "attend_unpadded",
    "padded",
}


@builtin
def describe(tensor: Tensor) -> object:
    """What halftile's calls take in its place, and read faster. It must keep its memory."""


def _buffer(storages: list[Any], slot: int, shape: Shape, dtype: torch.dtype) -> Tensor:
    """A storage that is too small is replaced. Any views of it live on."""
    if storages[slot].nbytes() < (size := prod(shape) * dtype.itemsize):
        storages[slot] = torch.UntypedStorage(size)
    return torch.empty(0, dtype=dtype).set_(storages[slot], 0, shape)  # type: ignore[call-overload]


def _laid_out(x: Tensor, order: tuple[int, ...]) -> Tensor:
    return x.permute(order).contiguous().permute(views.inverse(order))


def _is_number(node: Node) -> bool:
    return node.dtype is None and type(node.value) in (int, float, bool)


def _owners(nodes: list[Node]) -> dict[Node, frozenset[Node]]:
    """For each node, those whose memory it may share."""
    owners: dict[Node, frozenset[Node]] = {}
    for node in nodes:
        if _is_number(node):
            owners[node] = frozenset()
        elif node.op in KERNELS or node.name in ALLOCATING or is_pointwise(node.name):
            owners[node] = frozenset([node])
        else:
            owners[node] = frozenset([node]).union(*map(owners.__getitem__, node.inputs))
    return owners


def _only_splits(old: Shape, new: Shape) -> bool:
    """Whether reshaping merges no axes, and so is a view whatever the strides."""
    rest = [size for size in new if size != 1]
    for size in (size for size in old if size != 1):
        counts = (n for n in range(1, len(rest) + 1) if are_same(product(rest[:n]), size))
        if (taken := next(counts, None)) is None:
            return False
        del rest[:taken]
    return True


class Writer:
    def __init__(self, graph: Graph, arguments: Arguments) -> None:
        for node in graph.nodes():
            if node.op in KERNELS:  # so that its sizes are known before it
                node.set_arguments(node.args, node.options | {"out": node.shape})
        self.graph, self.arguments, self.nodes = graph, arguments, graph.nodes()
        self.lines: list[str] = []
        self.text_of: dict[Node, str] = {}
        self.owners = _owners(self.nodes)
        results = [result for result in graph.results if type(result) is Node]
        self.kept = frozenset(results).union(*map(self.owners.__getitem__, results))
        self.extended = {node.args[0] for node in self.nodes if node.op is extend}
        self.slot_of: dict[Node, int] = {}
        self.free: list[int] = []
        self.most_bytes: list[int] = []  # that each slot has held
        self.shared: dict[str, str] = {}  # the variable for each view of a slot
        self.order_of: dict[str, tuple[int, ...] | None] = {}  # of its axes in memory, if dense

    def text(self, value: Any) -> str:
        value = current(value)
        kind = type(value)
        if kind is Node:
            return self.text_of[value]
        if kind in (int, bool, str) or value is None:
            return repr(value)
        if kind is tuple or kind is list:
            items = "".join(f"{self.text(item)}, " for item in value)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is slice:
            return f"slice{self.text((value.start, value.stop, value.step))}"
        return self.arguments.name(value)

    def _operand(self, value: Any) -> str:
        """For a kernel."""
        text = self.text(value)
        if is_tensor(value) and value.op is None and type(value.value) is Tensor:
            return self.arguments.name(describe(value.value))
        return self._share(f"describe({text})", None) if text in self.order_of else text

    def _call(self, node: Node, **more: str) -> str:
        text = self._operand if node.op in KERNELS or node.op is extend else self.text
        args = [*map(text, node.args)]
        options = {name: text(value) for name, value in node.options.items()} | more
        args += [f"{name}={value}" for name, value in options.items()]
        return f"{self.arguments.name(node.op)}({', '.join(args)})"

    def _assign(self, expression: str) -> str:
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return f"v{len(self.lines) - 1}"

    def _share(self, expression: str, order: tuple[int, ...] | None) -> str:
        if expression not in self.shared:
            self.shared[expression] = self._assign(expression)
            self.order_of[self.shared[expression]] = order
        return self.shared[expression]

    def _take_slot(self, node: Node) -> int:
        """The free one nearest in size; of equals, the last freed, which is in the cache."""
        size = value_of(product(node.shape)) * node.dtype.itemsize
        if not self.free:
            self.free.append(len(self.most_bytes))
            self.most_bytes.append(size)
        slot = min(reversed(self.free), key=lambda slot: abs(self.most_bytes[slot] - size))
        self.free.remove(slot)
        self.slot_of[node], self.most_bytes[slot] = slot, max(size, self.most_bytes[slot])
        return slot

    def _kernel(self, node: Node) -> str:
        if node in self.kept:
            return self._assign(self._call(node, out="None", out_dtype=self.text(node.dtype)))
        order = tuple(range(node.rank))
        if node.op is _attention.attention and node.rank > 2:  # the heads of a token lie together
            order = *order[:-3], order[-2], order[-3], order[-1]
        shape, slot = tuple(node.shape[axis] for axis in order), self._take_slot(node)
        buffer = f"buffer(storages, {slot}, {self.text(shape)}, {self.text(node.dtype)})"
        out = self._share(buffer, tuple(range(node.rank)))
        if order != self.order_of[out]:
            out = self._share(f"{out}.permute({order})", order)
        self.lines.append(self._call(node, out=self._share(f"describe({out})", None)))
        return out

    def _view_of_slot(self, node: Node) -> str | None:
        if (
            node.op not in (*views.TRUE_VIEWS, Tensor.reshape)
            or self.text(node.args[0]) not in self.order_of
        ):
            return None
        order = self.order_of[self.text(node.args[0])]
        if node.op is Tensor.permute and order is not None:
            return self._share(self._call(node), tuple(order[axis] for axis in node.args[1]))
        if node.op is Tensor.reshape and order == tuple(range(node.args[0].rank)):
            return self._share(self._call(node), tuple(range(node.rank)))
        if node.op is Tensor.reshape and not _only_splits(node.args[0].shape, node.shape):
            return None
        return self._share(self._call(node), None)

    def _write(self, node: Node) -> None:
        if node.op is None:
            text = self.arguments.name(node.value) if node.is_constant else node.name
        elif node.op is size_of and (x := current(node.args[0])).op is None and not x.is_constant:
            text = f"{x.name}_{node.args[1]}"
        elif node.op in KERNELS:
            text = self._kernel(node)
        elif node.op in SIGNS:
            text = f"({f' {SIGNS[node.op]} '.join(map(self.text, node.args))})"
        else:
            text = self._view_of_slot(node) or self._assign(self._call(node))
        self.text_of[node] = text

    def write_body(self) -> None:
        last_use: dict[Node, int] = {}
        for index, node in enumerate(self.nodes):
            for operand in node.inputs:
                last_use.update(dict.fromkeys((operand, *self.owners[operand]), index))
        ending: dict[int, list[Node]] = {}
        for node, index in last_use.items():
            ending.setdefault(index, []).append(node)
        guards = set(self.graph.guards)
        for index, node in enumerate(self.nodes):
            self._write(node)
            if node in guards:
                self.lines.append(f"if not {self.text_of[node]}: return MISS")
            for done in ending.get(index, ()):
                text = self.text_of[done]
                if done in self.slot_of:
                    self.free.append(self.slot_of[done])
                elif done.op and done.dtype and done not in self.kept and text not in self.order_of:
                    self.lines.append(f"del {text}")

    def write_results(self) -> None:
        """Each has PyTorch's layout, and shares memory only with what it did in the trace."""
        live = {node: storage_key(tensor) for node, tensor in self.arguments.tracer.live.items()}
        storages: dict[Node, Any] = self.arguments.storages | live
        for index, (node, result) in enumerate(zip(self.graph.results, self.arguments.results)):
            text = self.text(node)
            if result.storage is not None:
                if any(
                    (owner.is_constant and owner.dtype)
                    or storages.setdefault(owner, result.storage) != result.storage
                    for owner in self.owners[node]
                ):
                    text += ".clone()"
                if result.order and not any(owner.op is extend for owner in self.owners[node]):
                    is_plain = result.order == tuple(range(node.rank))
                    text = (
                        f"{text}.contiguous()" if is_plain else f"laid_out({text}, {result.order})"
                    )
            self.lines.append(f"result{index} = {text}")

    def checks(self, node: Node) -> list[str]:
        """For a tensor that comes from outside."""
        name = node.name
        if node not in self.arguments.tracer.touched:
            return [f"if not isinstance({name}, Tensor): return MISS"]
        order = None if node in self.extended else self.arguments.orders.get(node)
        return [
            f"if type({name}) not in PLAIN or {name}.dtype is not {self.text(node.dtype)} "
            f"or not {name}.is_cpu or (has_gradients and {name}.requires_grad): return MISS",
            f"[{', '.join(f'{name}_{axis}' for axis in range(node.rank))}] = {name}.shape",
            *[f"if order_of({name}) != {order}: return MISS"] * (order is not None),
        ]


def write_program(graph: Graph, arguments: Arguments) -> tuple[Callable[..., Any], int]:
    """A function of `(args, kwargs, storages, has_gradients)`, and the storages that it needs."""
    writer = Writer(graph, arguments)
    writer.write_body()
    writer.write_results()
    live, lines = arguments.tracer.live, []
    for check in *arguments.checks, *live:
        lines += writer.checks(check) if isinstance(check, Node) else [check]
    lines += writer.lines + arguments.ending
    names: dict[str, Any] = arguments.names | {node.name: tensor for node, tensor in live.items()}
    names |= dict(MISS=MISS, PLAIN=(Tensor, nn.Parameter), buffer=_buffer, laid_out=_laid_out)
    names |= dict(describe=describe, order_of=order_of)
    source = "\n ".join(["def program(args, kwargs, storages, has_gradients):", *lines])
    exec(compile(source, "<halftile program>", "exec"), names)
    return names.pop("program"), len(writer.most_bytes)
