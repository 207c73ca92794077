"""ONNX Runtime, with bound inputs and outputs. Its floating point on x86 is f32."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import halftile as ht

from .. import low_bit
from .. import problems as p
from ..data import INT4_GROUP, Array, channels_first, channels_last, convert, numpy_type, zeros
from . import ungrouped
from .call import Call, Recipe, borrowing

VERSION = ort.__version__
OPSETS = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]

ort.disable_telemetry_events()
ort.set_default_logger_severity(3)


def _node(operator: str, inputs: str, outputs: str = "y", **attributes: Any) -> onnx.NodeProto:
    """Tensors have one-letter names: inputs from "a" on, weights of "wxvz", the result "y"."""
    names = [name.strip() for name in inputs]  # a space leaves an input out
    return helper.make_node(operator, names, list(outputs), **attributes)


def _element_type(array: Array) -> int:
    return int(helper.np_dtype_to_tensor_dtype(array.dtype))


def _call(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[Array],
    out: Array,
    weights: Sequence[Array] = (),
) -> Call:
    named = dict(zip("abcdefghijk", inputs))

    def declare(name: str, array: Array) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, _element_type(array), array.shape)

    constants = list(map(numpy_helper.from_array, weights, "wxvz"))
    declared = [declare(*item) for item in named.items()]
    graph = helper.make_graph(nodes, "bench", declared, [declare("y", out)], constants)
    model = helper.make_model(graph, opset_imports=OPSETS, ir_version=11)
    options = ort.SessionOptions()
    options.intra_op_num_threads = ht.get_num_threads()
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, array in named.items():
        binding.bind_input(name, "cpu", 0, _element_type(array), array.shape, array.ctypes.data)
    binding.bind_output("y", "cpu", 0, _element_type(out), out.shape, out.ctypes.data)
    return Call(borrowing(partial(session.run_with_iobinding, binding), inputs, out), lambda _: out)


def _reductions(problem: p.Reduce) -> Iterator[list[onnx.NodeProto]]:
    partials, bias = "abcdefghij"[: problem.partials], "abcdefghijk"[problem.partials]
    total = _node("Sum", partials, "s")
    if problem.activation in ("gelu_tanh", "gelu"):
        fused = "FastGelu" if problem.activation == "gelu_tanh" else "BiasGelu"
        yield [total, _node(fused, "s" + bias, domain="com.microsoft")]
    activation = {
        "gelu_tanh": [_node("Gelu", "t", approximate="tanh")],
        "gelu": [_node("Gelu", "t")],
        "silu": [_node("Sigmoid", "t", "u"), _node("Mul", "tu")],
        "relu": [_node("Relu", "t")],
    }
    yield [total, _node("Add", "s" + bias, "t"), *activation[problem.activation]]


def _attentions(problem: p.Attention, operands: list[Array]) -> Iterator[Recipe]:
    q, k, v, *bias = ungrouped(problem, operands)
    batch, heads, queries, _ = q.shape

    def f32(*arrays: Array) -> list[Array]:
        return [convert(array, "f32") for array in arrays]

    def interleaved(x: Array) -> Array:
        return x.swapaxes(1, 2).reshape(batch, x.shape[2], -1)

    def fused(node: onnx.NodeProto, inputs: list[Array]) -> Call:
        out = zeros((batch, queries, heads * problem.size), "f32")
        call = _call([node], inputs, out)
        return call.then(lambda y: y.reshape(batch, queries, heads, -1).swapaxes(1, 2))

    bias = [np.broadcast_to(x, (len(x), 1, queries, problem.keys)).copy() for x in bias]
    standard = _node("Attention", "abc" + "d" * len(bias), is_causal=problem.is_triangular)
    yield lambda: _call([standard], f32(q, k, v, *bias), zeros(q.shape, "f32"))
    if not problem.is_triangular:
        names = "abc" + "  d" * len(bias)
        node = _node("MultiHeadAttention", names, domain="com.microsoft", num_heads=heads)
        yield lambda: fused(node, f32(interleaved(q), k, v, *bias))
    elif problem.size % 8 == 0:
        options: Any = {"domain": "com.microsoft", "num_heads": heads, "kv_num_heads": heads}
        node = _node("GroupQueryAttention", "abc  de", "yKV", **options)
        lengths = [np.full(batch, queries - 1, np.int32), np.array([queries], np.int32)]
        yield lambda: fused(node, f32(*map(interleaved, (q, k, v))) + lengths)


def _layer(operator: str, fused: bool, **attributes: Any) -> list[onnx.NodeProto]:
    if fused:
        return [_node(operator, "awx", "s", **attributes), _node("Relu", "s")]
    return [_node(operator, "aw", **attributes)]


def _conv(problem: p.Conv, x: Array, w: Array, *bias: Array) -> Call:
    geometry = {"strides": [problem.stride] * 2, "dilations": [problem.dilation] * 2}
    x, w = (convert(channels_first(operand), "f32") for operand in (x, w))
    nodes = _layer(
        "Conv", problem.fused, group=problem.groups, pads=problem.padding * 2, **geometry
    )
    call = _call(nodes, [x], zeros(problem.shape("noHW"), "f32"), [w, *bias])
    return call.then(channels_last)


def _integer_linear(problem: p.Projection, x: Array, dtype: str) -> Call:
    """Both ways multiply in int8; the one for int4 quantizes its own activations."""
    codes, scales, values = low_bit.integers(dtype, problem.k)
    scales = problem.repeat(scales).ravel()
    if dtype == "int8":
        x, scale = low_bit.activations(x)
        node = _node("MatMulIntegerToFloat", "awxvz", domain="com.microsoft")
        weights = [problem.repeat(codes).T, np.array(scale, "f4"), scales, np.array(128, "u1")]
    else:
        sizes: Any = {"N": problem.n, "K": problem.k, "bits": 4, "block_size": INT4_GROUP}
        node = _node("MatMulNBits", "awx", domain="com.microsoft", accuracy_level=4, **sizes)
        pairs = problem.repeat(low_bit.nibbles(codes))
        weights = [pairs.reshape(problem.n, -1, INT4_GROUP // 2), scales]
    call = _call([node], [x], zeros(problem.shape("mn"), "f32"), weights)
    return replace(call, quantized=(values,))


def recipes(problem: p.Problem, operands: list[Array], dtype: str) -> Iterator[Recipe]:
    def recipe(*nodes: onnx.NodeProto, count: int | None = None, w: Sequence[Array] = ()) -> Recipe:
        target = problem.target if isinstance(problem, p.Cast) else dtype
        shape = problem.shape(problem.result_axes)
        inputs = operands[:count]
        return lambda: _call(nodes, [convert(x, dtype) for x in inputs], zeros(shape, target), w)

    match problem:
        case p.Cast(stochastic=False):
            target = helper.np_dtype_to_tensor_dtype(numpy_type(problem.target))
            yield recipe(_node("Cast", "a", to=target))
        case p.Projection() if dtype in ("int8", "int4"):
            yield partial(_integer_linear, problem, operands[0], dtype)
        case _ if dtype != "f32":
            return
        case p.ScaledAdd(stochastic=False, a=1):
            yield recipe(_node("Mul", "bw", "s"), _node("Add", "as"), w=[np.array(problem.b, "f4")])
        case p.Reduce():
            yield from (recipe(*nodes) for nodes in _reductions(problem))
        case p.LayerNorm():
            yield recipe(_node("LayerNormalization", "abc", epsilon=problem.eps))
        case p.RmsNorm():
            yield recipe(_node("RMSNormalization", "ab", epsilon=problem.eps))
        case p.Attention():
            yield from _attentions(problem, operands)
        case p.Linear():
            yield recipe(*_layer("Gemm", problem.fused, transB=1), count=1, w=operands[1:])
        case p.Matmul():
            yield recipe(_node("MatMul", "ab"))
        case p.Conv():
            yield partial(_conv, problem, *operands)
