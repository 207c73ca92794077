"""Measures the chosen rows, and publishes their tables and the README's chart."""

import re
import sys
import time
from collections.abc import Sequence
from itertools import chain
from statistics import geometric_mean

import torch
import transformers

import halftile as ht

from .. import chart, page
from ..environment import held_to_avx2
from ..peers.openvino import VERSION
from . import accelerated, cost, forward, generation, openvino, zoo
from .race import ACCELERATE, FREEZE, PEERS, ROUNDS, STOCK, Row, Target

COLUMNS = [*PEERS, ACCELERATE, FREEZE]
METHOD = f"""\
The contenders take turns for {ROUNDS} rounds, with the allocator untuned, and the best time counts.
In brackets is the output's RMS error against float32, over its RMS; generated logits lose their
mean first. ConvNeXt, Qwen3 and the UNet have random weights.

OpenVINO runs in {openvino.PRECISION} with the latency hint, a static shape and one request.
The padded texts have {min(zoo.MIXED_LENGTHS)} to {max(zoo.MIXED_LENGTHS)} tokens.
There `freeze` has `skip_padding=True`, and OpenVINO has a dynamic shape and gets them sorted into
buckets, of whichever size in {openvino.BUCKET_SIZES} is fastest.

Decoders run through `generate`. A later token is the mean of the {generation.STEPS} after the
first, and int8 is `weights="int8", head=True`. llama.cpp runs without halftile's back end, with or
without flash attention as suits it, and samples nothing. Its error comes from reading the same
tokens as one prompt."""


def _judged(ratio: float, target: Target | None) -> list[str]:
    if target is None:
        return ["", ""]
    return [f"{target.ratio:.1f} × {target.over}", "yes" if ratio >= target.ratio else "**no**"]


def _table(rows: Sequence[Row]) -> str:
    lines = [
        [
            row.name,
            *(row.results[column].cell if column in row.results else "" for column in COLUMNS),
            f"{row.over(STOCK):.2f}",
            f"{row.over(row.best_peer):.2f}",
            *_judged(row.over(row.target.over if row.target else STOCK), row.target),
        ]
        for row in rows
    ]
    header = ["Model", *COLUMNS, "Over PyTorch", "Over the best peer", "Target", "Met"]
    return page.table(header, lines) if lines else ""


def _means(rows: Sequence[Row]) -> str:
    ratios: dict[Target, list[float]] = {}
    for row in rows:
        if row.target:
            ratios.setdefault(row.target, []).append(row.over(row.target.over))
    means = {target: geometric_mean(some) for target, some in ratios.items() if len(some) > 1}
    lines = [
        [target.work, f"{mean:.2f}", f"{min(ratios[target]):.2f}", *_judged(mean, target)]
        for target, mean in means.items()
    ]
    return page.table(["Work", "Mean ratio", "Worst", "Target", "Met"], lines) if lines else ""


def _draw(rows: Sequence[Row]) -> None:
    chart.draw(
        "speed.svg",
        "Frozen models' speed over their fastest peer (* not tuned on)",
        {row.name + " *" * (not row.target): row.over(row.best_peer) for row in rows},
        [f"{row.best_peer} {row.results[row.best_peer].note}".strip() for row in rows],
    )


def run(chosen: re.Pattern[str]) -> None:
    if page.recording() and chosen.pattern:
        sys.exit("bench: RECORD=1 takes every row")
    zoo.quieten()
    is_chosen, start = chosen.search, time.monotonic()
    rows = []
    for row in chain(forward.rows(is_chosen), generation.rows(is_chosen)):
        ratio = f"{row.over(row.best_peer):.2f} × {row.best_peer}"
        print(f"[{time.monotonic() - start:3.0f} s] {row.name}: {ratio}", file=sys.stderr)
        rows.append(row)
    tuned, others = [row for row in rows if row.target], [row for row in rows if not row.target]
    tables = {
        "**Frozen models**": _table(tuned),
        "**Their geometric means**": _means(tuned),
        "**Frozen models that nothing was tuned on**": _table(others),
        "**The cost of freezing,** in bf16 and a fresh process. A call has 32 tokens, and SmolLM2 "
        "generates 4 more.\nThe peak is of resident memory, from freezing to the fourth call, less "
        "what the process held before loading.": cost.table(is_chosen),
        "**`accelerate` at other types.** FP8 weights have bf16 activations.": (
            accelerated.types_table(is_chosen)
        ),
        "**Other parts**": accelerated.parts_table(is_chosen),
    }
    parts = [f"{title}\n\n{table}" for title, table in tables.items() if table]
    if not parts:
        sys.exit("bench: no row matches")
    conditions = (
        f"{page.cpu_name()}; {ht.isa()}; threads: {ht.get_num_threads()}. Eager PyTorch "
        f"{torch.__version__}, transformers {transformers.__version__} and OpenVINO {VERSION}."
    )
    block = "models-avx2" if held_to_avx2() else "models"
    page.publish(block, "\n\n".join([conditions, METHOD, *parts]))
    if page.recording() and page.on_main_cpu() and not held_to_avx2():
        _draw([*tuned, *others])
