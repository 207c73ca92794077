"""ONNX's own cases, at ONNX's tolerances. docs/python.md gives the counts that are checked here."""

import importlib
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import halftile as ht
from processes import ROOT
from reference import TYPES, assert_same_bits, padding_for


def dtype_of(code):
    return onnx.helper.tensor_dtype_to_np_dtype(code)


# halftile's format for each of ONNX's types, and what turns their codes into its own.
LOW_BIT = {
    "uint8": ("uint8", 0),
    "uint4": ("int4", 0),
    "int4": ("int4", 8),
    "float4_e2m1fn": ("mxfp4", 0),
}


def as_weights(x, scale, zero_point, axis=1, block_size=0):
    """One row under a single scale. Otherwise a row for each element, as the groups are tiny."""
    format, flip = LOW_BIT[x.dtype.name]
    rows = x.reshape(1, -1) if scale.size == 1 else x.reshape(-1, 1)

    def by_row(part):
        if block_size:
            part = part.repeat(block_size, axis)
        elif part.size > 1:
            part = part.reshape(-1, *[1] * (x.ndim - axis - 1))
        return np.broadcast_to(part, x.shape).reshape(rows.shape)[:, :1]

    padded = np.zeros((len(rows), 32), x.dtype)
    padded[:, : rows.shape[1]] = rows
    codes = np.frombuffer(onnx.numpy_helper.from_array(padded).raw_data, np.uint8) ^ flip * 0x11
    zero = by_row(zero_point.view(np.uint8) ^ flip)
    assert format != "mxfp4" or not zero.any()
    return ht.Quantized(
        format,
        codes.reshape(len(rows), -1),
        by_row(scale),
        zero=None if format == "mxfp4" else zero,
    )


def unpadded(rows, shape):
    return rows[:, : np.prod(shape) // len(rows)].reshape(shape)


def cast(x, *, to, saturate=1):
    if x.dtype.name in LOW_BIT:
        w = as_weights(x, np.float32(1), np.zeros(1, x.dtype))
        return unpadded(ht.cast(w, dtype_of(to)), x.shape)
    is_fp8 = dtype_of(to).itemsize == 1  # ONNX saturates nothing else
    return ht.cast(x, dtype_of(to), saturate=bool(saturate) and is_fp8)


def quantize_low_bit(x, scale, zero_point, **groups):
    w = as_weights(np.zeros(x.shape, zero_point.dtype), scale, zero_point, **groups)
    rows = x.reshape(len(w), -1)
    ht.quantize(np.pad(rows, [(0, 0), (0, 32 - rows.shape[1])]), out=w, scale=w.scale)
    stored = (w.codes ^ LOW_BIT[zero_point.dtype.name][1] * 0x11).tobytes()
    dtype = onnx.helper.np_dtype_to_tensor_dtype(zero_point.dtype)
    return unpadded(
        array(onnx.TensorProto(dims=w.shape, data_type=dtype, raw_data=stored)), x.shape
    )


def quantize(x, scale, zero_point, **groups):
    if zero_point.dtype.name in LOW_BIT:
        return quantize_low_bit(x, scale, zero_point, **groups)
    assert not zero_point.any()
    return ht.quantize(x, zero_point.dtype, scale=scale, saturate=True).data


def dequantize(x, scale, zero_point=None, **groups):
    if x.dtype.name in LOW_BIT:
        return unpadded(ht.cast(as_weights(x, scale, zero_point, **groups), scale.dtype), x.shape)
    assert zero_point is None or not zero_point.any()
    return ht.cast(ht.Scaled(x, scale), scale.dtype)


def conv(x, w, bias=None, *, kernel_shape, pads=None, auto_pad=None, group=1, **steps):
    one_dimensional = x.ndim == 3
    stride, dilation = ([1, 1, *steps.pop(name, [])][-2:] for name in ("strides", "dilations"))
    assert not steps
    if one_dimensional:
        x, w, pads = x[:, :, None], w[:, :, None], [0, pads[0], 0, pads[1]]
    if auto_pad:
        assert auto_pad == b"SAME_LOWER"
        padding = [sides[::-1] for sides in padding_for("same", x.shape[2:], kernel_shape, stride)]
    else:
        padding = [pads[0::2], pads[1::2]]
    x, w = np.moveaxis(x, 1, -1), np.moveaxis(w, 1, -1)
    y = ht.conv2d(x, w, bias, stride=stride, padding=padding, dilation=dilation, groups=group)
    return np.moveaxis(y[:, 0] if one_dimensional else y, -1, 1)


def gemm(a, b, c=None, *, alpha=1.0, beta=1.0, transA=0, transB=0, broadcast=1):
    add = None if c is None else ht.Scaled(c, beta)
    return ht.linear(ht.Scaled(a.T if transA else a, alpha), b if transB else b.T, add=add)


def gelu(x, *, approximate=b"none"):
    return ht.reduce([x], activation={b"none": "gelu", b"tanh": "gelu_tanh"}[approximate])


def normalization(operation):
    def run(x, *parameters, axis=-1, epsilon=1e-5):
        rows = x.reshape(*x.shape[:axis], -1)
        return operation(rows, *map(np.ravel, parameters), eps=epsilon).reshape(x.shape)

    return run


def attention(q, k, v, mask=None, past_k=None, past_v=None, lengths=None, **attributes):
    def split(x, heads):
        return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)

    take = attributes.pop
    joined = q.ndim == 3
    if joined:
        heads, key_heads = take("q_num_heads"), take("kv_num_heads")
        q, k, v = split(q, heads), split(k, key_heads), split(v, key_heads)
    offset = 0 if lengths is None else "end"
    if past_k is not None:
        offset = past_k.shape[2]
        k, v = np.concatenate([past_k, k], 2), np.concatenate([past_v, v], 2)
    if mask is not None and mask.shape[-1] < k.shape[2]:
        missing = [(0, 0)] * (mask.ndim - 1) + [(0, k.shape[2] - mask.shape[-1])]
        mask = np.pad(mask, missing, constant_values=False if mask.dtype == bool else -np.inf)
    sides = take("left_window_size", -1), take("right_window_size", -1)
    y = ht.attention(
        *(q, k, v),
        scale=take("scale", None),
        mask=mask,
        causal=take("is_causal", 0),
        q_offset=offset,
        kv_lengths=lengths,
        window=[None if side < 0 else side for side in sides],
        softcap=take("softcap", None),
    )
    assert set(attributes) <= {"qk_matmul_output_mode", "softmax_precision"}
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1) if joined else y


OPERATORS = {
    "Cast": cast,
    "QuantizeLinear": quantize,
    "DequantizeLinear": dequantize,
    "Conv": conv,
    "MatMul": ht.matmul,
    "Gemm": gemm,
    "Gelu": gelu,
    "LayerNormalization": normalization(ht.layer_norm),
    "RMSNormalization": normalization(ht.rms_norm),
    "Attention": attention,
}


class Case(NamedTuple):
    name: str
    node: onnx.NodeProto
    inputs: list
    expected: np.ndarray
    rtol: float
    atol: float

    @property
    def applies(self):
        tensors = [self.inputs[0], self.expected]
        read, written = (x.dtype.name for x in tensors)
        return (
            read in (*TYPES, *LOW_BIT)
            and written in (*TYPES, *(LOW_BIT if self.node.op_type == "QuantizeLinear" else ()))
            and all(x.ndim < 5 for x in tensors)
        )


def array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def make_case(case, graph, inputs, expected):
    stored = {tensor.name: tensor for tensor in graph.initializer}
    named = stored | dict(zip([x.name for x in graph.input if x.name not in stored], inputs))
    inputs = [array(named[name]) if name else None for name in graph.node[0].input]
    return Case(case.name, graph.node[0], inputs, array(expected), case.rtol, case.atol)


def is_ours(graph):
    return len(graph.node) == 1 and graph.node[0].op_type in OPERATORS


def load_cases():
    # Importing an operator's module makes its cases; load_model_tests would make every operator's.
    with warnings.catch_warnings(action="ignore"):
        for operator in OPERATORS:
            importlib.import_module(f"{node.__name__}.{operator.lower()}")
    for case in node._NodeTestCases:
        if is_ours(case.model.graph):
            ((inputs, outputs),) = case.data_sets
            yield make_case(case, case.model.graph, inputs, outputs[0])
    for kind in ("pytorch-converted", "pytorch-operator"):
        for case in sorted(load_model_tests(kind=kind), key=lambda case: case.name):
            graph = onnx.load(Path(case.model_dir, "model.onnx")).graph
            if is_ours(graph):
                files = sorted(Path(case.model_dir, "test_data_set_0").iterdir())
                *inputs, output = map(onnx.load_tensor, files)
                yield make_case(case, graph, inputs, output)


CASES = list(load_cases())


@pytest.mark.parametrize("case", [c for c in CASES if c.applies], ids=lambda case: case.name)
def test_case(case):
    attributes = {x.name: onnx.helper.get_attribute_value(x) for x in case.node.attribute}
    result = OPERATORS[case.node.op_type](*case.inputs, **attributes)
    if case.inputs[0].dtype.name == "float4_e2m1fn":  # its -0 is read as 0
        assert_same_bits(result, case.expected + 0)
    elif case.node.op_type in ("Cast", "QuantizeLinear", "DequantizeLinear"):
        assert_same_bits(result, case.expected)
    else:
        Runner.assert_similar_outputs([case.expected], [result], case.rtol, case.atol)


@pytest.mark.parametrize("operator", OPERATORS)
def test_documented_counts(operator):
    counts = Counter(case.applies for case in CASES if case.node.op_type == operator)
    page = (ROOT / "docs/python.md").read_text()
    assert f"| {operator} | {counts[True]} | {counts[False]} |" in page
