"""Prints tables, and with RECORD=1 in the environment also writes them into the docs.

As a program, it publishes the Markdown on its input: `... | python3 -m bench.page <block>`.
"""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
SUMMARY, ROWS = DOCS / "performance.md", DOCS / "performance-rows.md"
MAIN_CPU = "AMD EPYC, family 26, model 2"  # whose figures those pages and the charts hold
NEW_PAGE = """# Performance on {cpu}

`make bench RECORD=1` writes these tables. [performance.md](performance.md) has the method.

## Summary

<!-- summary -->

<!-- /summary -->
"""


def recording() -> bool:
    return os.environ.get("RECORD") == "1"


def cpu_name() -> str:
    """Virtual machines often give only a brand, so the numbers of the model follow it."""
    facts = dict(re.findall(r"^(.+?)\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "model name" not in facts:
        return os.uname().machine
    numbers = [f"{key} {facts[key]}" for key in ("cpu family", "model") if key in facts]
    return ", ".join([facts["model name"], *numbers]).replace("cpu family", "family")


def on_main_cpu() -> bool:
    return cpu_name() == MAIN_CPU


def pages() -> list[Path]:
    """This CPU's, the one for rows last. No CPU's figures replace another's."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"\(\w+\)|family|model", "", cpu_name().lower()))
    return [SUMMARY, ROWS] if on_main_cpu() else [DOCS / f"performance-{'-'.join(words)}.md"]


def duration(seconds: float) -> str:
    for unit, size in (("ns", 1e-9), ("µs", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:#.3g}".rstrip(".") + f" {unit}"
    return f"{seconds:.2f} s"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table that also reads well in a terminal, less any column that is empty."""
    columns = [column for column in zip(header, *rows) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths)] for row in zip(*columns)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _split(block: str, page: Path | None = None) -> tuple[Path, str, str, str]:
    """A block's page, what stands before its text, that text, and the rest."""
    start, end = f"<!-- {block} -->\n", f"\n<!-- /{block} -->"
    for path in [page] if page else pages():
        whole = path.read_text() if path.exists() else NEW_PAGE.format(cpu=cpu_name())
        before, found, rest = whole.partition(start)
        if found:
            text, after = rest.split(end)
            return path, before + start, text, end + after
    return path, f"{whole}\n## {block}\n\n{start}", "", f"{end}\n"  # a new family


def read(block: str) -> str:
    return _split(block)[2]


def write(block: str, markdown: str, page: Path | None = None) -> None:
    path, before, _, after = _split(block, page)
    path.write_text(f"{before}\n{markdown.strip()}\n{after}")


def publish(block: str, markdown: str, page: Path | None = None) -> None:
    """Prints the text; when recording, it also replaces what stands between the block's markers."""
    print(markdown.strip(), end="\n\n", flush=True)
    if recording():
        write(block, markdown, page)


if __name__ == "__main__":
    piped = sys.stdin.read()
    if not piped.strip():
        sys.exit("bench.page: nothing came in to publish")
    publish(sys.argv[1], piped)
