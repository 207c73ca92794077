"""A valid call of every operation, with every argument named."""

from typing import NamedTuple

import numpy as np

import halftile as ht


class Call(NamedTuple):
    operation: object
    arguments: dict

    def __call__(self, **changes):
        """What it returns; append_kv returns nothing, so there it is the cache of keys."""
        arguments = self.arguments | changes
        result = self.operation(**arguments)
        return arguments["k_cache"] if self.operation is ht.append_kv else result


# Besides `out`.
WRITTEN = {
    "scaled_add": ["x"],
    "layer_norm": ["residual"],
    "rms_norm": ["residual"],
    "merge_block": ["acc", "acc_max", "acc_sum"],
    "append_kv": ["k_cache", "v_cache"],
}


def make_call(name, size=1, convert=lambda array: array):
    """Fresh tensors, with the same values each time. Their rows grow with `size`."""
    rng, rows = np.random.default_rng(0), 3 * size

    def tensor(*shape, dtype="float16"):
        return convert(rng.uniform(0.5, 2, shape).astype(dtype))

    def state(*shape):
        return tensor(*shape, dtype="float32")

    rounding = {"stochastic": None, "saturate": None}
    result = {"out": None, "out_dtype": None, **rounding}
    layer = {"activation": "silu", "math": "default", **result}
    norm = {"eps": 1e-3, "weight_offset": 1.0, **result}
    geometry = {"stride": 1, "padding": 1, "dilation": 1, "groups": 1}
    matrix = {"x": tensor(rows, 32)}
    # fmt: off
    arguments = {
        "cast": lambda: dict(matrix, dtype="bfloat16", **result),
        "quantize": lambda: dict(
            matrix, dtype="float8_e4m3fn", block=(2, 16), scale=None, scale_dtype=None,
            zero_point=False, power_of_two=False, out=None, **rounding),
        "scaled_add": lambda: dict(matrix, y=tensor(32), a=0.5, b=tensor(1), **rounding),
        "reduce": lambda: dict(
            partials=[tensor(rows, 32), tensor(rows, 32)], bias=tensor(32), activation="gelu",
            layout="rows", **result),
        "layer_norm": lambda: dict(
            matrix, weight=tensor(32), bias=tensor(32), residual=tensor(rows, 32), **norm),
        "rms_norm": lambda: dict(matrix, weight=tensor(32), residual=state(rows, 32), **norm),
        "rope": lambda: dict(
            x=tensor(2, rows, 32), cos=state(rows, 12), sin=state(rows, 12), interleaved=False,
            **result),
        "linear": lambda: dict(
            matrix, w=tensor(48, 32), bias=tensor(48), add=tensor(rows, 48),
            gate=tensor(48, 32), gate_bias=tensor(48), output_scale=None, **layer),
        "grouped_linear": lambda: dict(
            matrix, w=tensor(4, 48, 32), experts=convert(rng.integers(0, 4, (rows, 2))),
            bias=tensor(4, 48), gate=tensor(4, 48, 32), gate_bias=tensor(4, 48), add=tensor(48),
            **layer),
        "matmul": lambda: dict(a=tensor(2, rows, 32), b=tensor(32, 48), math="default", **result),
        "conv2d": lambda: dict(
            x=tensor(1, rows, 2, 16), w=tensor(16, 3, 3, 16), bias=tensor(16), add=tensor(16),
            output_scale=tensor(16), **geometry, **layer),
        "attention": lambda: dict(
            q=tensor(1, 2, rows, 16), k=tensor(1, 1, 40, 16), v=tensor(1, 1, 40, 16), scale=0.25,
            mask=tensor(40), causal=True, q_offset=5, kv_lengths=convert(np.array([39])),
            window=(None, 3), softcap=20.0, sinks=tensor(2), return_lse=True, math="default",
            q_starts=None, kv_starts=None, pages=None, report=None, **result),
        "append_kv": lambda: dict(
            k_cache=tensor(3, 2, rows, 16), v_cache=tensor(3, 2, rows, 8), k=tensor(2, rows, 16),
            v=tensor(2, rows, 8), kv_lengths=[rows + 1], q_starts=convert(np.array([0, rows])),
            kv_starts=None, pages=convert(np.array([[2, 0]])), given_scales=False, **rounding),
        "softmax_block": lambda: dict(
            scores=tensor(rows, 32), scale=0.5, keys=31, layout="rows", **result),
        "merge_block": lambda: dict(
            acc=state(rows, 32), acc_max=state(rows), acc_sum=state(rows), values=tensor(rows, 32),
            row_max=state(rows), row_sum=state(rows), first=False, last=True, layout="rows"),
        "merge_attention": lambda: dict(
            outs=[tensor(rows, 32), tensor(rows, 32)], lses=[state(rows), state(rows)], **result),
    }[name]()
    # fmt: on
    return Call(getattr(ht, name), arguments)


NAMES = [
    *("cast", "quantize", "scaled_add", "reduce", "layer_norm", "rms_norm", "rope"),
    *("linear", "grouped_linear", "matmul", "conv2d"),
    *("attention", "append_kv", "softmax_block", "merge_block", "merge_attention"),
]
TAKE_OUT = [name for name in NAMES if "out_dtype" in make_call(name).arguments]


def tensors_in(value):
    if isinstance(value, ht.Scaled):
        return [value.data, value.scale]
    if isinstance(value, ht.Quantized):
        return tensors_in([value.codes, value.scale, value.zero, value.tensor_scale])
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if hasattr(value, "shape") else []


def contents(value):
    return [tensor.tobytes() for tensor in tensors_in(value)]
