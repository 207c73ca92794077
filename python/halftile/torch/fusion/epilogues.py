"""What a kernel can do to its result before rounding it: scale, shift, add, activate and gate."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import _elementwise, _products
from ..tracing import views
from ..tracing.graph import Node, Source, is_tensor
from ..tracing.layers import KERNELS, NORMS, suits_kernels
from ..tracing.sizes import are_same, are_same_shape
from .activations import activation_of
from .match import Path, either_way, is_cast, unwidened

LAYERS = (_products.linear, _products.conv2d)


def _has(layer: Node, *options: str) -> bool:
    return any(layer.options.get(name) is not None for name in options)


def _combined(op: Any, a: Node | None, b: Node) -> Node:
    """Of vectors, in float32. `a` may be missing."""
    b = views.convert(b, torch.float32)
    return b if a is None else Node(op, views.convert(a, b.dtype), b, dtype=b.dtype, shape=b.shape)


def _as_vector(operand: Node, layer: Node) -> Node | None:
    """If it has one value for each of the layer's outputs."""
    shape = operand.shape
    if shape and are_same(shape[-1], layer.shape[-1]) and all(size == 1 for size in shape[:-1]):
        return views.reshape(operand, shape[-1:])
    return None


def _times(layer: Node, factors: Node) -> Node | None:
    x, weight, *rest = layer.args
    biases = [bias and _combined(torch.mul, bias, factors) for bias in rest]
    if layer.op in NORMS:
        return layer.like(x, _combined(torch.mul, weight, factors) if weight else factors, *biases)
    if _has(layer, "add", "activation", "gate"):
        return None
    scale = _combined(torch.mul, layer.options.get("output_scale"), factors)
    return layer.like(x, weight, *biases, output_scale=scale)


def _plus(layer: Node, terms: Node) -> Node | None:
    if layer.op is _elementwise.rms_norm or _has(layer, "activation", "gate"):
        return None
    x, weight, bias = layer.args
    return layer.like(x, weight, _combined(torch.add, bias, terms))


def _gated(layer: Node, gate: Node) -> Node | None:
    if not (layer.op is gate.op is _products.linear and layer.args[0] is gate.args[0]):
        return None
    if _has(layer, "activation", "gate", "output_scale") or _has(
        gate, "add", "gate", "output_scale"
    ):
        return None
    if gate.uses != 1 or not are_same_shape(layer.shape, gate.shape):
        return None
    activation = gate.options.get("activation")
    gated = layer.like(gate=gate.args[1], gate_bias=gate.args[2], activation=activation)
    gated.absorbed = (*gated.absorbed, gate)
    return gated


def _with_operand(name: str, layer: Node, operand: Node) -> Node | None:
    """`operand` broadcasts to the layer's result."""
    vector = _as_vector(operand, layer)
    if vector is not None and vector.source < Source.PRODUCTS:
        return (_times if name == "mul" else _plus)(layer, vector)
    if name == "mul":
        return _gated(layer, operand)
    is_free = layer.op in LAYERS and not _has(layer, "add", "activation", "gate")
    return layer.like(add=unwidened(operand)) if is_free else None


def _batch_norm_scale(variance: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return (variance.double() + eps).rsqrt().mul(1 if weight is None else weight).float()


def _batch_norm_shift(mean: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    return (-mean.double() * scale).add(0 if bias is None else bias).float()


def _with_batch_norm(node: Node, path: Path) -> Node | None:
    """The weights are not scaled, as that would round them again."""
    _, mean, variance = node.args
    weight, bias, eps = (node.options.get(name) for name in ("weight", "bias", "eps"))
    if mean is None or variance is None or eps is None or node.options.get("training"):
        return None
    vector: Any = dict(dtype=torch.float32, shape=mean.shape)
    scale = Node(_batch_norm_scale, variance, weight, eps, **vector)
    shift = Node(_batch_norm_shift, mean, scale, bias, **vector)
    layer: Any = path.source
    for apply, terms in (_times, scale), (_plus, shift):
        operand = path.backwards(views.reshape(terms, mean.shape + (1,) * (node.rank - 2)))
        operand = operand and layer and _as_vector(operand, layer)
        layer = operand and apply(layer, operand)
    return layer


def _fused(node: Node, path: Path, operand: Any) -> Node | None:
    layer = path.source
    if is_cast(node):
        return layer if layer.op in KERNELS and not any(map(is_cast, layer.absorbed)) else None
    if layer.op not in LAYERS + NORMS:
        return None
    if node.name == "batch_norm":
        return _with_batch_norm(node, path)
    if activation := activation_of(node):
        is_free = layer.op in LAYERS and not _has(layer, "activation", "gate")
        return layer.like(activation=activation) if is_free else None
    if not suits_kernels(operand):
        return None
    if node.name == "mul" and path.steps:  # a gate has had the same changes of layout
        other = Path(operand)
        if [(s.op, s.args[1]) for s in other.steps] == [(s.op, s.args[1]) for s in path.steps]:
            return _gated(layer, other.source)
    operand = path.backwards(operand)
    return operand and _with_operand(node.name, layer, operand)


def find_epilogue(node: Node) -> Node | None:
    if not suits_kernels(node) or node.op is None:
        return None
    choices = [*either_way(node, node.name)] if node.name in ("add", "mul") else []
    if is_cast(node) or activation_of(node) or (node.name == "batch_norm" and len(node.args) == 3):
        choices = [(node.args[0], None)]
    for x, operand in choices:
        if is_tensor(x) and are_same_shape(x.shape, node.shape):
            path = Path(x)
            if path.source.uses == 1 and (layer := _fused(node, path, operand)) is not None:
                layer = layer.like(dtype=node.dtype)
                layer.absorbed = (*layer.absorbed, node)
                return path.forwards(layer)
    return None
