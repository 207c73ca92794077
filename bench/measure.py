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
from .peers.call import Call
from .timer import Timing, c_clock, scratch_bytes

Entry = tuple[str, str]  # a peer and a type
Heat = tuple[p.Problem, str | None]  # what is timed together; see _heat

ROUNDS = 3  # apart in time, so that one disturbance cannot spoil a figure
CONTENDING = 2  # a peer this many times behind the best gets only the first round

# A right answer's RMS error is within so many floors, plus a part of the answer's RMS.
FLOORS = 1.6  # stochastic rounding is at 1.41, and truncation at 2
PEER_SLACK = {"f32": 1e-3, "f16": 4e-3, "bf16": 2e-2}  # it rounds its operands too
INT8_PEER_SLACK = 0.15  # one scale for all activations loses a tenth to their outliers
OWN_FLOORS = 4
OWN_SLACK = {"default": 1e-5, "strict": 1e-5, "fast": 1e-3, "int8": 2**-6}
FLUSHED = 2.0**-120  # the RMS of a sum of subnormals, which products and attention may drop


class Fields(NamedTuple):
    """Whom a row shows the fastest of."""

    best: set[Entry]
    alike: set[Entry]  # at the same type: ggml on low-bit weights, and otherwise PyTorch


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
    error: float


@dataclass(frozen=True)
class Row:
    case: Case
    own: Own
    rival: Rival | None
    alike: Rival | None  # at the same type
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
    products = 2 if isinstance(case.problem, p.Gated) else 1
    allowed = OWN_FLOORS * floor + products * OWN_SLACK[case.math]
    if not isinstance(case.problem, p.Streaming):
        allowed += FLUSHED / (_rms(exact) or 1)
    return Accuracy(error, floor, error <= allowed)


class OwnTrial:
    """halftile on one case."""

    def __init__(self, case: Case, values: list[Array]) -> None:
        self.case = case
        self.first = ours.prepare(case, values)
        self.answer = self.first.sample_answer()  # before repeats pile up in place
        runs = ours.rotation(case, values, self.first)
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


class PeerTrial(NamedTuple):
    entry: Entry
    timing: Timing
    error: float


def _peer_error(problem: p.Problem, dtype: str, call: Call, x: Array, exact: Array) -> float | None:
    """None if the answer is wrong. Quantized weights are taken at their own values."""
    answer = problem.sample(call.answer(), problem.result_axes)
    if isinstance(problem, p.Layer) and call.quantized:
        exact = problem.exact([x, *map(problem.sample_weights, call.quantized)])
        allowed = INT8_PEER_SLACK
    else:
        target = problem.target if isinstance(problem, p.Cast | p.Quantize) else dtype
        slack = 0 if isinstance(problem, p.Cast) else PEER_SLACK[dtype]
        allowed = FLOORS * _floor(exact, target) + slack
    error = _error(answer, exact)
    return error if error <= allowed else None


def _copies(problem: p.Problem, values: list[Array], dtype: str) -> int:
    bits = {"int8": 8, "int4": 4}.get(dtype) or 8 * numpy_type(dtype).itemsize
    return limits.copies(problem, sum(x.size for x in values) * bits // 8)


def _heat(case: Case) -> Heat:
    """A problem's cases go together, but memory would not hold the copies of every low-bit type."""
    return case.problem, case.low_bit if case.problem.cold else None


def _contenders(trials: list[PeerTrial], entries: set[Entry]) -> list[Timing]:
    allowed = [trial.timing for trial in trials if trial.entry in entries]
    best = min((timing.seconds for timing in allowed), default=0)
    return [timing for timing in allowed if timing.seconds <= CONTENDING * best]


class Bench:
    def __init__(self, peer_names: Iterable[str], seconds: float) -> None:
        self.peer_names = tuple(peer_names)
        self.seconds = seconds  # for each round of a timing
        self.met: set[str] = set()  # the peers that had a way in the last run
        self.uncounted: set[str] = set()  # their wrong answers
        self.owns: dict[Case, Own] = {}
        self.rivals: dict[Heat, list[Rival]] = {}

    def _peer_trials(
        self, problem: p.Problem, values: list[Array], entries: set[Entry]
    ) -> Iterator[PeerTrial]:
        """One for each way in which these peers get the right answer."""
        samples = list(map(problem.sample, values, problem.operand_axes))
        exact = problem.exact(samples)
        for name, dtype in sorted(entries):
            for recipe in peers.load(name).recipes(problem, values, dtype):
                self.met.add(name)
                call = recipe()
                error = _peer_error(problem, dtype, call, samples[0], exact)
                if error is None:
                    self.uncounted.add(f"{peers.title(name)} {dtype} on {problem}")
                    continue
                copies = 1 if call.solves else _copies(problem, values, dtype)
                others = [recipe() for _ in range(copies - 1)]
                for other in others:
                    other.run()  # weights may be prepared on first use
                timing = Timing([copy.run for copy in (call, *others)], solves=call.solves or 1)
                yield PeerTrial((name, dtype), timing, error)

    def _measure(self, heat: Heat, cases: set[Case], fields: list[Fields]) -> None:
        problem, _ = heat
        values = problem.operands()
        trials = [OwnTrial(case, values) for case in sorted(cases, key=repr)]
        entries = {entry for field in fields for entry in field.best | field.alike}
        rivals = list(self._peer_trials(problem, values, entries))
        remaining = {rival.timing for rival in rivals}
        for _ in range(ROUNDS):
            turns: list[OwnTrial | Timing] = [*trials, *remaining]
            for turn in turns:
                turn.round(self.seconds)
            remaining = {t for field in fields for t in _contenders(rivals, field.best)}
        self.owns |= {trial.case: trial.outcome() for trial in trials}
        self.rivals[heat] = [Rival(*r.entry, r.timing.seconds, r.error) for r in rivals]

    def _fields(self, case: Case, against: Peers) -> Fields:
        names = set(against.names) & set(self.peer_names)
        name, dtype = ("ggml", case.ggml_type) if case.low_bit else ("pytorch", case.dtype)
        alike = itertools.product(names & {name}, [dtype])
        return Fields(set(itertools.product(names, against.types_for(case))), set(alike))

    def _fastest(self, case: Case, field: set[Entry]) -> Rival | None:
        allowed = (r for r in self.rivals[_heat(case)] if (r.name, r.dtype) in field)
        return min(allowed, key=lambda rival: rival.seconds, default=None)

    def _row(self, case: Case, group: Group) -> Row:
        against = group.against
        if isinstance(against, Ourselves):
            twin = self.owns[against.twin(case)]
            rival = Rival(against.name, "", against.times * twin.python_seconds, twin.error)
            scratch = twin.scratch_bytes if against.times > 1 else None
            return Row(case, self.owns[case], rival, None, twin_scratch_bytes=scratch)
        best, alike = (self._fastest(case, field) for field in self._fields(case, against))
        return Row(case, self.owns[case], best, alike)

    def run(self, groups: Sequence[Group]) -> list[list[Row]]:
        """Goes heat by heat, so that the times in a ratio are taken close together."""
        cases: dict[Heat, set[Case]] = defaultdict(set)
        fields: dict[Heat, list[Fields]] = defaultdict(list)
        for group in groups:
            for case in group.cases:
                cases[_heat(case)].add(case)
                if isinstance(group.against, Ourselves):
                    twin = group.against.twin(case)
                    cases[_heat(twin)].add(twin)
                else:
                    fields[_heat(case)].append(self._fields(case, group.against))
        self.met.clear()
        self.uncounted.clear()
        limits.multiply_adds_per_second.cache_clear()  # the clock drifts over minutes
        for heat, its_cases in cases.items():
            self._measure(heat, its_cases, fields[heat])
        return [[self._row(case, group) for case in group.cases] for group in groups]
