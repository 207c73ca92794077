"""What a call and its threads cost."""

from dataclasses import replace

from .. import problems as p
from ..case import PYTORCH, Group, Ourselves, Peers, case
from ..data import WHOLE, Form
from .linear import BLOCKS, packed
from .streaming import CACHED, cast, stages


def small() -> list[Group]:
    cases = [
        cast("f32", "f16", (1, 16)),
        cast("f32", "e4m3", (1, 16)),
        case(p.ScaledAdd(1, 16), "f16"),
        case(p.Reduce(1, 16, partials=2), "f16"),
        case(p.LayerNorm(1, 16), "f16"),
        case(p.RmsNorm(1, 16), "f16"),
        case(p.Quantize(1, 16, "e4m3", (1, WHOLE)), "f16"),
        *stages((1, 16), Form("f16")),
        case(p.MergeAttention(1, 16), "f16", "f16", "f32"),
        case(p.Linear(1, 4, 4), "f16"),
    ]
    on_tensors = [replace(row, kind="torch") for row in cases]
    return [
        Group("A call on 16 elements, from C", cases, seconds=200e-9, against=Peers(names=())),
        Group(
            "A call on 16 elements, from Python, against PyTorch",
            cases + on_tensors,
            ratio=1.0,
            against=PYTORCH,
        ),
    ]


def threads() -> list[Group]:
    cases = [
        cast("f32", "e4m3", (16, 1024)),
        cast("f32", "e4m3"),
        case(p.Reduce(*CACHED), "f16"),
        case(p.Attention(12, 197, 64), "f16"),
        case(p.Attention(1, 2048, 64, causal=True), "f16"),
        case(p.Attention(1, 1, 128, keys=32768), "f16"),
        case(p.Linear(1, 4096, 4096), "bf16", Form("e4m3", block=BLOCKS)),
        case(p.Linear(197, 3072, 768), "bf16", packed("bf16")),
        case(p.Conv(1, 14, 256, 256, (3, 3)), "f16", packed("f16")),
    ]
    one = Ourselves("one thread", lambda row: replace(row, threads=1))
    return [Group("All threads, against one", cases, ratio=0.95, against=one)]
