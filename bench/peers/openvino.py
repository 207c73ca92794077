"""OpenVINO, compiled for latency at a static shape, on tensors that it shares."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

import halftile as ht

from .. import low_bit
from .. import problems as p
from ..data import INT4_GROUP, Array, channels_first, convert, zeros
from ..environment import held_to_avx2
from . import ungrouped
from .call import Call, Recipe, borrowing

# Importing the model converter, which openvino does if it can, sends telemetry.
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402
import openvino.opset14 as op  # noqa: E402

__all__ = ["NATIVE", "VERSION", "new_request", "ov", "recipes"]

VERSION = ov.__version__.split("-")[0]
TYPES = {
    "int32": ov.Type.i32,
    "float32": ov.Type.f32,
    "float16": ov.Type.f16,
    "bfloat16": ov.Type.bf16,
    "float8_e4m3fn": ov.Type.f8e4m3,
    "float8_e5m2": ov.Type.f8e5m2,
}
Graph = Callable[..., Any]  # from the nodes of the inputs to that of the result

core = ov.Core()
NATIVE = core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _shared(array: Array) -> Any:
    return ov.Tensor(array.view(f"u{array.itemsize}"), array.shape, TYPES[array.dtype.name])


def new_request(model: Any, precision: str, **settings: str) -> Any:
    settings |= {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": str(ht.get_num_threads()),
        "INFERENCE_PRECISION_HINT": precision,
    }
    return core.compile_model(model, "CPU", settings).create_infer_request()


def _bound(request: Any, inputs: list[Array], out: Array) -> Call:
    for index, x in enumerate(inputs):
        request.set_input_tensor(index, _shared(x))
    request.set_output_tensor(_shared(out))
    # The wrapper's own infer would convert the inputs and copy the outputs.
    run = partial(ov._pyopenvino.InferRequest.infer, request, {}, True, False)
    return Call(borrowing(run, inputs, out), lambda _: out)


def _call(graph: Graph, inputs: list[Array], out: Array, precision: str, **settings: str) -> Call:
    parameters = [op.parameter(x.shape, TYPES[x.dtype.name]) for x in inputs]
    result = op.convert(graph(*parameters), TYPES[out.dtype.name])
    return _bound(new_request(ov.Model([result], parameters), precision, **settings), inputs, out)


def _cache(problem: p.Attention, name: str, new: Any, beams: Any) -> tuple[Any, Any]:
    """Keys or values for every query head, and the node that keeps them for the next step."""
    info = ov.op.util.VariableInfo()
    info.variable_id, info.data_shape, info.data_type = name, new.get_partial_shape(), ov.Type.f32
    variable = ov.op.util.Variable(info)
    empty = op.constant(np.zeros((1, problem.key_heads, 0, problem.size), np.float32))
    cache = op.concat([op.gather(op.read_value(empty, variable), beams, 0), new], 2)
    kept = op.assign(cache, variable)
    if problem.group == 1:
        return cache, kept
    repeated = op.unsqueeze(cache, 2) * op.constant(np.ones((1, 1, problem.group, 1, 1), "f4"))
    return op.reshape(repeated, [0, problem.heads, -1, problem.size], True), kept


def _generation_step(problem: p.Attention, dtype: str, precision: str, *operands: Array) -> Call:
    """Its fast route for a long cache is a model with state. Each run appends the last keys."""
    new = [convert(x[:, :, -problem.queries :], "f32") for x in operands]
    q, k, v = (op.parameter([-1, x.shape[1], -1, problem.size], ov.Type.f32) for x in new)
    beams = op.parameter([-1], ov.Type.i32)
    caches, kept = zip(_cache(problem, "1", k, beams), _cache(problem, "2", v, beams))
    result = op.result(op.scaled_dot_product_attention(q, *caches))
    model = ov.Model([result], list(kept), [q, k, v, beams])
    request = new_request(model, precision, KV_CACHE_PRECISION=dtype)
    for state in request.query_state():
        state.state = ov.Tensor(operands[int(state.name)][:, :, : -problem.queries].copy())
    return _bound(request, [*new, np.arange(problem.batch, dtype="i4")], zeros(new[0].shape, "f32"))


def _constant(values: Any, like: Any) -> Any:
    return op.convert(op.constant(np.asarray(values, np.float32)), like.get_element_type())


def _reduce(problem: p.Reduce, *operands: Any) -> Any:
    total = reduce(op.add, operands)
    if problem.activation.startswith("gelu"):
        return op.gelu(total, "tanh" if problem.activation == "gelu_tanh" else "erf")
    return op.swish(total, _constant(1, total)) if problem.activation == "silu" else op.relu(total)


def _layer_norm(problem: p.LayerNorm, weight: Array, bias: Array, x: Any) -> Any:
    normal = op.mvn(x, [1], True, problem.eps, "inside_sqrt")
    return normal * _constant(weight, x) + _constant(bias, x)


def _rms_norm(problem: p.RmsNorm, weight: Array, x: Any) -> Any:
    mean_square = op.reduce_mean(op.power(x, _constant(2, x)), [-1], keep_dims=True)
    inverse = op.power(op.sqrt(mean_square + _constant(problem.eps, x)), _constant(-1, x))
    return _constant(weight, x) * (x * inverse)


def _epilogue(sums: Any, bias: Array | None) -> Any:
    return sums if bias is None else op.relu(sums + _constant(bias, sums))


def _linear(x: Any, dtype: str, w: Array, bias: Array | None = None) -> Any:
    weights = op.constant(_shared(convert(w, dtype)), shared_memory=False)
    return _epilogue(op.matmul(x, weights, False, True), bias)


def _integer_linear(problem: p.Projection, x: Array, dtype: str) -> Call:
    """int8 as a model with static quantization has it, and int4 as a compressed decoder does."""
    codes, scales, values = low_bit.integers(dtype, problem.k)
    scales = problem.repeat(scales)

    def int8(rows: Any) -> Any:
        scale = low_bit.activations(x)[1]
        ends = [_constant(code * scale, rows) for code in (-127, 128)]  # uneven, so unsigned
        w = op.convert(op.constant(problem.repeat(codes)), "f32") * op.constant(scales)
        return op.matmul(op.fake_quantize(rows, *ends, *ends, 256), w, False, True)

    def int4(rows: Any) -> Any:
        pairs = problem.repeat(low_bit.nibbles(codes))
        tensor = ov.Tensor(pairs.ravel(), ov.Shape([*scales.shape, INT4_GROUP]), ov.Type.u4)
        unsigned = op.convert(op.constant(tensor, shared_memory=False), "f32")
        w = (unsigned - op.convert(op.constant(8, ov.Type.u4), "f32")) * op.constant(
            scales[..., None]
        )
        return op.matmul(rows, op.reshape(w, [problem.n, problem.k], False), False, True)

    graph, out = int8 if dtype == "int8" else int4, zeros(problem.shape("mn"), "f32")
    call = _call(graph, [x], out, "f32", DYNAMIC_QUANTIZATION_GROUP_SIZE=str(INT4_GROUP))
    return replace(call, quantized=(values,))


def _conv(x: Any, problem: p.Conv, w: Array, bias: Array | None = None) -> Any:
    """Channels come last outside, as they do inside."""
    w, x = channels_first(w), op.transpose(x, [0, 3, 1, 2])
    if problem.groups > 1:
        w = w.reshape(problem.groups, -1, *w.shape[1:])
    convolve = op.group_convolution if problem.groups > 1 else op.convolution
    geometry = [problem.stride] * 2, problem.padding, problem.padding, [problem.dilation] * 2
    sums = convolve(x, _constant(w.copy(), x), *geometry)
    return op.transpose(
        _epilogue(sums, None if bias is None else bias.reshape(1, -1, 1, 1)), [0, 2, 3, 1]
    )


def recipes(problem: p.Problem, operands: list[Array], dtype: str) -> Iterator[Recipe]:
    # Without arithmetic in a 16-bit type, it can still store operands in it.
    native = dtype == "f32" or {"f16": "FP16", "bf16": "BF16"}.get(dtype) in NATIVE
    precision = dtype if native else "f32"

    def recipe(graph: Graph, inputs: list[Array], target: str = dtype) -> Recipe:
        shape = inputs[0].shape if isinstance(problem, p.Attention) else None
        shape = shape or problem.shape(problem.result_axes)
        return lambda: _call(
            graph, [convert(x, dtype) for x in inputs], zeros(shape, target), precision
        )

    first, rest = operands[:1], operands[1:]
    match problem:
        case p.Cast(stochastic=False) if "fnuz" not in problem.source + problem.target:
            yield recipe(lambda x: x, operands, problem.target)
        case p.Projection() if dtype in ("int8", "int4"):
            yield partial(_integer_linear, problem, operands[0], dtype)
        case p.Linear() if native and not held_to_avx2():  # its f32 product ignores the switch
            yield recipe(lambda x: _linear(x, dtype, *rest), first)
        case p.Attention(cold=True):
            if dtype != "f32":
                yield partial(_generation_step, problem, dtype, precision, *operands)
        case p.Attention() if native:
            attend = partial(op.scaled_dot_product_attention, causal=problem.is_triangular)
            yield recipe(attend, ungrouped(problem, operands))
        case p.ScaledAdd(stochastic=False):
            a, b = problem.a, problem.b
            yield recipe(lambda x, y: x * _constant(a, x) + y * _constant(b, y), operands)
        case p.Reduce():
            yield recipe(partial(_reduce, problem), operands)
        case p.LayerNorm():
            yield recipe(partial(_layer_norm, problem, *rest), first)
        case p.RmsNorm():
            yield recipe(partial(_rms_norm, problem, *rest), first)
        case p.Matmul() if native:
            yield recipe(lambda a, b: op.matmul(a, b, False, False), operands)
        case p.Conv() if native:
            yield recipe(lambda x: _conv(x, problem, *rest), first)
