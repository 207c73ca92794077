"""NumKong. It leaves threads to its caller, and releases the GIL for them."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numkong as nk
import numpy as np

import halftile as ht

from .. import problems as p
from ..data import Array, convert, zeros
from ..environment import held_to_avx2
from .call import Call, Recipe

VERSION = nk.__version__
Part = tuple[Callable[[], object], Array]  # a thread's work, and the result that it writes

pool = ThreadPoolExecutor(ht.get_num_threads())
if held_to_avx2():
    for capability, present in nk.get_capabilities().items():
        if present and capability not in ("serial", "haswell"):
            nk.disable_capability(capability)


def _shared(array: Array, dtype: str) -> Any:
    return nk.from_pointer(array.ctypes.data, array.shape, dtype, owner=array)


def _cast(problem: p.Cast, values: Array) -> Part:
    x = _shared(convert(values, problem.source), problem.source)
    out = zeros(values.shape, problem.target)
    return partial(nk.astype, x, problem.target, out=_shared(out, problem.target)), out


def _scaled_add(problem: p.ScaledAdd, dtype: str, *operands: Array) -> Part:
    arrays = [convert(operand, dtype) for operand in operands]
    x, y = (_shared(array, dtype) for array in arrays)
    return partial(nk.blend, x, y, alpha=problem.a, beta=problem.b, out=x), arrays[0]


def _linear(dtype: str, x: Array, w: Array) -> Part:
    out = zeros((len(x), len(w)), "f32")
    rows, weights = (_shared(convert(operand, dtype), dtype) for operand in (x, w))
    return partial(nk.dots_packed, rows, nk.dots_pack(weights), out=_shared(out, "f32")), out


def _call(part: Callable[..., Part], operands: list[Array], threads: int) -> Call:
    """Splits the operands along their first axis; the parts' results join along their last."""
    pieces = zip(*(np.array_split(operand, threads) for operand in operands))
    (own, *others), results = zip(*(part(*piece) for piece in pieces))

    def run() -> None:
        futures = [pool.submit(other) for other in others]
        own()
        for future in futures:
            future.result()

    return Call(run if others else own, lambda _: np.concatenate(results, -1))


def recipes(problem: p.Problem, operands: list[Array], dtype: str) -> Iterator[Recipe]:
    part: Callable[..., Part]
    split = [operand.ravel() for operand in operands]
    match problem:
        case p.Cast(stochastic=False) if "fnuz" not in problem.source + problem.target:
            part = partial(_cast, problem)
        case p.ScaledAdd(stochastic=False, y_axes="rc"):
            part = partial(_scaled_add, problem, dtype)
        case p.Linear(fused=False) if dtype != "f32":  # it sums f32 products in float64
            part, split = partial(_linear, dtype, operands[0]), operands[1:]
        case _:
            return
    yield partial(_call, part, split, ht.get_num_threads())
    if split[0].size < 2**22:  # where waking a thread may cost more than it gains
        yield partial(_call, part, split, 1)
