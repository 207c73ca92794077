"""Norms that a model spells out. Their weights and biases are epilogues."""

from __future__ import annotations

from typing import Any, cast

from torch import Tensor

from ... import _elementwise
from ..tracing import views
from ..tracing.graph import Node, is_tensor
from ..tracing.layers import kernel, suits_kernels
from .match import either_way, is_call, scalar, uncast


def _is_power(node: Any, exponent: float) -> bool:
    return is_call(node, "pow") and is_tensor(node.args[0]) and scalar(node.args[1]) == exponent


def _divided(node: Node) -> tuple[Any, Any] | None:
    """`(x, y)`, if it is `x / sqrt(y)`."""
    for x, factor in either_way(node, "mul"):
        if is_call(factor := uncast(factor), "rsqrt") or _is_power(factor, -0.5):
            return x, factor.args[0]
    if is_call(node, "div") and is_call(root := uncast(node.args[1]), "sqrt"):
        return node.args[0], root.args[0]
    return None


def _mean(node: Any) -> tuple[Node, int] | None:
    node = uncast(node)
    is_mean = type(node) is Node and node.op is Tensor.mean and len(node.args[1]) == 1
    return (uncast(node.args[0]), node.args[1][0]) if is_mean else None


def _squared(node: Node) -> Any:
    is_product = is_call(node, "mul") and node.args[0] is node.args[1]
    is_square = is_product or is_call(node, "square") or _is_power(node, 2)
    return uncast(node.args[0]) if is_square else None


def find_norm(node: Node) -> Node | None:
    if (parts := _divided(node)) is None or not suits_kernels(node, parts[0]):
        return None
    x = uncast(parts[0])
    for variance, addend in either_way(uncast(parts[1]), "add"):
        eps, mean = scalar(addend), _mean(variance)
        if type(eps) is not float or eps < 0 or mean is None or _squared(mean[0]) is not x:
            continue
        axis, op = mean[1], cast(Any, _elementwise.rms_norm)
        if is_call(x, "sub") and _mean(x.args[1]) == (uncast(x.args[0]), axis):
            x, op = uncast(x.args[0]), _elementwise.layer_norm
        order = [*range(axis), *range(axis + 1, x.rank), axis]
        rows = views.permute(x, order)
        terms = [None] * (1 if op is _elementwise.rms_norm else 2)
        norm = kernel(op, rows, *terms, dtype=node.dtype, shape=rows.shape, eps=eps)
        return views.permute(norm, views.inverse(order))
    return None
