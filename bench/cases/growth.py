"""Time and scratch when one size grows tenfold."""

from dataclasses import replace
from typing import Any

from .. import problems as p
from ..case import Case, Group, Ourselves, case
from ..data import WHOLE, Form

TIMES = 10
# Past the second cache already. The larger cases leave the third too, which the target allows for.
TALL, WIDE = (2048, 1024), (16, 2**17)


def _grown(row: Case, *sizes: str) -> Case:
    larger: dict[str, Any] = {size: TIMES * getattr(row.problem, size) for size in sizes}
    return replace(row, problem=replace(row.problem, **larger))


def tenfold() -> list[Group]:
    linear = case(p.Linear(256, 512, 1024), "bf16", Form("e4m3", block=(128, 128)))
    attention = case(p.Attention(2, 512, 64, keys=1024), "f16")
    conv = case(p.Conv(1, 56, 32, 32, (3, 3), width=56), "f16")
    sizes = [
        (case(p.Cast(*TALL, "f32", "e4m3"), Form("f32", "transposed")), "rows"),
        (case(p.Quantize(*WIDE, "e4m3", (1, WHOLE)), "bf16"), "columns"),
        (case(p.Quantize(*TALL, "e4m3", (128, 128)), "bf16"), "rows"),
        (case(p.Reduce(*TALL, partials=1), "f16"), "partials"),
        (case(p.LayerNorm(*WIDE), "f16"), "columns"),
        (case(p.SoftmaxBlock(*WIDE), "f16"), "columns"),
        (attention, "queries"),
        (attention, "keys"),
        (case(p.Attention(8, 1, 128, keys=8192, key_heads=2), "f16"), "keys"),
        (case(p.Attention(2, 2048, 64, causal=True, window=256), "f16"), "queries keys"),
        *((linear, size) for size in "mnk"),
        (case(p.Matmul(32, 64, 64, 64), "f16"), "batch"),
        *((conv, size) for size in ("batch", "width", "inputs", "outputs")),
        (case(p.Conv(1, 112, 64, 64, (3, 3), groups=64, width=112), "bf16"), "width"),
    ]
    smaller = {_grown(row, *names.split()): row for row, names in sizes}
    against = Ourselves("ten calls on a tenth", smaller.__getitem__, TIMES)
    return [Group("Ten times the size, against ten calls", list(smaller), 0.5, against=against)]
