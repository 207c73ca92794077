"""The layers that halftile has kernels for, recorded as calls of those. See operators.py."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _attention, _elementwise, _products
from .._routes import FLOAT_TYPES, MAX_RANK
from ..frozen.weights import Arrangement, FrozenWeight, Store
from ..ops.attention import LARGEST_FLOAT32, MAX_HEAD_SIZE
from ..ops.convolution import CHANNELS_LAST
from . import views
from .graph import SEQUENCES, Graph, Node, Shape, Size, Source, is_tensor
from .operators import form, pointwise
from .sizes import broadcast, compute, pin, unify, value_of

PRODUCTS = (_products.linear, _products.conv2d, _products.matmul, _attention.attention)
NORMS = (_elementwise.layer_norm, _elementwise.rms_norm)
KERNELS = (*PRODUCTS, *NORMS, _elementwise.rope)


def kernel(op: Any, *args: Any, dtype: torch.dtype, shape: Shape, **options: Any) -> Node:
    source = Source.PRODUCTS if op in PRODUCTS else Source.ARGUMENTS
    return Node(op, *args, dtype=dtype, shape=shape, options=options, least_source=source)


def suits_kernels(*tensors: Any) -> bool:
    return all(is_tensor(x) and x.dtype in FLOAT_TYPES and x.rank <= MAX_RANK for x in tensors)


def as_weight(node: Node) -> tuple[Store, Arrangement] | None:
    """If it is a whole frozen weight, at most with its axes in another order."""
    shape, order = node.shape, None
    if (
        node.op is Tensor.reshape and node.rank == 4 and node.args[0].rank == 3
    ):  # a 1-D filter, as an image of one row
        node = node.args[0]
        if shape != views.spliced(node.shape, 1, 0, 1):
            return None
    if node.op is Tensor.permute:
        node, order = node.args
    if node.op is not None or type(node.value) is not FrozenWeight:
        return None
    return node.value.store, Arrangement(order or tuple(range(node.rank)), shape)


def _common_type(*operands: Node | None) -> Any:
    tensors = [x for x in operands if x is not None]
    if not suits_kernels(*tensors):
        raise TypeError("no kernel")
    if torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu")
    (dtype,) = {x.dtype for x in tensors}
    return dtype


def _operand(x: Node, dtype: torch.dtype) -> Node:
    """A weight keeps its type under autocast, and so is held once."""
    return x if x.is_constant else views.convert(x, dtype)


@form("linear")
def _linear(graph: Graph, input: Node, weight: Node, bias: Node | None = None) -> Node | None:
    dtype = _common_type(input, weight, bias)
    if weight.rank != 2 or not input.rank or (bias is not None and bias.rank != 1):
        return None
    outputs, inputs = weight.shape
    unify(graph, input.shape[-1], inputs)
    if bias is not None:
        unify(graph, bias.shape[0], outputs)
    operands = _operand(input, dtype), _operand(weight, dtype), bias
    return kernel(_products.linear, *operands, dtype=dtype, shape=(*input.shape[:-1], outputs))


@form("addmm")
def _addmm(graph: Graph, input: Node, mat1: Node, mat2: Node) -> Node | None:
    return _linear(graph, mat1, views.transpose(mat2), input) if mat1.rank == mat2.rank else None


@form("matmul", "mm", "bmm")
def _matmul(graph: Graph, input: Node, other: Node) -> Node | None:
    dtype = _common_type(input, other)
    if other.rank == 2 and other.is_constant:
        return _linear(graph, input, views.transpose(other))
    if min(input.rank, other.rank) < 2:
        return None
    unify(graph, input.shape[-1], other.shape[-2])
    shape = (
        *broadcast(graph, [input.shape[:-2], other.shape[:-2]]),
        input.shape[-2],
        other.shape[-1],
    )
    operands = _operand(input, dtype), _operand(other, dtype)
    return kernel(_products.matmul, *operands, dtype=dtype, shape=shape)


@form("baddbmm")
def _baddbmm(
    graph: Graph, input: Node, batch1: Node, batch2: Node, *, beta: Any = 1, alpha: Any = 1
) -> Node | None:
    product = _matmul(graph, batch1, batch2)
    if product is None or product.dtype is not input.dtype or Node in (type(alpha), type(beta)):
        return None
    product = pointwise(graph, torch.mul, (product, alpha), {}, product.dtype)
    if beta == 0:
        return product
    addend = input if beta == 1 else pointwise(graph, torch.mul, (input, beta), {}, input.dtype)
    return pointwise(graph, torch.add, (product, addend), {}, product.dtype)


@form("einsum")
def _einsum(graph: Graph, equation: str, *operands: Any) -> Node | None:
    """Those that are one product of matrices, with its axes in any order."""
    a, b = operands[0] if len(operands) == 1 else operands
    first, second, result = re.split(",|->", equation.replace(" ", ""))
    batch = [axis for axis in result if axis in first and axis in second]
    (row,), (column,) = ({*own} - {*other} for own, other in [(first, second), (second, first)])
    (inner,) = {*first} - {*result}
    orders = [*batch, row, inner], [*batch, inner, column], [*batch, row, column]
    if any(sorted(order) != sorted(own) for order, own in zip(orders, (first, second, result))):
        return None
    if "." in equation or (a.rank, b.rank) != (len(first), len(second)):
        return None
    a, b = (
        views.permute(x, [*map(own.index, order)])
        for x, own, order in zip((a, b), (first, second), orders)
    )
    product = _matmul(graph, a, b)
    return product and views.permute(product, [*map(orders[2].index, result)])


def _outputs_along(size: int, spare: int, stride: int) -> int:
    return (size + spare) // stride + 1


def _pair(value: Any, rank: int, unit: int) -> tuple[int, int]:
    values = tuple(value) if type(value) in SEQUENCES else (value,)
    if {*map(type, values)} != {int} or len(values) not in (1, rank - 2):
        raise TypeError("not integers")
    return unit if rank == 3 else values[0], values[-1]


@form("conv1d", "conv2d")
def _convolution(
    graph: Graph,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node | None:
    """With the channels last. A line is an image of one row."""
    dtype, rank = _common_type(input, weight, bias), input.rank
    if rank != weight.rank or rank not in (3, 4) or type(groups) is not int:
        return None
    filters, channels, *_ = [pin(graph, size) for size in weight.shape]
    unify(graph, input.shape[1], channels * groups)
    x, w = (_as_image(_operand(each, dtype)) for each in (input, weight))
    stride, dilation = _pair(stride, rank, 1), _pair(dilation, rank, 1)
    reaches = [gap * (taps - 1) for gap, taps in zip(dilation, w.shape[1:3])]
    if padding == "same":
        sides = tuple((reach // 2, reach - reach // 2) for reach in reaches)
    else:
        sides = tuple((side, side) for side in _pair(0 if padding == "valid" else padding, rank, 0))
    sizes: list[Size] = []
    for size, reach, side, step in zip(x.shape[1:3], reaches, sides, stride):
        spare = sum(side) - reach - 1
        sizes.append(
            size if spare + 1 == 0 and step == 1 else compute(_outputs_along, size, spare, step)
        )
    geometry = dict(stride=stride, padding=sides, dilation=dilation, groups=groups)
    shape = x.shape[0], *sizes, filters
    result = kernel(_products.conv2d, x, w, bias, dtype=dtype, shape=shape, **geometry)
    if rank == 3:
        return views.transpose(views.reshape(result, views.spliced(shape, 1, 1)))
    return views.permute(result, views.inverse(CHANNELS_LAST))


def _as_image(x: Node) -> Node:
    if x.rank == 4:
        return views.permute(x, CHANNELS_LAST)
    line = views.transpose(x)
    return views.reshape(line, views.spliced(line.shape, 1, 0, 1))


def attention(graph: Graph, q: Node, k: Node, v: Node, dtype: Any, **options: Any) -> Node | None:
    """Its heads are grouped if `k` has fewer."""
    if not (2 <= q.rank == k.rank == v.rank and suits_kernels(q, k, v)):
        return None
    pairs = [*zip(k.shape[:-1], v.shape), *zip(q.shape[:-3], k.shape), (q.shape[-1], k.shape[-1])]
    heads = [value_of(x.shape[-3]) if x.rank > 2 else 1 for x in (q, k)]
    if (
        any(value_of(a) != value_of(b) for a, b in pairs)
        or not all(0 < value_of(x.shape[-1]) <= MAX_HEAD_SIZE for x in (q, v))
        or not heads[1]
        or heads[0] % heads[1]
        or abs(value_of(options.get("scale")) or 0) > LARGEST_FLOAT32
    ):
        return None
    for pair in pairs:
        unify(graph, *pair)
    shape = *q.shape[:-1], v.shape[-1]
    return kernel(_attention.attention, q, k, v, dtype=dtype, shape=shape, **options)


@form("scaled_dot_product_attention")
def _scaled_dot_product_attention(
    graph: Graph,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Node | None:
    dtype = _common_type(query, key, value)
    if dropout_p != 0 or is_tensor(scale):
        return None
    if attn_mask is not None and (
        is_causal or attn_mask.dtype not in (torch.bool, torch.float32, query.dtype)
    ):
        return None
    if not enable_gqa and query.rank == key.rank > 2:
        unify(graph, query.shape[-3], key.shape[-3])
    operands = [_operand(each, dtype) for each in (query, key, value)]
    options = dict(causal=True, q_offset=0) if is_causal else dict(mask=attn_mask)
    return attention(graph, *operands, dtype, scale=scale, **options)  # type: ignore[call-arg]


def _norm(graph: Graph, op: Any, x: Node, shape: Sequence[Size], *terms: Any, eps: Any) -> Any:
    given = [term for term in terms if term is not None]
    if len(shape) != 1 or not suits_kernels(x, *given) or type(eps) is not float or eps < 0:
        return None
    unify(graph, x.shape[-1], shape[0])
    return kernel(op, x, *terms, dtype=x.dtype, shape=x.shape, eps=eps)


@form("layer_norm")
def _layer_norm(
    graph: Graph, input: Node, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Node | None:
    return _norm(graph, _elementwise.layer_norm, input, shape, weight, bias, eps=eps)


@form("rms_norm")
def _rms_norm(
    graph: Graph, input: Node, shape: Any, weight: Any = None, eps: float | None = None
) -> Node | None:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm(graph, _elementwise.rms_norm, input, shape, weight, eps=eps)
