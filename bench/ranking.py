"""Reports drawn cases: every row, worst first, and how the ratios are spread."""

from collections.abc import Sequence
from statistics import geometric_mean, median

from . import page, report
from .measure import Bench, Row
from .problems import Cast, ScaledAdd

HEADER = ["Family", "Cases", "Mean ratio", "Median", "At 1.0 or more", "Below 0.8", "Worst"]
RECORDED_ROWS = 10


def _is_view(row: Row) -> bool:
    """Peers are spared such layouts."""
    return any(form.layout in ("pitched", "transposed", "nchw") for form in row.case.forms)


def _is_stochastic(row: Row) -> bool:
    """No peer has a kernel for it, so its ratios would carry a family's mean."""
    problem = row.case.problem
    return isinstance(problem, Cast | ScaledAdd) and problem.stochastic


def _line(name: str, ratios: Sequence[float]) -> list[str]:
    return [
        name,
        str(len(ratios)),
        f"{geometric_mean(ratios):.2f}",
        f"{median(ratios):.2f}",
        f"{sum(ratio >= 1 for ratio in ratios) / len(ratios):.0%}",
        str(sum(ratio < 0.8 for ratio in ratios)),
        f"{min(ratios):.2f}",
    ]


def _summary(families: dict[str, list[Row]], rows: list[Row]) -> str:
    parts = {
        name: [row for row in family if not _is_stochastic(row)]
        for name, family in families.items()
    }
    parts |= {
        "Stochastic rounding": list(filter(_is_stochastic, rows)),
        "**All**": rows,
        "Those with dense operands": [row for row in rows if not _is_view(row)],
        "Those with strided views": [row for row in rows if _is_view(row)],
    }
    ratios = {name: [row.ratio for row in part if row.ratio] for name, part in parts.items()}
    ratios["All, on torch tensors"] = [
        row.rival.seconds / row.on_torch.python_seconds
        for row in rows
        if row.rival and row.on_torch
    ]
    return page.table(HEADER, [_line(*item) for item in ratios.items() if item[1]])


def publish(seed: int, families: dict[str, list[Row]], bench: Bench) -> None:
    rows = report.worst_first(row for family in families.values() for row in family)
    heading = f"`make bench SEED={seed}`\n\n{report.conditions(bench)}"
    summary = _summary(families, rows)
    print(heading, report.table(rows), summary, sep="\n\n")
    if page.recording():
        worst = report.table(rows[:RECORDED_ROWS])
        page.write("drawn", f"{heading}\n\n{summary}\n\n**The worst rows**\n\n{worst}")
