"""A decoder under llama.cpp's own CPU code, without halftile's back end."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import gguf
import torch

import halftile as ht

from ..gguf_models import PROGRAMS, path_of
from ..llama import run
from .race import Contender


def _run(program: str, file: Path, flash: str, *flags: object) -> str:
    common = ["-m", file, "-t", ht.get_num_threads(), "-c", 1024, "-fa", flash]
    return run([PROGRAMS / program, *common, *flags], {}).stdout


def _turn(file: Path, flash: str, prompt: int, steps: int, repeats: int) -> list[float]:
    sizes = ["-npp", ",".join([str(prompt)] * repeats), "-ntg", steps, "-npl", 1]
    printed = _run("llama-batched-bench", file, flash, *sizes, "--output-format", "jsonl")
    runs = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    return [min(each["t_pp"] for each in runs), min(each["t_tg"] for each in runs) / steps]


def _logits(file: Path, flash: str, text: str, tokens: list[int]) -> torch.Tensor:
    with tempfile.NamedTemporaryFile() as out:
        _run("llama-results", file, flash, "-p", text, "-o", out.name)
        read, logits = (tensor.data for tensor in gguf.GGUFReader(out.name, "c").tensors)
    if read.tolist() != tokens:
        raise SystemExit(f"bench: llama.cpp splits the text into other tokens for {file}")
    return torch.from_numpy(logits).view(len(tokens), -1)


def contenders(
    column: str,
    model: str,
    types: Sequence[str],
    text: str,
    tokens: list[int],
    prompt: int,
    repeats: int,
    parts: Callable[[torch.Tensor], Sequence[torch.Tensor]],
) -> Iterator[Contender]:
    """Times the first `prompt` tokens, and a step after them. `parts` takes the steps' logits."""

    def answers(file: Path, flash: str) -> Sequence[torch.Tensor]:
        return parts(_logits(file, flash, text, tokens)[prompt - 1 :])

    for dtype in types:
        file = path_of(model, dtype)
        for flash in "on", "off":
            turn = partial(_turn, file, flash, prompt, len(tokens) - prompt, repeats)
            yield Contender(column, turn, partial(answers, file, flash), dtype)
