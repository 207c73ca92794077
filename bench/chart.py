"""The charts of the README and the manual."""

from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure

import halftile as ht

from . import page

AHEAD, BEHIND, INK = "#2a78b5", "#c9752b", "#333333"
LONGEST_BAR = 8


def draw(name: str, title: str, ratios: dict[str, float], peers: Sequence[str] = ()) -> None:
    """One bar for each kind of work. A bar that would dwarf the others runs off the edge."""
    figure = Figure(figsize=(8, 0.9 + 0.25 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = [AHEAD if ratio >= 1 else BEHIND for ratio in ratios.values()]
    axes.barh(list(ratios), list(ratios.values()), height=0.66, color=colours)
    edge = min((1.55 if peers else 1.12) * max([1, *ratios.values()]), LONGEST_BAR)
    for place, ratio in enumerate(ratios.values()):
        inside = ratio > (0.66 if peers else 0.92) * edge
        figures = f"{ratio:.2f}" if ratio < 1 else f"{ratio:.1f}"
        axes.annotate(
            f"{figures} × {peers[place]}" if peers else figures,
            (min(max(ratio, 1), edge), place),
            xytext=(-4 if inside else 4, 0),
            textcoords="offset points",
            color="white" if inside else INK,
            ha="right" if inside else "left",
            va="center",
        )
    axes.axvline(1, color=INK, linewidth=1)
    axes.set(xlim=(0, edge), ylim=(len(ratios) - 0.4, -0.6))
    axes.set_xlabel(f"{page.cpu_name()}; threads: {ht.get_num_threads()}", color=INK, size=9)
    axes.tick_params(length=0, colors=INK)
    axes.spines[:].set_visible(False)
    figure.suptitle(title, color=INK)
    with matplotlib.rc_context({"svg.hashsalt": "halftile"}):  # the same figures, the same file
        figure.savefig(page.DOCS / name, metadata={"Date": None})
