"""Turns measured rows into tables and verdicts."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean

import halftile as ht

from . import limits, page, peers
from .case import Group, Ourselves
from .cases import FAMILIES
from .environment import held_to_avx2
from .measure import Bench, Rival, Row
from .page import duration

Summary = dict[str, list[list[str]]]  # each family's lines

SPARE_SCRATCH_BYTES = 2**20  # a larger case may take another route, with blocks of its own
MOST_FLOORS = 100  # beyond which the result's rounding is no part of its error
ROW_HEADER = ["Case", "C", "Python", "Against", "Its time (error)", "Ratio", "PyTorch", "ggml"]
ROW_HEADER += ["Of limit", "Error (floors)", "On pairs", "Scratch"]
SUMMARY_HEADER = ["Family", "Work", "Mean ratio", "Worst", "Of limit (worst)", "Target", "Met"]
CHART, CHART_TITLE = "kernels.svg", "Speed over the fastest peer, at the peer's best type"


def _rival_name(rival: Rival) -> str:
    unheld = held_to_avx2() and rival.name in peers.UNHOLDABLE
    return f"{peers.title(rival.name)} {rival.dtype}".strip() + "†" * unheld


def _scratch_growth(row: Row) -> str:
    if row.twin_scratch_bytes is None:
        return ""
    return f"{row.twin_scratch_bytes / 1000:,.0f} → {row.own.scratch_bytes / 1000:,.0f} kB"


def _error(error: float) -> str:
    return f"{error:.1e}" if error else "0"


def _time_and_error(rival: Rival | None) -> str:
    return f"{duration(rival.seconds)} ({_error(rival.error)})" if rival else ""


def _cells(row: Row) -> list[str]:
    own, rival = row.own, row.rival
    alike = row.alike and row.alike.name
    floors = f" ({own.error / own.floor:.1f})" if 0 < own.error < MOST_FLOORS * own.floor else ""
    return [
        str(row.case),
        duration(own.c_seconds),
        duration(own.python_seconds),
        _rival_name(rival) if rival else "",
        _time_and_error(rival),
        f"{row.ratio:.2f}" if rival else "",
        *(_time_and_error(row.alike) if alike == name else "" for name in ("pytorch", "ggml")),
        f"{row.share:.0%} {own.limit[0]}" if own.limit else "",
        _error(own.error) + floors + ("" if own.right else " WRONG"),
        "" if own.fast_share is None else f"{own.fast_share:.0%}",
        _scratch_growth(row),
    ]


def worst_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row.ratio or math.inf)


def table(rows: Sequence[Row]) -> str:
    return page.table(ROW_HEADER, list(map(_cells, rows)))


def _target(group: Group) -> str:
    parts = [
        group.ratio and f"{group.ratio:.2f}".removesuffix("0"),
        group.share and f"{group.share:.0%} of limit",
        group.seconds and f"{duration(group.seconds)} from C",
    ]
    return " or ".join(part for part in parts if part)


def _is_met(group: Group, rows: Sequence[Row], ratios: list[float], shares: list[float]) -> bool:
    own = isinstance(group.against, Ourselves)
    typical: Callable[[list[float]], float] = min if own or group.every_row else geometric_mean
    reached = (
        (ratios and typical(ratios) >= (group.ratio or math.inf))
        or (shares and typical(shares) >= (group.share or math.inf))
        or max(row.own.c_seconds for row in rows) <= (group.seconds or 0)
    )
    least = 1 if (group.ratio or 0) > 1 else 0.95
    level = own or group.every_row or all(ratio >= least for ratio in ratios)
    lean = all(
        row.own.scratch_bytes <= group.against.times * row.twin_scratch_bytes + SPARE_SCRATCH_BYTES
        for row in rows
        if isinstance(group.against, Ourselves) and row.twin_scratch_bytes is not None
    )
    return reached and level and lean and all(row.own.right for row in rows)


def _link(family: str) -> str:
    return f"[{family}]({page.pages()[-1].name}#{family})"


def verdict(name: str, group: Group, rows: Sequence[Row]) -> list[str]:
    ratios = [row.ratio for row in rows if row.ratio]
    shares = [row.share for row in rows if row.share]
    judged = (group.ratio and ratios) or group.share or group.seconds
    return [
        _link(name),
        group.title,
        f"{geometric_mean(ratios):.2f}" if ratios else "",
        f"{min(ratios):.2f}" if ratios else "",
        f"{geometric_mean(shares):.0%} ({min(shares):.0%})" if shares else "",
        _target(group),
        ("yes" if _is_met(group, rows, ratios, shares) else "**no**") if judged else "",
    ]


def conditions(bench: Bench) -> str:
    rates = limits.multiply_adds_per_second()
    peaks = ", ".join(f"{kind} {2e-9 * rate:.0f}" for kind, rate in rates.items())
    used = {name: peers.load(name) for name in bench.peer_names if name in bench.met}
    versions = ", ".join(f"{peers.title(name)} {peer.VERSION}" for name, peer in used.items())
    unheld = " and ".join(map(peers.title, peers.UNHOLDABLE))
    sentences = [
        f"{page.cpu_name()}; {ht.isa()}; threads: {ht.get_num_threads()}.",
        f"Limits: {peaks} GFLOP/s; read {1e-9 * limits.bytes_read_per_second():.0f} GB/s.",
        versions and f"Peers: {versions}.",
        held_to_avx2() and f"{unheld} cannot be held to AVX2, so they run only on request (†).",
        bench.uncounted and f"Wrong, so not counted: {'; '.join(sorted(bench.uncounted))}.",
    ]
    return "\n".join(sentence for sentence in sentences if isinstance(sentence, str) and sentence)


def family(name: str, groups: Sequence[Group], tables: Sequence[list[Row]], bench: Bench) -> None:
    parts = [conditions(bench)]
    for group, rows in zip(groups, tables):
        title = f"**{group.title}**"
        if group.worst_rows and page.recording():
            title += f" (the worst {group.worst_rows} of {len(rows)} rows)"
            rows = worst_first(rows)[: group.worst_rows]
        parts += [title, table(rows)]
    print(f"## {name}", *parts, sep="\n\n", end="\n\n", flush=True)
    if page.recording() and not held_to_avx2():  # of such a run, only the summary is kept
        page.write(name, "\n\n".join(parts))


def _recorded_lines(block: str) -> list[list[str]]:
    rows = [line for line in page.read(block).splitlines() if line.startswith("|")]
    cells = [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]
    named = [dict(zip(cells[0], row)) for row in cells[2:]]
    return [[row.get(column, "") for column in SUMMARY_HEADER] for row in named]


def summary(measured: Summary, bench: Bench) -> None:
    print(page.table(SUMMARY_HEADER, [line for lines in measured.values() for line in lines]))
    if not page.recording():
        return
    block = "summary-avx2" if held_to_avx2() else "summary"
    recorded = _recorded_lines(block)
    lines = [
        line
        for name in FAMILIES
        for line in measured.get(name) or [old for old in recorded if old[0] == _link(name)]
    ]
    text = page.table(SUMMARY_HEADER, lines)
    if held_to_avx2():
        page.write(block, f"{conditions(bench)}\n\n{text}")
        return
    if page.on_main_cpu():
        from .chart import draw  # matplotlib takes a second to load

        charted = {
            group.title for groups in FAMILIES.values() for group in groups() if group.charted
        }
        ratios = {work: float(ratio) for _, work, ratio, *_ in lines if work in charted}
        draw(CHART, CHART_TITLE, ratios)
        text = f"![{CHART_TITLE}]({CHART})\n\n{text}"
    page.write(block, text)
