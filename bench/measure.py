"""Measures cases: halftile, the peers, and everyone's error."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import halftile as ht

from . import bounds, limits, ours, peers
from . import problems as p
from .case import Case, Group, Ourselves, Peers
from .data import Array, numpy_type
from .timer import Timing, c_clock, scratch_bytes

Entry = tuple[str, str]  # a peer and a type

ROUNDS = 3  # apart in time, so that one disturbance cannot spoil a figure
CONTENDING = 2  # a peer this many times behind the best gets only the first round

# A right answer's RMS error is within so many floors, plus a part of the answer's RMS.
FLOORS = 1.6  # stochastic rounding is at 1.41, and truncation at 2
PEER_SLACK = {"f32": 1e-3, "f16": 4e-3, "bf16": 2e-2}  # it rounds its operands too
OWN_FLOORS = 4
OWN_SLACK = {"default": 1e-5, "strict": 1e-5, "fast": 1e-3}
FLUSHED = 2.0**-120  # the RMS of a sum of subnormals, which products and attention may drop


class Fields(NamedTuple):
    """Whom a row shows the fastest of."""

    best: set[Entry]
    pytorch: set[Entry]  # at the same type


@dataclass(frozen=True)
class Own:
    c_seconds: float
    python_seconds: float
    error: float  # RMS, over the answer's
    floor: float  # the same, of the exact answer rounded to the result's type
    right: bool
    limit: tuple[str, float] | None  # its name, and the time that it allows
    fast_share: float | None
    scratch_bytes: int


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
    twin_scratch_bytes: int | None = None  # on a smaller case

    @property
    def ratio(self) -> float | None:
        """Peers are called from Python, so it is our time from Python that counts."""
        return self.rival.seconds / self.own.python_seconds if self.rival else None

    @property
    def share(self) -> float | None:
        return self.own.limit[1] / self.own.c_seconds if self.own.limit else None


def _rms(values: Array) -> float:
    return math.sqrt(np.mean(values**2))


def _error(answer: Array, exact: Array) -> float:
    return _rms(answer - exact) / (_rms(exact) or 1)


def _floor(exact: Array, dtype: str) -> float:
    return _error(exact.astype(numpy_type(dtype)).astype(np.float64), exact)


class Accuracy(NamedTuple):
    error: float
    floor: float
    right: bool


def accuracy(case: Case, answer: Array, exact: Array) -> Accuracy:
    """Of halftile's answer."""
    scale = _rms(exact) if isinstance(case.problem, p.Quantize) else 1
    error, floor = _error(answer, exact), _floor(exact / scale, case.out)
    allowed = OWN_FLOORS * floor + OWN_SLACK[case.math]
    if not isinstance(case.problem, p.Streaming):
        allowed += FLUSHED / (_rms(exact) or 1)
    return Accuracy(error, floor, error <= allowed)


def _copies(problem: p.Problem, nbytes: int) -> int:
    return math.ceil(limits.uncached_bytes() / nbytes) if problem.cold else 1


class OwnTrial:
    """halftile on one case."""

    def __init__(self, case: Case, values: list[Array]) -> None:
        self.case = case
        self.first = ours.prepare(case, values)
        self.answer = self.first.sample_answer()  # before repeats pile up in place
        copies = _copies(case.problem, sum(operand.nbytes for operand in self.first.operands))
        runs = [self.first.run] + [ours.prepare(case, values).run for _ in range(copies - 1)]
        self.from_c, self.from_python = Timing(runs, c_clock), Timing(runs)
        self.limits: list[tuple[str, float]] = []

    def round(self, seconds: float) -> None:
        usual = ht.get_num_threads()
        ht.set_num_threads(self.case.threads or usual)
        self.from_c.round(seconds)
        self.from_python.round(seconds)
        ht.set_num_threads(usual)
        if limit := bounds.least_time(self.case, self.first):
            self.limits.append(limit)

    def outcome(self) -> Own:
        case, first = self.case, self.first
        error, floor, right = accuracy(case, self.answer, case.problem.exact(first.samples))
        return Own(
            c_seconds=self.from_c.seconds,
            python_seconds=self.from_python.seconds,
            error=error,
            floor=floor,
            right=right,
            scratch_bytes=scratch_bytes(first.run),
            fast_share=first.fast_share() if isinstance(case.problem, p.Attention) else None,
            limit=min(self.limits, key=lambda limit: limit[1], default=None),
        )


def _is_right(problem: p.Problem, dtype: str, answer: Array, exact: Array) -> bool:
    target = problem.target if isinstance(problem, p.Cast | p.Quantize) else dtype
    slack = 0 if isinstance(problem, p.Cast) else PEER_SLACK[dtype]
    error = _error(problem.sample(answer, problem.result_axes), exact)
    return error <= FLOORS * _floor(exact, target) + slack


def _contenders(timings: list[tuple[Entry, Timing]], entries: set[Entry]) -> list[Timing]:
    allowed = [timing for entry, timing in timings if entry in entries]
    best = min((timing.seconds for timing in allowed), default=0)
    return [timing for timing in allowed if timing.seconds <= CONTENDING * best]


class Bench:
    def __init__(self, peer_names: Iterable[str], seconds: float) -> None:
        self.peer_names = tuple(peer_names)
        self.seconds = seconds  # for each round of a timing
        self.uncounted: set[str] = set()  # peers' wrong answers in the last run
        self.owns: dict[Case, Own] = {}
        self.rivals: dict[p.Problem, list[Rival]] = {}

    def _peer_timings(
        self, problem: p.Problem, values: list[Array], entries: set[Entry]
    ) -> Iterator[tuple[Entry, Timing]]:
        """One for each way in which these peers get the right answer."""
        exact = problem.exact(list(map(problem.sample, values, problem.operand_axes)))
        for name, dtype in sorted(entries):
            copies = _copies(problem, sum(x.size for x in values) * numpy_type(dtype).itemsize)
            for recipe in peers.load(name).recipes(problem, values, dtype):
                call = recipe()
                if not _is_right(problem, dtype, call.answer(), exact):
                    self.uncounted.add(f"{peers.title(name)} {dtype} on {problem}")
                    continue
                others = [recipe() for _ in range(copies - 1)]
                for other in others:
                    other.run()  # weights may be prepared on first use
                yield (name, dtype), Timing([copy.run for copy in (call, *others)])

    def _measure(self, problem: p.Problem, cases: set[Case], fields: list[Fields]) -> None:
        values = problem.operands()
        trials = [OwnTrial(case, values) for case in sorted(cases, key=repr)]
        entries = {entry for field in fields for entry in field.best | field.pytorch}
        timings = list(self._peer_timings(problem, values, entries))
        remaining = {timing for _, timing in timings}
        for _ in range(ROUNDS):
            turns: list[OwnTrial | Timing] = [*trials, *remaining]
            for turn in turns:
                turn.round(self.seconds)
            remaining = {t for field in fields for t in _contenders(timings, field.best)}
        self.owns |= {trial.case: trial.outcome() for trial in trials}
        self.rivals[problem] = [Rival(*entry, timing.seconds) for entry, timing in timings]

    def _fields(self, case: Case, against: Peers) -> Fields:
        names = set(against.names) & set(self.peer_names)
        pytorch = itertools.product(names & {"pytorch"}, [case.dtype])
        return Fields(set(itertools.product(names, against.types_for(case))), set(pytorch))

    def _fastest(self, case: Case, field: set[Entry]) -> Rival | None:
        allowed = (r for r in self.rivals[case.problem] if (r.name, r.dtype) in field)
        return min(allowed, key=lambda rival: rival.seconds, default=None)

    def _row(self, case: Case, group: Group) -> Row:
        against = group.against
        if isinstance(against, Ourselves):
            twin = self.owns[against.twin(case)]
            rival = Rival(against.name, "", against.times * twin.python_seconds)
            scratch = twin.scratch_bytes if against.times > 1 else None
            return Row(case, self.owns[case], rival, None, twin_scratch_bytes=scratch)
        best, pytorch = (self._fastest(case, field) for field in self._fields(case, against))
        return Row(case, self.owns[case], best, pytorch)

    def run(self, groups: Sequence[Group]) -> list[list[Row]]:
        """Goes problem by problem, so that the times in a ratio are taken close together."""
        cases: dict[p.Problem, set[Case]] = defaultdict(set)
        fields: dict[p.Problem, list[Fields]] = defaultdict(list)
        for group in groups:
            for case in group.cases:
                cases[case.problem].add(case)
                if isinstance(group.against, Ourselves):
                    twin = group.against.twin(case)
                    cases[twin.problem].add(twin)
                else:
                    fields[case.problem].append(self._fields(case, group.against))
        self.uncounted.clear()
        limits.multiply_adds_per_second.cache_clear()  # the clock drifts over minutes
        for problem, its_cases in cases.items():
            self._measure(problem, its_cases, fields[problem])
        return [[self._row(case, group) for case in group.cases] for group in groups]
