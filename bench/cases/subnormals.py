"""Each operation on data whose inputs, intermediate values or results are subnormal."""

import math
from dataclasses import replace

import ml_dtypes

from .. import problems as p
from ..case import Case, Flood, Group, Ourselves, case
from ..data import FP8, FULL_NAMES, TYPES, WHOLE, WIDE, Form

SHAPE = 256, 1024
ORDINARY = Ourselves("ordinary data", lambda row: replace(row, flood=None))
WIDE_SCORES = 40  # a deviation at which many exponentials fall below 2^-126
DEEP_TAIL = 6  # the same, for GELU of a sum


def _tiny(dtype: str) -> float:
    """The deviation at which nearly every value is subnormal, and few are zero."""
    return float(ml_dtypes.finfo(FULL_NAMES[dtype]).smallest_normal) / 4


def _flooded(row: Case, what: str, *factors: float) -> Case:
    return replace(row, flood=Flood(what, factors))


def _inputs(row: Case, count: int = 1) -> Case:
    return _flooded(row, "inputs", *[_tiny(row.forms[0].dtype)] * count)


def _casts() -> list[Case]:
    def cast(source: str, target: str, stochastic: bool = False) -> Case:
        return case(p.Cast(*SHAPE, source, target, stochastic), source)

    rows = [_inputs(cast(source, "f16" if source == "f32" else "f32")) for source in TYPES]
    rows += [_flooded(cast("f32", target), "results", _tiny(target)) for target in TYPES[1:]]
    rows += [_flooded(cast("f32", to, True), "results", _tiny(to)) for to in TYPES[1:4]]
    return rows + [_inputs(case(p.Quantize(*SHAPE, "e4m3", (1, WHOLE)), dtype)) for dtype in WIDE]


def _arithmetic(dtype: str) -> list[Case]:
    tiny = _tiny(dtype)
    reduce = case(p.Reduce(*SHAPE), dtype)
    softmax = case(p.SoftmaxBlock(*SHAPE), dtype)
    rows = [
        _inputs(case(p.ScaledAdd(*SHAPE, a=0.5), dtype), 2),  # so that repeats keep x small
        _inputs(reduce, 5),
        _flooded(reduce, "tails", *[DEEP_TAIL] * 4),
        _inputs(softmax),
        _flooded(softmax, "weights", WIDE_SCORES),
        _flooded(case(p.MergeBlock(*SHAPE), dtype, "f32"), "values", tiny, 1, 1, tiny),
        _inputs(case(p.MergeAttention(*SHAPE), dtype, dtype, "f32"), 2),
    ]
    for norm in (case(p.LayerNorm(*SHAPE), dtype), case(p.RmsNorm(*SHAPE), dtype)):
        rows += [_inputs(norm), _flooded(norm, "squares", math.sqrt(tiny))]
        rows += [_flooded(norm, "weights", 1, tiny, tiny)]
    return rows


def _attention(dtype: str) -> list[Case]:
    cache = _tiny(dtype)
    rows = []
    for problem in (p.Attention(4, 256, 64), p.Attention(8, 1, 128, keys=2048, key_heads=2)):
        row = case(problem, dtype if dtype in WIDE else "f16", dtype)
        rows += [_flooded(row, "keys", 1, cache), _flooded(row, "values", 1, 1, cache)]
        if dtype in WIDE:
            rows += [_flooded(row, "scores", *[math.sqrt(cache)] * 2)]
            rows += [_flooded(row, "weights", WIDE_SCORES / 2)]
    return rows


def _products(problems: list[p.Problem]) -> list[Case]:
    rows = []
    for problem in problems:
        for dtype in (*WIDE, *FP8[:2]):
            tiny = _tiny(dtype)
            row = case(
                problem, dtype, Form(dtype, "dense" if isinstance(problem, p.Matmul) else "packed")
            )
            rows += [_inputs(row), _flooded(row, "weights", 1, tiny)]
            if dtype in WIDE:
                rows += [_flooded(row, "products", *[math.sqrt(tiny / 32)] * 2)]
    return rows


def floods() -> list[Group]:
    linear = [p.Linear(1, 1024, 1024), p.Linear(128, 512, 512), p.Matmul(8, 128, 128, 128)]
    conv: list[p.Problem] = [
        p.Conv(1, 28, 64, 64, (3, 3)),
        p.Conv(1, 28, 128, 128, (1, 1)),
        p.Conv(1, 56, 64, 64, (3, 3), groups=64),
    ]
    work = {
        "casts": _casts(),
        "arithmetic": [row for dtype in WIDE for row in _arithmetic(dtype)],
        "attention": [row for dtype in (*WIDE, *FP8[:2]) for row in _attention(dtype)],
        "linear and matmul": _products(linear),
        "convolution": _products(conv),
    }
    return [
        Group(
            f"Subnormals in {name}, against ordinary data",
            rows,
            0.5,
            against=ORDINARY,
            worst_rows=3,
        )
        for name, rows in work.items()
    ]
