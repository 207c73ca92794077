"""Computes once what depends on the weights alone."""

from __future__ import annotations

from math import prod

from torch import Tensor

from ..frozen.weights import FrozenWeight
from ..tracing import views
from ..tracing.graph import Graph, Node, constant, evaluate

LARGEST = 2**18  # elements: more would be like holding a weight twice


def fold_constants(graph: Graph) -> None:
    def rule(node: Node) -> object:
        if not node.is_constant or any(each.op for each in node.inputs):
            return None
        if node.op is None:
            if type(node.value) is not FrozenWeight:
                return None
            node.value.store.is_shared = True
            return constant(node.value.store.unpacked())
        is_view = node.op in views.TRUE_VIEWS or (
            node.op is Tensor.reshape and node.args[0].value.is_contiguous()
        )
        is_small = Node not in map(type, node.shape) and prod(node.shape) <= LARGEST
        if not (is_view or is_small):
            return None
        value = evaluate(node, {each: each.value for each in node.inputs})
        return value if isinstance(value, int | float) else constant(value)

    graph.rewrite(rule)
