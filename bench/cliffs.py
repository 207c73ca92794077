"""Reports drawn cases, worst first. They are there to find cliffs, and give no score."""

from . import page, report
from .measure import Bench, Row

LEAST_SECONDS = 20e-6  # below which a call's fixed costs decide its ratio
LEAST_RATIO = 0.5
RECORDED_ROWS = 5


def publish(seed: int, rows: list[Row], bench: Bench) -> None:
    rows = report.worst_first(rows)
    long = [row for row in rows if row.ratio and row.own.python_seconds > LEAST_SECONDS]
    cliffs = sum(1 for row in long if row.ratio and row.ratio < LEAST_RATIO)
    heading = f"`make bench SEED={seed}`\n\n{report.conditions(bench)}"
    verdict = f"Cliffs in {len(rows)} cases: {cliffs}."
    if long:
        verdict += f" The worst rows over {LEAST_SECONDS * 1e6:.0f} µs:\n\n"
        verdict += report.table(long[: max(cliffs, RECORDED_ROWS)])
    print(heading, report.table(rows), verdict, sep="\n\n")
    if page.recording():
        page.write("drawn", f"{heading}\n\n{verdict}")
