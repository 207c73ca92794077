"""Gives each product its arithmetic and its packed weights. Layers on one input become one."""

from __future__ import annotations

from collections import defaultdict
from itertools import accumulate
from typing import Any

import torch

from ... import _products
from ..._types import Math
from ..frozen.weights import FrozenWeight, operand_of, pack
from ..tracing import views
from ..tracing.graph import Graph, Node, constant, replace
from ..tracing.layers import KERNELS, PRODUCTS, as_weight
from .epilogues import LAYERS
from .match import LAYOUTS, unwidened

GEOMETRY = ("stride", "padding", "dilation", "groups")


def math_for(dtype: torch.dtype, has_integers: bool) -> Math:
    """The coarsest that is finer than the model's own rounding."""
    return "int8" if has_integers else "default" if dtype is torch.float32 else "fast"


def _weights_of(layer: Node) -> list[Node]:
    gate = layer.options.get("gate")
    return [] if layer.op not in LAYERS else [layer.args[1], gate] if gate else [layer.args[1]]


def _is_coded_table(node: Node) -> bool:
    """Whether it looks up embeddings, which it can do in a head's pack."""
    weight = node.args[0].value if node.op is torch.embedding else None
    return type(weight) is FrozenWeight and weight.store.codes is not None


def _look_up_in_pack(node: Node) -> Node | None:
    table = _is_coded_table(node) and node.args[0].value.store.table
    return (
        Node(table.embed, node.args[1], dtype=node.dtype, shape=node.shape, name="embedding")
        if table
        else None
    )


def _keep_what_is_read(graph: Graph) -> None:
    """A weight that anything but a layer needs is not packed, or it would be held twice."""
    nodes = graph.nodes()
    read = set(graph.results)
    for node in reversed(nodes):
        if node.op is None and node in read and type(node.value) is FrozenWeight:
            node.value.store.is_shared = True
        elif node.op not in LAYOUTS or node in read or not node.is_constant:
            others = [*node.inputs]
            for weight in filter(as_weight, _weights_of(node)):
                others.remove(weight)
            read.update(others[1:] if _is_coded_table(node) else others)


def _math(node: Node, asked: Math | None) -> Math:
    found = [weight for weight in map(as_weight, _weights_of(node)) if weight]
    dtype = node.args[0].dtype
    if node.op is _products.matmul and dtype is torch.float32 and asked != "strict":
        return "default"  # positions times frequencies need all of float32
    return asked or math_for(dtype, any(store.has_integers for store, _ in found))


def _operand(node: Node, options: dict[str, Any]) -> Node:
    if (weight := as_weight(node)) is None:
        return node
    store, arrangement = weight
    packed = pack([store], [arrangement], **options)
    if packed is None:
        store.is_shared = True
        return constant(operand_of(arrangement.apply(store.unpacked())))
    return constant(packed)


def _in_float32(bias: Node | None) -> Node | None:
    return views.convert(bias, torch.float32) if bias and bias.is_constant else bias


def _join(layers: list[Node], math: Math) -> None:
    found: Any = [as_weight(layer.args[1]) for layer in layers]
    if (packed := pack(*zip(*found), math=math)) is None:
        return
    first, widths = layers[0], [layer.shape[-1] for layer in layers]
    bias = None
    if any(layer.args[2] for layer in layers):
        zeros = (constant(torch.zeros(width, dtype=torch.float32)) for width in widths)
        biases = (layer.args[2] or zero for layer, zero in zip(layers, zeros))
        bias = views.join([views.convert(each, torch.float32) for each in biases], 0)
    whole = first.like(
        first.args[0], constant(packed), bias, shape=(*first.shape[:-1], sum(widths))
    )
    whole.absorbed = tuple(layers)
    for layer, stop, width in zip(layers, accumulate(widths), widths):
        replace(layer, views.cut(whole, -1, stop - width, stop))


def pack_weights(graph: Graph, asked: Math | None) -> None:
    def with_math(node: Node) -> Node | None:
        if node.op not in KERNELS:
            return None
        options: Any = {"math": _math(node, asked)} if node.op in PRODUCTS else {}
        return node.like(unwidened(node.args[0]), *node.args[1:], **options)

    def with_packs(node: Node) -> Node | None:
        if node.op not in LAYERS:
            return None
        options = {name: node.options[name] for name in ("math", *GEOMETRY) if name in node.options}
        options |= {"compact": True} if node.op is _products.conv2d else {}
        weight, *gate = [_operand(each, options) for each in _weights_of(node)]
        more: Any = (
            {"gate": gate[0], "gate_bias": _in_float32(node.options["gate_bias"])} if gate else {}
        )
        return node.like(node.args[0], weight, _in_float32(node.args[2]), **more)

    graph.rewrite(with_math)
    _keep_what_is_read(graph)
    siblings = defaultdict(list)
    for node in graph.nodes():
        is_plain = node.op is _products.linear and node.options.keys() == {"math"}
        if is_plain and as_weight(node.args[1]) and (not node.args[2] or node.args[2].is_constant):
            parent = node.modules[:-1]
            siblings[node.args[0], node.dtype, node.options["math"], parent].append(node)
    for (_, _, math, _), layers in siblings.items():
        if len(layers) > 1:
            layers.sort(key=lambda layer: layer.args[1].serial)
            _join(layers, math)
    graph.rewrite(with_packs)
    graph.rewrite(_look_up_in_pack)
