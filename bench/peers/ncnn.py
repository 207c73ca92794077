"""ncnn, as a network of one layer whose input and output stay in its own packed layout."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import ncnn
import numpy as np

import halftile as ht

from .. import problems as p
from ..data import Array, channels_first, channels_last
from . import ungrouped
from .call import Call, Recipe

VERSION = ncnn.__version__
AS_F32, AS_STORED = 0, 1  # for extract
RELU = 1
RAW_F32 = bytes(4)  # the tag before a layer's weights


def _network(
    dtype: str, layer: str, inputs: str, settings: dict[int, float], *weights: Array
) -> Any:
    """Inputs have one-letter names, and the result is "y"."""
    net = ncnn.Net()
    net.opt.num_threads = ht.get_num_threads()
    net.opt.use_bf16_storage = dtype == "bf16"
    net.opt.lightmode = False  # keeps the inputs
    numbered = " ".join(f"{key}={value}" for key, value in settings.items())
    lines = [f"Input {name} 0 1 {name}" for name in inputs]
    lines.append(f"{layer} y {len(inputs)} 1 {' '.join(inputs)} y {numbered}")
    net.load_param_mem("\n".join(["7767517", f"{len(lines)} {len(lines)}", *lines]))
    with tempfile.NamedTemporaryFile() as file:
        file.write(RAW_F32)
        file.writelines(np.ascontiguousarray(array).data for array in weights)
        file.flush()
        net.load_model(file.name)
    return net


def _forward(net: Any, mats: Sequence[Any], form: int = AS_STORED) -> Any:
    with net.create_extractor() as extractor:
        for name, mat in zip("abc", mats):
            extractor.input(name, mat)
        return extractor.extract("y", form)[1]


def _call(net: Any, dtype: str, items: Sequence[Sequence[Array]]) -> Call:
    """Runs the items of a batch in turn."""
    converter = _network(dtype, "ReLU", "a", {0: 1.0})  # a slope of 1 changes only the layout

    def stored(x: Array) -> Any:
        dense = np.ascontiguousarray(x)
        return _forward(converter, [ncnn.Mat(dense).clone()]).clone()

    batch = [list(map(stored, item)) for item in items]

    def run() -> None:
        for mats in batch:
            _forward(net, mats)

    return Call(run, lambda _: np.array([np.array(_forward(net, mats, AS_F32)) for mats in batch]))


def _conv(problem: p.Conv, dtype: str, x: Array, w: Array, *bias: Array) -> Call:
    (height, width), (top, left) = problem.kernel, problem.padding
    settings: dict[int, float] = {0: problem.outputs, 1: width, 11: height, 3: problem.stride}
    settings |= {2: problem.dilation, 4: left, 14: top, 6: w.size, 7: problem.groups}
    settings |= {5: len(bias), 9: RELU * problem.fused}
    layer = "ConvolutionDepthWise" if problem.groups > 1 else "Convolution"
    net = _network(dtype, layer, "a", settings, channels_first(w), *bias)
    return _call(net, dtype, [[image] for image in channels_first(x)]).then(channels_last)


def _inner_product(problem: p.Linear, dtype: str, x: Array, w: Array, *bias: Array) -> Call:
    settings: dict[int, float] = {0: problem.n, 1: len(bias), 2: w.size, 9: RELU * problem.fused}
    return _call(_network(dtype, "InnerProduct", "a", settings, w, *bias), dtype, [[x]])


def _gemm(problem: p.Linear, dtype: str, x: Array, w: Array) -> Call:
    # B is constant and transposed, and there is no C.
    settings: dict[int, float] = {3: 1, 5: 1, 6: 1, 8: problem.n, 9: problem.k, 10: -1}
    return _call(_network(dtype, "Gemm", "a", settings, w), dtype, [[x]])


def _attention(problem: p.Attention, dtype: str, *operands: Array) -> Call:
    net = _network(dtype, "SDPA", "abc", {6: problem.scale})
    return _call(net, dtype, list(zip(*ungrouped(problem, list(operands)))))


def recipes(problem: p.Problem, operands: list[Array], dtype: str) -> Iterator[Recipe]:
    if dtype == "f16":  # only on Arm
        return
    match problem:
        case p.Conv():
            yield partial(_conv, problem, dtype, *operands)
        case p.Linear():
            yield partial(_inner_product, problem, dtype, *operands)
            if not problem.fused:
                yield partial(_gemm, problem, dtype, *operands)
        case p.Attention(causal=False, needs_bias=False):
            yield partial(_attention, problem, dtype, *operands)
