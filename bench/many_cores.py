"""Plans for many threads, simulated on one core: `make bench ONLY=many-cores`."""

import argparse
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import halftile as ht

from . import environment

if __name__ == "__main__":
    environment.establish(1)  # before torch loads

from . import ours, page
from .case import Case, Group, matching
from .cases import many_cores
from .data import Array
from .problems import Problem
from .simulation import FORK_AND_JOIN_SECONDS, Plan

THREADS = 64
MOST_WORK = 1.5  # over one thread's
LONG_SECONDS = 300e-6  # a call that takes one thread so long should gain half the thread count
NOISE = 1.03
ROW_SECONDS = 0.12
REPEATS = 4  # in a row; the first one meets new scratch


@dataclass(frozen=True)
class Row:
    case: Case
    plans: list[Plan]  # the first is one thread's
    same_bits: bool

    def speed_up(self, plan: Plan) -> float:
        return self.plans[0].work / plan.span


@lru_cache(maxsize=1)
def _operands(problem: Problem) -> list[Array]:
    return problem.operands()


def measure(case: Case, counts: list[int], seconds: float) -> Row:
    prepared = ours.prepare(case, _operands(case.problem))
    plans = [Plan(threads) for threads in (1, *counts)]
    answers: set[bytes] = set()
    deadline = time.perf_counter() + seconds
    while not answers or time.perf_counter() < deadline:
        for plan in plans:
            prepared.out[...] = float("nan")
            plan.time(prepared.run, REPEATS)
            answers.add(prepared.out.tobytes())
    return Row(case, plans, len(answers) == 1)


def _scaling(row: Row) -> dict[str, str]:
    one, many = row.plans
    work, speed_up = many.work / one.work, row.speed_up(many)
    misses = ["work"] * (work >= MOST_WORK)
    misses += ["speed-up"] * (one.work >= LONG_SECONDS and speed_up < many.threads / 2)
    return {
        "one thread": page.duration(one.work),
        "work": f"{work:.2f}",
        "workers": str(many.workers),
        "tasks": " + ".join(str(len(phase.tasks)) for phase in many.phases),
        "serial": page.duration(many.serial),
        "speed-up": f"{speed_up:.1f}",
        "misses": ", ".join(misses),
    }


def _more_threads(row: Row) -> dict[str, str]:
    _, fewer, more = row.plans
    cells = {f"speed-up on {plan.threads}": f"{row.speed_up(plan):.1f}" for plan in (fewer, more)}
    return cells | {"misses": "slower" * (more.span > NOISE * fewer.span)}


def _table(group: Group, rows: list[Row], describe: Callable[[Row], dict[str, str]]) -> str:
    cells = [
        {group.title: str(row.case), **describe(row), "bits": "" if row.same_bits else "DIFFER"}
        for row in rows
    ]
    return page.table(list(cells[0]), [list(row.values()) for row in cells])


def main() -> str | None:
    parser = argparse.ArgumentParser(prog="bench.many_cores", description=__doc__)
    parser.add_argument("--rows", type=re.compile, help='a pattern found in "<group>: <row>"')
    parser.add_argument("--threads", type=int, default=THREADS, help="to plan for")
    parser.add_argument("--seconds", type=float, default=ROW_SECONDS, help="for each row")
    given = parser.parse_args()
    if page.recording() and (given.rows or given.threads != THREADS):
        return "bench: RECORD=1 takes the whole family; drop ROWS and THREADS"

    parts = [
        f"**Simulated**: plans for {given.threads} threads, with each task timed "
        f"on one core of {page.cpu_name()}, in `{ht.isa()}`. Each parallel phase is charged "
        f"{page.duration(FORK_AND_JOIN_SECONDS)} to fork and join. Work is over one thread's."
    ]
    print(parts[0], end="\n\n")
    measured: list[Row] = []
    met = 0
    for groups, counts, describe in [
        (many_cores.batch_of_one(), [given.threads], _scaling),
        (many_cores.uneven_counts(), [12, 16], _more_threads),
    ]:
        for group in matching(groups, given.rows):
            rows = [measure(case, counts, given.seconds) for case in group.cases]
            parts.append(_table(group, rows, describe))
            print(parts[-1], end="\n\n", flush=True)
            measured += rows
            met += sum(not describe(row)["misses"] for row in rows)
    if not measured:
        return "bench: no row matches"
    if wrong := [str(row.case) for row in measured if not row.same_bits]:
        return f"bench: the bits depend on the thread count for {'; '.join(wrong)}"
    page.publish("summary-many-cores", f"Simulated, {met} of {len(measured)} rows meet the target.")
    if page.recording():
        page.write("many-cores", "\n\n".join(parts))
    return None


if __name__ == "__main__":
    sys.exit(main())
