"""Chooses the cases, measures them and reports."""

import re
import sys
from dataclasses import replace

from . import page, report
from .case import Group
from .cases import FAMILIES, drawn
from .environment import held_to_avx2
from .measure import Bench
from .peers import TITLES, UNHOLDABLE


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


def _matching(groups: list[Group], pattern: re.Pattern[str]) -> list[Group]:
    def matches(text: str) -> bool:
        return bool(pattern.search(text.replace("×", "x")) or pattern.search(text))

    narrowed = (
        replace(group, cases=[case for case in group.cases if matches(f"{group.title}: {case}")])
        for group in groups
    )
    return [group for group in narrowed if group.cases]


def run(
    only: list[str] | None,
    rows: re.Pattern[str] | None,
    peers: list[str] | None,
    seed: int | None,
    seconds: float,
) -> str | None:
    """Gives what went wrong, if anything. A missed target is not an error; a wrong answer is."""
    if page.recording() and (rows or peers or seed is not None):
        return "bench: RECORD=1 takes whole families with every peer; drop ROWS, PEERS and SEED"
    bench = Bench(_peers(peers), seconds)
    if seed is None:
        families = {name: FAMILIES[name]() for name in _choose("family", only, list(FAMILIES))}
    else:
        families = {"drawn": [drawn.group(seed, _choose("family", only, list(drawn.DRAWS)))]}
    if rows:
        families = {
            name: kept for name, groups in families.items() if (kept := _matching(groups, rows))
        }
    if not families:
        return "bench: ROWS matches no row"

    summary: report.Summary = {}
    wrong: list[str] = []
    for name, groups in families.items():
        tables = bench.run(groups)
        if seed is not None:
            tables = [sorted(table, key=lambda row: row.ratio or 0) for table in tables]
        report.family(name, groups, tables, bench)
        summary[name] = [report.verdict(name, *pair) for pair in zip(groups, tables)]
        wrong += [str(row.case) for table in tables for row in table if not row.own.right]
    report.summary(summary, bench)
    return f"bench: halftile's answer is wrong for {'; '.join(wrong)}" if wrong else None
