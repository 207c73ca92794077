"""Attention that a model spells out, and work on its operands that the kernel makes needless."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _attention, _products
from ..tracing import views
from ..tracing.graph import Graph, Node, Shape, constant, is_tensor
from ..tracing.layers import attention
from ..tracing.operators import pointwise
from ..tracing.sizes import are_same, are_same_shape, compute, product, value_of
from .match import Path, either_way, is_call, is_cast, scalar, scaling

HIDING = -1e9  # a filler at or below this leaves a key no weight
ABSORBING = -1e30  # a score that is added to this is lost, as if this had been put in its place


class Scores(NamedTuple):
    """`softcap * tanh(scale * q·k / softcap) + mask`."""

    q: Node
    k: Node
    scale: Any = 1.0
    mask: Node | None = None
    softcap: float | None = None


def _in_float32(graph: Graph, op: Any, *operands: Any) -> Node:
    args = [
        views.convert(x, torch.float32) if is_tensor(x) and x.dtype is not torch.bool else x
        for x in operands
    ]
    return pointwise(graph, op, args, {}, torch.float32)


def _scaled(graph: Graph, x: Node, factor: Any) -> Scores | None:
    is_cap = is_call(x, "tanh") and x.uses == 1
    inner = _scores(graph, x.args[0] if is_cap else x)
    if inner is None or inner.softcap or type(factor) is Node or factor <= 0:
        return None
    inner = inner._replace(scale=compute(operator.mul, inner.scale, factor))
    if is_cap:
        return None if inner.mask else inner._replace(softcap=factor)
    return inner._replace(mask=inner.mask and _in_float32(graph, torch.mul, inner.mask, factor))


def _filled(graph: Graph, node: Node, x: Any, hidden: Node, filler: Any) -> Scores | None:
    filler, inner = scalar(filler), _scores(graph, x)
    if (
        inner is None
        or not isinstance(filler, int | float)
        or not are_same_shape(x.shape, node.shape)
    ):
        return None
    if not (filler <= HIDING or filler == torch.finfo(x.dtype).min):
        return None
    mask = inner.mask or constant(torch.zeros((), dtype=torch.float32))
    lowest = min(float(filler), ABSORBING)
    return inner._replace(mask=_in_float32(graph, torch.where, hidden, lowest, mask))


def _with_leading(x: Node, old: Shape, new: Shape) -> Node:
    """For a tensor whose leading axes broadcast to `old`."""
    x = views.with_rank(x, len(old) + 2)
    if all(size == 1 for size in x.shape[:-2]):
        return views.reshape(x, (1,) * len(new) + x.shape[-2:])
    return views.reshape(views.expand(x, old + x.shape[-2:]), new + x.shape[-2:])


def _keeps_matrices(node: Node) -> bool:
    return node.op is Tensor.reshape and are_same_shape(node.shape[-2:], node.args[0].shape[-2:])


def _scores(graph: Graph, node: Any) -> Scores | None:
    """Its q, k and mask have the leading axes of the node, or broadcast to them."""
    if not is_tensor(node) or node.uses != 1 or node.rank < 2:
        return None
    if node.op is _products.matmul:
        return Scores(node.args[0], views.transpose(node.args[1]))
    if is_cast(node):
        return _scores(graph, node.args[0])
    if _keeps_matrices(node) and (inner := _scores(graph, node.args[0])):
        old, new = node.args[0].shape[:-2], node.shape[:-2]
        q, k, mask = (x and _with_leading(x, old, new) for x in (inner.q, inner.k, inner.mask))
        return inner._replace(q=q, k=k, mask=mask)  # type: ignore[arg-type]
    if scaled := scaling(node):
        return _scaled(graph, *scaled)
    for x, addend in either_way(node, "add"):
        is_mask = is_tensor(addend) and addend.dtype.is_floating_point
        if (
            is_mask
            and is_tensor(x)
            and are_same_shape(x.shape, node.shape)
            and (inner := _scores(graph, x))
        ):
            is_first = inner.mask is None and addend.dtype is not torch.float64
            mask = addend if is_first else _in_float32(graph, torch.add, inner.mask or 0, addend)
            return inner._replace(mask=mask)
    if is_call(node, "masked_fill") and len(node.args) == 3:
        return _filled(graph, node, *node.args)
    if is_call(node, "where") and len(node.args) == 3 and node.args[0].dtype is torch.bool:
        condition, chosen, other = node.args
        if scalar(chosen) is not None:
            return _filled(graph, node, other, condition, chosen)
        hidden = pointwise(graph, torch.logical_not, [condition], {}, torch.bool)
        return _filled(graph, node, chosen, hidden, other)
    return None


def find_attention(graph: Graph, node: Node) -> Node | None:
    if node.op is not _products.matmul:
        return None
    weights, v = node.args
    while weights.uses == 1 and (is_cast(weights) or _keeps_matrices(weights)):
        weights = weights.args[0]
    if weights.op is not torch.softmax or weights.uses != 1 or weights.args[1] != weights.rank - 1:
        return None
    scores, leading = _scores(graph, weights.args[0]), weights.shape[:-2]
    if scores is None or not are_same(product(leading), product(node.shape[:-2])):
        return None
    if not are_same_shape(leading, node.shape[:-2]):
        v = _with_leading(v, node.shape[:-2], leading)
    q, k, v = (views.expand(x, leading + x.shape[-2:]) for x in (scores.q, scores.k, v))
    options = dict(scale=scores.scale, mask=scores.mask, softcap=scores.softcap)
    result = attention(graph, q, k, v, node.dtype, **options)
    return result and views.reshape(result, node.shape)


def _unrepeated(x: Node) -> Node | None:
    """Keys or values, before each head was repeated for its group of queries."""
    if x.op is Tensor.expand and x.rank > 2:
        once, shape = x.args[0], views.spliced(x.shape, x.rank - 3, 1, 1)
        return once if are_same_shape(once.shape, shape) else None
    if x.op is not Tensor.reshape or (repeated := x.args[0]).op is not Tensor.expand or x.rank < 3:
        return None
    once = views.spliced(repeated.shape, x.rank - 2, 1, 1)  # [..., heads, 1, keys, size]
    if not (
        repeated.rank == x.rank + 1
        and are_same_shape(repeated.args[0].shape, once)
        and are_same_shape(x.shape[:-3] + x.shape[-2:], once[:-4] + once[-2:])
    ):
        return None
    return views.reshape(repeated.args[0], views.spliced(once, x.rank - 2, 1))


def _default_scale(size: int) -> float:
    return size**-0.5


def trim_attention(node: Node) -> Node | None:
    if node.op is not _attention.attention:
        return None
    (q, k, v), scale = node.args, node.options["scale"]
    keys, values = _unrepeated(k), _unrepeated(v)
    if keys and values and are_same_shape(keys.shape[:-1], values.shape[:-1]):
        k, v = keys, values
    operands = []
    for x in q, k:
        path = Path(x)
        scaled = scaling(path.source)
        if scaled and 1e-6 < abs(value_of(scaled[1])) < 1e6:
            scale = compute(_default_scale, q.shape[-1]) if scale is None else scale
            x, scale = path.forwards(scaled[0]), compute(operator.mul, scale, scaled[1])
        operands.append(x)
    return None if (*operands, v) == node.args else node.like(*operands, v, scale=scale)
