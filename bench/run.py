"""Chooses the cases, measures them and reports."""

import re
import sys

from . import cliffs, page, report
from .case import matching
from .cases import FAMILIES, drawn
from .environment import held_to_avx2
from .measure import Bench, Row
from .peers import TITLES, UNHOLDABLE

ROUND_SECONDS, DRAWN_ROUND_SECONDS = 0.012, 0.006


def _choose(what: str, given: list[str] | None, known: list[str]) -> list[str]:
    """A word stands for the names that begin with it and a dash, as well as for itself."""
    if given is None:
        return known
    chosen: list[str] = []
    for word in given:
        found = [name for name in known if f"{name}-".startswith(f"{word}-")]
        if not found:
            sys.exit(f"bench: there is no {what} {word!r}; choose from {', '.join(known)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def _peers(given: list[str] | None) -> list[str]:
    if given is None and held_to_avx2():
        return [name for name in TITLES if name not in UNHOLDABLE]
    return [] if given == ["none"] else _choose("peer", given, list(TITLES))


def _fixed(bench: Bench, only: list[str] | None, rows: re.Pattern[str] | None) -> list[Row]:
    summary: report.Summary = {}
    measured: list[Row] = []
    for name in _choose("family", only, list(FAMILIES)):
        if groups := matching(FAMILIES[name](), rows):
            tables = bench.run(groups)
            report.family(name, groups, tables, bench)
            summary[name] = [report.verdict(name, *pair) for pair in zip(groups, tables)]
            measured += [row for table in tables for row in table]
    if measured:
        report.summary(summary, bench)
    return measured


def _drawn(
    bench: Bench, only: list[str] | None, rows: re.Pattern[str] | None, seed: int, count: int
) -> list[Row]:
    families = _choose("family", only, list(drawn.DRAWS))
    groups = matching(drawn.groups(seed, count, families), rows)
    measured = [row for table in bench.run(groups) for row in table]
    if measured:
        cliffs.publish(seed, measured, bench)
    return measured


def run(
    only: list[str] | None,
    rows: re.Pattern[str] | None,
    peers: list[str] | None,
    seed: int | None,
    count: int,
    seconds: float | None,
) -> str | None:
    """Gives what went wrong, if anything. A missed target is not an error; a wrong answer is."""
    if page.recording() and (rows or peers):
        return "bench: RECORD=1 takes whole families with every peer; drop ROWS and PEERS"
    if page.recording() and seed is not None and (only or held_to_avx2()):
        return "bench: RECORD=1 takes a whole draw on the best instruction set"
    usual = ROUND_SECONDS if seed is None else DRAWN_ROUND_SECONDS
    bench = Bench(_peers(peers), usual if seconds is None else seconds)
    measured = _fixed(bench, only, rows) if seed is None else _drawn(bench, only, rows, seed, count)
    if not measured:
        return "bench: no row matches"
    wrong = [str(row.case) for row in measured if not row.own.right]
    return f"bench: halftile's answer is wrong for {'; '.join(wrong)}" if wrong else None
