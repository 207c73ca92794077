"""llama.cpp and whisper.cpp with and without the back end: `make bench ONLY=llama`."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

import halftile as ht

from . import page
from .environment import held_to_avx2
from .gguf_models import PROGRAMS, SHAPES, path_of

PAGE = page.DOCS / "llama.md"
MODELS = {"135M": "smollm2", "1B": "1b", "Experts": "experts"}
TYPES = ("F16", "Q8_0", "Q4_0", "Q4_K_M")
ROUNDS = 3
LLAMA = {"GGML_BACKEND_PATH": "build-llama/libggml-halftile.so"}
WHISPER = {"GGML_BACKEND_PATH": "build-whisper/libggml-halftile.so"}
FAST = {"HALFTILE_GGML_FAST": "1"}
Settings = dict[str, str]


@dataclass(frozen=True)
class Test:
    title: str
    flags: str
    models: tuple[str, ...] = tuple(MODELS)
    rounds: int = ROUNDS


TESTS = [
    Test("Prompt of 512", "-p 512 -n 0 -r 2"),
    Test("Prompt of 4096", "-p 4096 -n 0 -r 1 --no-warmup", ("135M",), rounds=1),
    Test("Generating", "-p 0 -n 32 -r 3"),
    Test("Generating at depth 4096", "-p 0 -n 16 -d 4096 -r 8", rounds=1),
]


def run(command: list[object], settings: Settings) -> subprocess.CompletedProcess[str]:
    plain = {name: value for name, value in os.environ.items() if name not in LLAMA | FAST}
    done = subprocess.run(
        list(map(str, command)), env=plain | settings, capture_output=True, text=True
    )
    if done.returncode or ("loaded halftile" in done.stderr) != bool(settings):
        sys.exit(f"bench: {command[0]} failed, or did not load the back end:\n{done.stderr}")
    return done


def tokens_a_second(file: Path, flags: str, settings: Settings) -> float:
    command = [PROGRAMS / "llama-bench", "-m", file, "-t", ht.get_num_threads(), "-o", "json"]
    return float(max(json.loads(run([*command, *flags.split()], settings).stdout)[0]["samples_ts"]))


def check_answers(file: Path, settings: Settings) -> None:
    """llama-bench looks at no answer. A model without a tokenizer cannot be given a prompt."""
    with tempfile.TemporaryDirectory() as folder:
        command = [PROGRAMS / "llama-results", "-v", "-m", file, "-p", __doc__ * 4, "-o"]
        logits = []
        for number, each in enumerate([{}, settings]):
            run([*command, f"{folder}/{number}"], each)
            logits.append(gguf.GGUFReader(f"{folder}/{number}").tensors[1].data)
        if not np.linalg.norm(logits[1] - logits[0]) < 0.1 * np.linalg.norm(logits[0]):
            sys.exit(f"bench: the back end's logits are wrong for {file}")


def cell(test: Test, file: Path, dtype: str, settings: Settings) -> str:
    """They take turns, as a machine's speed drifts."""
    ways = [(test.flags, settings), (test.flags, {})]
    if test is TESTS[0]:
        ways += [(f"{test.flags} -fa off", {})]
        if dtype.startswith("Q4"):  # ggml repacks no other here
            ways += [(f"{flags} --repack 0", {}) for flags, _ in ways[1:]]
    rounds = [[tokens_a_second(file, *way) for way in ways] for _ in range(test.rounds)]
    ours, stock, *others = map(max, zip(*rounds))
    best = (
        f"; {ours / max(others):.1f}× {max(others):.0f}"
        if max(others, default=0) > 1.05 * stock
        else ""
    )
    return f"{ours:.0f}: **{ours / stock:.1f}×** {stock:.0f}{best}"


def llama_rows(is_chosen: Callable[[str], object]) -> Iterator[list[str]]:
    for title, name in MODELS.items():
        for dtype, extra in [("F16", FAST), *((dtype, {}) for dtype in TYPES)]:
            label = f"{title} {dtype}{', fast' if extra else ''}"
            if not is_chosen(label):
                continue
            file = path_of(name, dtype)
            if name not in SHAPES:
                check_answers(file, LLAMA | extra)
            tests = [test if title in test.models else None for test in TESTS]
            tests = [*tests[:2], None, None] if extra else tests  # it changes only prompts
            yield [
                label,
                *(cell(test, file, dtype, LLAMA | extra) if test else "" for test in tests),
            ]


def whisper_row(speech: str) -> list[str]:
    command = ["build-whisper/bin/whisper-cli", "-m", "build-whisper/models/ggml-model.bin"]
    command += ["-t", str(ht.get_num_threads()), "--no-timestamps", speech]
    rounds = [[run([*command], settings) for settings in (WHISPER, {})] for _ in range(ROUNDS)]
    if len({done.stdout for pair in rounds for done in pair}) != 1:
        sys.exit("bench: whisper.cpp heard something else with the back end")
    cells = []
    for part in "encode", "total":
        ours, stock = (
            min(float(re.findall(rf"{part} time = *(\S+) ms", done.stderr)[0]) for done in runs)
            for runs in zip(*rounds)
        )
        cells.append(f"{ours:.0f} ms: **{stock / ours:.1f}×** {stock:.0f} ms")
    return ["Whisper base, F16", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench.llama", description=__doc__)
    parser.add_argument("--rows", default="", help="a regular expression, such as '135M Q4'")
    parser.add_argument("speech", help="a WAV file")
    options = parser.parse_args()
    if page.recording() and options.rows:
        sys.exit("bench: RECORD=1 takes every row")
    is_chosen = re.compile(options.rows).search
    tables = [f"{page.cpu_name()}; {ht.isa()}; threads: {ht.get_num_threads()}."]
    if rows := list(llama_rows(is_chosen)):
        tables.append(page.table(["Model", *(test.title for test in TESTS)], rows))
    if is_chosen("Whisper base, F16"):
        tables.append(page.table(["Model", "Encoder", "In all"], [whisper_row(options.speech)]))
    block = "llama-avx2" if held_to_avx2() else "llama"
    is_in_manual = page.on_main_cpu() and not held_to_avx2()
    page.publish(block, "\n\n".join(tables), PAGE if is_in_manual else None)


if __name__ == "__main__":
    main()
