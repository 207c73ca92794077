"""What freezing costs in time and memory. As a program, it prints one model's cells."""

import re
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers

import halftile.torch as htt

from .. import page
from . import zoo
from .race import IsChosen

MODELS = {"SmolLM2-135M": (zoo.SMOLLM2, "ForCausalLM"), "BERT": (zoo.BERT, "")}
FIRST_SHAPE, NEW_SHAPES = (1, 32), [(1, 33), (1, 7), (2, 32), (3, 20), (1, 200)]
HEADER = ["Model", "Freezing and the first call", "The second call", "Later calls"]
HEADER += ["Longest call on a new shape", "Its later calls", "Peak memory over the weights' size"]


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _cells(name: str, head: str) -> list[str]:
    inputs = {
        (n, length): zoo.texts(name, [length] * n) for n, length in [FIRST_SHAPE, *NEW_SHAPES]
    }
    # Importing the model's code is not a cost of its weights.
    getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    empty = _resident("VmRSS")
    model = zoo.pretrained(name, head)(torch.bfloat16)
    weights = sum(weight.nbytes for weight in model.parameters())
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading

    @torch.inference_mode()
    def call(shape: tuple[int, int]) -> float:
        start = time.perf_counter()
        if head:
            model.generate(**inputs[shape], min_new_tokens=4, max_new_tokens=4)
        else:
            model(**inputs[shape])
        return time.perf_counter() - start

    start = time.perf_counter()
    htt.freeze(model)
    first = time.perf_counter() - start + call(FIRST_SHAPE)
    second, *later = (call(FIRST_SHAPE) for _ in range(4))
    peak = (_resident("VmHWM") - empty) / weights
    calls = [[call(shape) for _ in range(3)] for shape in NEW_SHAPES]
    longest = max(calls, key=max)
    times = first, second, min(later), max(longest), min(longest)
    return [*map(page.duration, times), f"{peak:.2f}"]


def table(is_chosen: IsChosen) -> str:
    """Each model has a fresh process, where nothing has been imported, traced or allocated."""
    rows = []
    for title in MODELS:
        if is_chosen(name := f"Freezing {title}"):
            command = [sys.executable, "-m", __name__, title]
            cells = subprocess.check_output(command, text=True).splitlines()[-1].split("\t")
            rows.append([name, *cells])
    return page.table(HEADER, rows) if rows else ""


if __name__ == "__main__":
    zoo.quieten()
    print(*_cells(*MODELS[sys.argv[1]]), sep="\t")
