"""Measures cases: halftile, the peers, the machine's limit, and everyone's error."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

import halftile as ht

from . import limits, ours, peers
from . import problems as p
from .case import Case, Group, Ourselves, Peers
from .data import FP8, Array, numpy_type
from .peers.call import Call, Recipe
from .timer import best_time, c_clock

# A right answer's RMS error is within so many floors, plus a part of the answer's RMS.
FLOORS = 1.6  # stochastic rounding is at 1.41, and truncation at 2
PEER_SLACK = {"f32": 1e-3, "f16": 4e-3, "bf16": 2e-2}  # it rounds its operands too
OWN_FLOORS = 4
OWN_SLACK = {"default": 1e-5, "strict": 1e-5, "fast": 1e-3}


@dataclass(frozen=True)
class Own:
    c_seconds: float
    python_seconds: float
    error: float  # RMS, over the answer's
    floor: float  # the same, of the exact answer rounded to the result's type
    right: bool
    limit: tuple[str, float] | None  # its name, and the time that it allows
    fast_share: float | None


@dataclass(frozen=True)
class Rival:
    name: str
    dtype: str
    seconds: float


@dataclass(frozen=True)
class Row:
    case: Case
    own: Own
    rival: Rival | None
    pytorch: Rival | None  # at the same type

    @property
    def ratio(self) -> float | None:
        """Peers are called from Python, so it is our time from Python that counts."""
        return self.rival.seconds / self.own.python_seconds if self.rival else None

    @property
    def share(self) -> float | None:
        return self.own.limit[1] / self.own.c_seconds if self.own.limit else None


def _error(answer: Array, exact: Array) -> float:
    return float(np.linalg.norm(answer - exact) / np.linalg.norm(exact))


def _floor(exact: Array, dtype: str) -> float:
    return _error(exact.astype(numpy_type(dtype)).astype(np.float64), exact)


def _copies(problem: p.Problem, nbytes: int) -> int:
    return math.ceil(limits.uncached_bytes() / nbytes) if problem.cold else 1


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    usual = ht.get_num_threads()
    ht.set_num_threads(count or usual)
    yield
    ht.set_num_threads(usual)


def _arithmetic(case: Case) -> str:
    """The fastest that the case is allowed, of those that the CPU has."""
    strict = case.math == "strict" or (case.math == "default" and case.out == "f32")
    if strict or isinstance(case.problem, p.HostileAttention):
        allowed = ["f32"]
    elif case.math == "fast" or isinstance(case.problem, p.Attention):
        allowed = ["f32", "int16"]
    else:
        exact_in_bf16 = all(form.dtype in ("bf16", *FP8) for form in case.forms)
        allowed = ["f32", "bf16"] if exact_in_bf16 else ["f32"]
    rates = limits.multiply_adds_per_second()
    return max(allowed, key=lambda arithmetic: rates.get(arithmetic, 0))


def _plain_loop(prepared: ours.Prepared) -> tuple[str, float] | None:
    *tensors, out = (
        x.data if isinstance(x, ht.Scaled) else x for x in (*prepared.operands, prepared.out)
    )
    sources = [x for x in tensors if x.size == out.size]
    if out.size < 2**16:  # the call's own cost is what matters
        return None

    def dense(x: Array) -> Array:
        return x.ravel("K")

    return "loop", limits.plain_loop_seconds(list(map(dense, sources)), dense(out))


def _limit(case: Case, prepared: ours.Prepared) -> tuple[str, float] | None:
    problem = case.problem
    if isinstance(problem, p.Streaming):
        return _plain_loop(prepared)
    arithmetic = _arithmetic(case)
    bounds = [(arithmetic, problem.multiply_adds / limits.multiply_adds_per_second()[arithmetic])]
    if problem.cold:
        nbytes = sum(operand.nbytes for operand in prepared.operands)
        bounds.append(("read", nbytes / limits.bytes_read_per_second()))
    return max(bounds, key=lambda bound: bound[1])


class Bench:
    def __init__(self, peer_names: Iterable[str], seconds: float) -> None:
        self.peer_names = tuple(peer_names)
        self.seconds = seconds  # for each timing
        self.uncounted: set[str] = set()  # peers' wrong answers

    def _own(self, case: Case, values: list[Array]) -> Own:
        problem = case.problem
        first = ours.prepare(case, values)
        exact = problem.exact(first.samples)
        error = _error(first.sample_answer(), exact)
        floor = _floor(exact, case.out)
        right = error <= OWN_FLOORS * floor + OWN_SLACK[case.math]

        copies = _copies(problem, sum(operand.nbytes for operand in first.operands))
        runs = [first.run] + [ours.prepare(case, values).run for _ in range(copies - 1)]
        with _threads(case.threads):
            c_seconds = best_time(runs, self.seconds, c_clock)
            python_seconds = best_time(runs, self.seconds)
        fast_share = first.fast_share() if isinstance(problem, p.Attention) else None
        return Own(c_seconds, python_seconds, error, floor, right, _limit(case, first), fast_share)

    def _checked(self, problem: p.Problem, recipe: Recipe, dtype: str, exact: Array) -> Call | None:
        call = recipe()
        error = _error(problem.sample(call.answer(), problem.result_axes), exact)
        target = problem.target if isinstance(problem, p.Cast | p.Quantize) else dtype
        slack = 0 if isinstance(problem, p.Cast) else PEER_SLACK[dtype]
        return call if error <= FLOORS * _floor(exact, target) + slack else None

    def _rivals(
        self, problem: p.Problem, values: list[Array], entries: set[tuple[str, str]]
    ) -> list[Rival]:
        """Times these peers at these types."""
        exact = problem.exact(list(map(problem.sample, values, problem.operand_axes)))
        rivals: list[Rival] = []
        for name, dtype in sorted(entries):
            nbytes = sum(x.size for x in values) * numpy_type(dtype).itemsize
            for recipe in peers.load(name).recipes(problem, values, dtype):
                call = self._checked(problem, recipe, dtype, exact)
                if call is None:
                    self.uncounted.add(f"{peers.title(name)} {dtype} on {problem}")
                    continue
                calls = [call] + [recipe() for _ in range(_copies(problem, nbytes) - 1)]
                runs = [call.run for call in calls]
                for run in runs[1:]:
                    run()  # weights may be prepared on first use
                # A rival may be the best of its type, or of its library, for some group.
                kin = [rival.seconds for rival in rivals if rival.dtype == dtype]
                seconds = best_time(runs, self.seconds, to_beat=min(kin, default=math.inf))
                rivals.append(Rival(name, dtype, seconds))
        return rivals

    def _entries(self, case: Case, against: Peers | Ourselves) -> set[tuple[str, str]]:
        """The peers and types that a row is measured against."""
        if isinstance(against, Ourselves):
            return set()
        names = set(against.names) & set(self.peer_names)
        types = [case.problem.source] if isinstance(case.problem, p.Cast) else against.types
        return set(itertools.product(names, types))

    def run(self, groups: Sequence[Group]) -> list[list[Row]]:
        """Goes problem by problem, so that the times in a ratio are taken close together."""
        self.uncounted.clear()
        wanted: dict[p.Problem, dict[Case, set[tuple[str, str]]]] = {}
        for group in groups:
            for case in group.cases:
                entries = wanted.setdefault(case.problem, {}).setdefault(case, set())
                entries |= self._entries(case, group.against)
                if isinstance(group.against, Ourselves):
                    twin = group.against.twin(case)
                    wanted.setdefault(twin.problem, {}).setdefault(twin, set())
                elif "pytorch" in group.against.names and "pytorch" in self.peer_names:
                    entries.add(("pytorch", case.dtype))

        owns: dict[Case, Own] = {}
        rivals: dict[p.Problem, list[Rival]] = {}
        for problem, cases in wanted.items():
            values = problem.operands()
            owns |= {case: self._own(case, values) for case in cases}
            rivals[problem] = self._rivals(problem, values, set().union(*cases.values()))

        def fastest(case: Case, entries: set[tuple[str, str]]) -> Rival | None:
            allowed = (r for r in rivals[case.problem] if (r.name, r.dtype) in entries)
            return min(allowed, key=lambda rival: rival.seconds, default=None)

        def row(case: Case, against: Peers | Ourselves) -> Row:
            if isinstance(against, Ourselves):
                twin = owns[against.twin(case)]
                return Row(case, owns[case], Rival(against.name, "", twin.python_seconds), None)
            pytorch = fastest(case, {("pytorch", case.dtype)}) if against.names else None
            return Row(case, owns[case], fastest(case, self._entries(case, against)), pytorch)

        return [[row(case, group.against) for case in group.cases] for group in groups]
