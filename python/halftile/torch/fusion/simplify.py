"""Drops what changes nothing, and computes once what is asked for twice."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _products
from ..tracing import views
from ..tracing.graph import Graph, Node, key_of
from ..tracing.sizes import are_same_shape
from .match import is_cast, scaling

REBUILT: dict[object, Callable[..., Node]] = {
    Tensor.reshape: views.reshape,
    Tensor.permute: views.permute,
    Tensor.expand: views.expand,
    Tensor.to: views.convert,
    views.sliced: views.cut,
}


def _has_same_rows(node: Node) -> bool:
    return node.op is Tensor.reshape and are_same_shape(node.shape[-1:], node.args[0].shape[-1:])


def _shorten(node: Node) -> Any:
    if node.dtype is None:
        is_known = node.op and not node.inputs and type(node.value) in (int, float, bool)
        return node.op(*node.args) if is_known else None
    if node.op is Tensor.to and is_cast(inner := node.args[0]) and inner.dtype is torch.float32:
        return views.convert(inner.args[0], node.dtype)
    if node.op is _products.linear and not node.options and _has_same_rows(node.args[0]):
        x, *others = node.args[0].args[0], *node.args[1:]
        return views.reshape(
            node.like(x, *others, shape=x.shape[:-1] + node.shape[-1:]), node.shape
        )
    if node.op in REBUILT:
        new = REBUILT[node.op](*node.args)
        return None if (new.op, new.args) == (node.op, node.args) else new
    if node.name in ("mul", "div") and (scaled := scaling(node)) and scaled[1] == 1:
        return scaled[0]
    return None


def simplify(graph: Graph) -> None:
    known: dict[object, Node] = {}

    def merge(node: Node) -> Node | None:
        if node.op is None:
            return None
        return known.setdefault((node.op, node.dtype, key_of((node.args, node.options))), node)

    graph.rewrite(_shorten, merge)
