"""Measures where routes cross over, beside the tuned numbers that say so: `make crossovers`."""

import argparse
import ctypes
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import halftile as ht

from . import environment

if __name__ == "__main__":
    environment.establish(1)  # before torch loads

from . import ours, page
from .case import Case
from .cases.crossovers import Sweep, sweeps
from .measure import ROUNDS, accuracy
from .timer import Timing, c_clock, native

SOURCES = Path(__file__).parent.parent / "src"
ROUND_SECONDS = 0.003
HEADER = ["Number", "Today", "Sweep", "Small n", "Large n", "Measured", "Plan", "Plan's worst"]
LEGEND = """"Measured" is where a change of route would lose least, and "Plan" where today's plan
changes it. "Plan's worst" is the time of the plan's choice over the better route's."""


class _Probe(ctypes.Structure):
    """As in src/core/route.h."""

    _fields_ = (("forced", ctypes.c_char_p), ("taken", ctypes.c_char_p))


_probe = _Probe.in_dll(native, "bench_probe")


@dataclass(frozen=True)
class Point:
    size: int
    seconds: dict[str, float]  # by the route that ran, in the sweep's order
    planned: str  # which may be a third route
    planned_seconds: float

    def loss(self, route: str) -> float:
        return self.seconds[route] / min(self.seconds.values())


@contextmanager
def _probed_context() -> Iterator[None]:
    if native.bench_lend_probed_context() != 0:
        raise MemoryError("the benchmark could not make a context")
    try:
        yield
    finally:
        native.bench_end_loan()


def _route_taken(case: Case, prepared: ours.Prepared, forced: str | None) -> str:
    """Checks its answer too."""
    _probe.forced, _probe.taken = forced and forced.encode(), None
    prepared.out[...] = math.nan
    c_clock(prepared.run)(1)
    taken: str = (_probe.taken or b"").decode()
    answer = case.problem.sample(prepared.out, case.problem.result_axes)
    if not accuracy(case, answer, case.problem.exact(prepared.samples)).right:
        sys.exit(f"bench: halftile's answer is wrong for {case}, on the route {taken!r}")
    return taken


def _point(sweep: Sweep, size: int) -> Point | None:
    """None unless both routes accept the case."""
    case = sweep.case(size)
    prepared = ours.prepare(case, case.problem.operands())
    with _probed_context():
        planned, *taken = (_route_taken(case, prepared, route) for route in (None, *sweep.routes))
        if taken[0] == taken[1]:
            return None
        timings = {route: Timing([prepared.run], c_clock) for route in (*taken, planned)}
        for _ in range(ROUNDS):
            for route, timing in timings.items():
                _probe.forced = route.encode()
                timing.round(ROUND_SECONDS)
    seconds = {route: timings[route].seconds for route in taken}
    return Point(size, seconds, planned, timings[planned].seconds)


def _boundary(points: list[Point], count: int) -> str:
    """After so many of the points."""
    if count == 0:
        return f"below {points[0].size}"
    if count == len(points):
        return f"above {points[-1].size}"
    return f"{points[count - 1].size} to {points[count].size}"


def _cells(points: list[Point]) -> list[str]:
    """The boundary that loses least over the whole sweep is not moved by one noisy point."""
    small, large = points[0].seconds

    def total_loss(count: int) -> float:
        return sum(point.loss(small if i < count else large) for i, point in enumerate(points))

    measured = min(range(len(points) + 1), key=total_loss)
    planned = next((i for i, point in enumerate(points) if point.planned == large), len(points))
    others = sorted({point.planned for point in points} - {small, large})
    plan = _boundary(points, planned) + "".join(f", also {route}" for route in others)
    loss, size = max((p.planned_seconds / min(p.seconds.values()), p.size) for p in points)
    worst = f"{loss:.2f} at {size}" if loss > 1 else "none"
    return [small, large, _boundary(points, measured), plan, worst]


def _details(points: list[Point]) -> str:
    rows = [[str(p.size), *map(page.duration, p.seconds.values()), p.planned] for p in points]
    return page.table(["n", *points[0].seconds, "Plan"], rows)


def _tuned_numbers() -> dict[str, str]:
    text = "".join(header.read_text() for header in SOURCES.glob("*/tuning.h"))
    return dict(re.findall(r"(HT_\w+) = (\d+)", text))


def main() -> str | None:
    parser = argparse.ArgumentParser(prog="bench.crossovers", description=__doc__)
    parser.add_argument(
        "--rows", type=re.compile, help="a pattern in a number, sweep or route; shows every point"
    )
    pattern, today, rows = parser.parse_args().rows, _tuned_numbers(), []
    print(f"One thread of {page.cpu_name()}, in {ht.isa()}.\n{LEGEND}\n")
    for sweep in sweeps():
        title = ", ".join(filter(None, [sweep.number, sweep.what, *sweep.routes]))
        if pattern and not (pattern.search(title) or pattern.search(title.replace("×", "x"))):
            continue
        if sweep.number and sweep.number not in today:
            return f"bench: no tuning.h has {sweep.number}; update bench/cases/crossovers.py"
        points = [point for size in sweep.sizes if (point := _point(sweep, size))]
        points = [point for point in points if list(point.seconds) == list(points[0].seconds)]
        number = [sweep.number, today[sweep.number]] if sweep.number else ["a formula", ""]
        cells = _cells(points) if points else [*sweep.routes, "one does not run", "", ""]
        rows.append([*number, sweep.what, *cells])
        if pattern and points:
            print(title, _details(points), sep="\n\n", end="\n\n", flush=True)
    if not rows:
        return "bench: no row matches"
    print(page.table(HEADER, rows))
    return None


if __name__ == "__main__":
    sys.exit(main())
