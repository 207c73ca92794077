"""Rotary position embeddings, on halves or on interleaved pairs, of all channels or the first."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _elementwise
from ..tracing import views
from ..tracing.graph import Graph, Node, is_tensor
from ..tracing.layers import kernel, suits_kernels
from ..tracing.sizes import are_same_shape
from .match import either_way, is_call, uncast


class Channels(NamedTuple):
    """A slice of the last axis."""

    base: Node
    start: Any
    step: Any
    count: Any


def _channels(node: Node) -> Channels:
    node = uncast(node)
    last, count = node.rank - 1, node.shape[-1]
    if node.op is Tensor.narrow and node.args[1] == last:
        base, start, step, _ = _channels(node.args[0])
        return Channels(base, start + node.args[2] * step, step, count)
    if node.op is views.sliced and node.args[1] == last and type(count) is int:
        base, start, step, whole = _channels(node.args[0])
        first, _, stride = slice(*node.args[2:]).indices(whole)
        return Channels(base, start + first * step, step * stride, count)
    if node.op is Tensor.select and node.args[1:] in ((last + 1, 0), (last + 1, 1)):
        pairs = node.args[0]
        if pairs.op is Tensor.reshape and pairs.shape[-1] == 2 and type(count) is int:
            base, start, step, _ = _channels(views.reshape(pairs, (*node.shape[:-1], 2 * count)))
            return Channels(base, start + node.args[2] * step, 2 * step, count)
    return Channels(node, 0, 1, count)


def _woven(node: Any) -> tuple[Node, Node, bool] | None:
    """`(a, b, interleaved)`, if it joins those along the channels."""
    if not is_tensor(node := uncast(node)):
        return None
    is_interleaved = node.op is Tensor.reshape
    joined = node.args[0] if is_interleaved else node
    if joined.op is not torch.cat or len(joined.args[0]) != 2 or joined.args[1] != joined.rank - 1:
        return None
    a, b = joined.args[0]
    if not is_interleaved:
        return a, b, False
    if a.shape[-1] != 1 or b.shape[-1] != 1 or not are_same_shape(a.shape[:-2], node.shape[:-1]):
        return None
    return views.reshape(a, a.shape[:-1]), views.reshape(b, b.shape[:-1]), True


def _paired(a: Node, b: Node, interleaved: bool) -> Channels | None:
    """The channels whose pairs have these as their first and second members."""
    base, start, step, count = first = _channels(a)
    if type(count) is not int or step != 1 + interleaved:
        return None
    second = first._replace(start=start + (1 if interleaved else count))
    return Channels(base, start, 1, 2 * count) if _channels(b) == second else None


def _rope(node: Node, x: Channels, cos: Node, sin: Node, interleaved: bool) -> Node | None:
    turned = views.cut(x.base, -1, x.start, x.start + x.count)
    if not (suits_kernels(node, turned, cos, sin) and are_same_shape(turned.shape, node.shape)):
        return None
    if min(turned.rank, cos.rank) < 2 or not are_same_shape(cos.shape, sin.shape):
        return None
    operands, options = (turned, cos, sin), {"interleaved": interleaved}
    return kernel(_elementwise.rope, *operands, dtype=node.dtype, shape=node.shape, **options)


def _factors(node: Any) -> Iterator[tuple[Node, Node]]:
    pairs = either_way(uncast(node), "mul")
    return (pair for pair in pairs if all(is_tensor(x) and x.rank for x in pair))


def _by_members(node: Node) -> Node | None:
    """`a * cos - b * sin` beside `b * cos + a * sin`."""
    if (parts := _woven(node)) is None or not is_call(first := uncast(parts[0]), "sub"):
        return None
    terms = [{*_factors(term)} for pair in either_way(uncast(parts[1]), "add") for term in pair]
    for a, cos in _factors(first.args[0]):
        for b, sin in _factors(first.args[1]):
            x = _paired(a, b, parts[2])
            if x and any(
                (b, cos) in each and (a, sin) in other
                for each, other in zip(terms[::2], terms[1::2])
            ):
                return _rope(node, x, cos, sin, parts[2]) if cos.shape[-1] == x.count // 2 else None
    return None


def _by_whole_rows(graph: Graph, node: Node) -> Node | None:
    """`x * cos + (-b, a) * sin`. A guard checks that a pair's two channels have one angle."""
    for straight, crossed in either_way(node, "add"):
        for rotated, sin in _factors(crossed):
            if (parts := _woven(rotated)) is None or not is_call(minus := uncast(parts[0]), "neg"):
                continue
            interleaved, x = parts[2], _paired(parts[1], minus.args[0], parts[2])
            cos = next((b for a, b in _factors(straight) if _channels(a) == x), None)
            if x is None or cos is None or not cos.shape[-1] == sin.shape[-1] == x.count:
                continue
            half = x.count // 2
            cuts = ((0, None, 2), (1, None, 2)) if interleaved else ((0, half), (half, None))
            tables = [[views.cut(table, -1, *cut) for cut in cuts] for table in (cos, sin)]
            if (rope := _rope(node, x, tables[0][0], tables[1][0], interleaved)) is not None:
                graph.guards += [Node(torch.equal, *members, value=True) for members in tables]
                graph.is_speculative = True
            return rope
    return None


def _with_the_rest(node: Node) -> Node | None:
    """The kernel copies the channels that it does not turn."""
    if (
        (parts := _woven(node)) is None
        or parts[2]
        or (rope := parts[0]).op is not _elementwise.rope
    ):
        return None
    base, start, step, count = _channels(rope.args[0])
    rest = _channels(parts[1])
    if type(rest.count) is not int or step != 1 or rest[:3] != (base, start + count, 1):
        return None
    whole = Channels(base, start, 1, count + rest.count)
    return _rope(node, whole, *rope.args[1:], rope.options["interleaved"])  # type: ignore[call-arg]


def find_rope(graph: Graph, may_speculate: bool, node: Node) -> Node | None:
    if node.name == "add":
        return _by_whole_rows(graph, node) if may_speculate else None
    is_join = node.op in (torch.cat, Tensor.reshape)
    return (_by_members(node) or _with_the_rest(node)) if is_join else None
