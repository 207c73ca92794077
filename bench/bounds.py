"""The least time that the machine's limits allow a case."""

import math

import halftile as ht

from . import limits, ours
from . import problems as p
from .case import Case
from .data import FP8, LOW_BIT

SMALL = 2**14  # elements, below which the call's own cost is the limit


def _arithmetic(case: Case) -> str:
    """The fastest that the case is allowed, of those that the CPU has."""
    strict = case.math == "strict" or (case.math == "default" and case.out == "f32")
    if case.math == "int8" or (case.low_bit and case.problem.cold):
        allowed = ["f32", "int16", "int8"]  # few rows can be exact in several slices of int8
    elif strict or isinstance(case.problem, p.HostileAttention):
        allowed = ["f32"]
    elif case.math == "fast" or isinstance(case.problem, p.Attention):
        allowed = ["f32", "int16"]
    else:
        exact_in_bf16 = all(form.dtype in ("bf16", *FP8, *LOW_BIT) for form in case.forms)
        allowed = ["f32", "bf16"] if exact_in_bf16 else ["f32"]
    rates = limits.multiply_adds_per_second()
    return max(allowed, key=lambda arithmetic: rates.get(arithmetic, 0))


def _plain_loop(prepared: ours.Prepared) -> tuple[str, float]:
    *tensors, out = (
        x.data if isinstance(x, ht.Scaled) else x for x in (*prepared.operands, prepared.out)
    )
    sources = [x for x in tensors if x.size == out.size]
    return "loop", limits.plain_loop_seconds([x.ravel("K") for x in sources], out.ravel("K"))


def least_time(case: Case, prepared: ours.Prepared) -> tuple[str, float] | None:
    """The limit's name, and the time."""
    problem = case.problem
    if max(math.prod(problem.shape(axes)) for axes in problem.operand_axes) < SMALL:
        return None
    if isinstance(problem, p.Streaming):
        return _plain_loop(prepared)
    if isinstance(problem, p.Append):
        return None
    arithmetic = _arithmetic(case)
    bounds = [(arithmetic, problem.multiply_adds / limits.multiply_adds_per_second()[arithmetic])]
    if problem.cold:
        nbytes = sum(operand.nbytes for operand in prepared.operands) * problem.share_read
        bounds.append(("read", nbytes / limits.bytes_read_per_second()))
    return max(bounds, key=lambda bound: bound[1])
