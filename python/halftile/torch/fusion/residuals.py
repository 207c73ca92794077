"""Keeps the sums of a residual stream in float32, where only norms and later sums read them.

Rounding those is much of a 16-bit model's error, and they are too few to take much of its time.
"""

from __future__ import annotations

import torch

from ... import _products
from ..tracing.graph import Graph
from ..tracing.layers import NORMS


def widen_residuals(graph: Graph) -> None:
    nodes = graph.nodes()
    sums = {node for node in nodes if node.op is _products.linear and "add" in node.options}
    needs_its_type = {*graph.results}
    for node in nodes:
        others = [*node.inputs]
        if node.op in NORMS or node in sums:
            others.remove(node.options.get("add") or node.args[0])
        needs_its_type.update(others)
    sums -= needs_its_type
    graph.rewrite(lambda node: node.like(dtype=torch.float32) if node in sums else None)
