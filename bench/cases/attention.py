"""Shapes are heads, length and head size."""

import math
from dataclasses import asdict, replace
from typing import Any

from ..case import F32_PEERS, NO_PEERS, PYTORCH, Case, Group, Ourselves, by_isa, case
from ..data import HALVES, WHOLE, Form, Layout
from ..problems import (
    Append,
    Attention,
    HostileAttention,
    LatentAttention,
    PaddedByBias,
    RealAttention,
    Sequences,
    UnevenAttention,
)

SHAPES = [(12, 197, 64), (16, 729, 72), (8, 2048, 64), (8, 2048, 128)]
INT8, SCALED_FP8 = (Form(dtype, block=(1, WHOLE)) for dtype in ("i8", "e4m3"))


def gaussian() -> list[Group]:
    return [
        Group(
            f"Attention, {'causal, ' * causal}{dtype}",
            [case(Attention(*shape, causal), dtype) for shape in SHAPES],
            ratio=by_isa(1.6, 2.0),
            charted=not causal,
        )
        for causal in (False, True)
        for dtype in HALVES
    ]


def real() -> list[Group]:
    models = [
        ("vit", range(12), Attention(12, 197, 64)),
        ("bert", range(12), Attention(12, 512, 64)),
        ("gpt2", range(12), Attention(12, 512, 64, causal=True)),
        ("smollm2", range(30), Attention(9, 512, 64, causal=True, key_heads=3)),
        ("whisper", range(4), Attention(6, 1500, 64)),  # the encoder
        ("whisper", range(5, 12, 2), Attention(6, 64, 64, keys=1500)),  # the decoder reading it
    ]

    def captured(dtype: str, model: str, layers: range, shape: Attention) -> Case:
        sizes: dict[str, Any] = asdict(shape) | {"batch": len(layers)}
        return case(RealAttention(**sizes, model=model, layers=layers, dtype=dtype), dtype)

    return [
        Group(
            f"Attention, real activations, {dtype}",
            [captured(dtype, *model) for model in models],
            ratio=by_isa(1.6, 2.0),
            charted=True,
        )
        for dtype in HALVES
    ]


def f32() -> list[Group]:
    hostile = [
        case(HostileAttention(*shape, dtype=dtype), dtype)
        for shape in SHAPES[:3]
        for dtype in HALVES
    ]
    uneven = [
        case(UnevenAttention(*shape, values=values), "f16")
        for shape in SHAPES[:3]
        for values in ("sparse", "outlying")
    ]
    plain = [case(Attention(*shape), "f32") for shape in SHAPES]
    strict = [replace(case(Attention(*shape), "f16"), math="strict") for shape in SHAPES]
    return [
        Group("Attention, data that the guard sends to f32", hostile, ratio=1.0),
        Group(
            "Attention, sparse or outlying values, against strict",
            uneven,
            ratio=1 / 1.2,
            against=Ourselves("strict", lambda row: replace(row, math="strict")),
        ),
        Group(
            "Attention, f32 and strict, against f32 peers",
            plain + strict,
            ratio=1.0,
            against=F32_PEERS,
        ),
    ]


def shapes() -> list[Group]:
    short = [Attention(12, length, 64) for length in (16, 32, 64, 128)]
    short += [Attention(12, 32, 64, batch=16), Attention(8, 77, 64, causal=True)]
    odd = [Attention(8, 300, size) for size in (17, 40, 80, 100, 256)]
    padded = [Attention(12, length, 64, batch=8, padded=True) for length in (64, 384)]
    long = Attention(1, 2048, 64, keys=32768)
    as_many_scores = Ourselves(
        "16 heads, 2048 keys", lambda row: replace(row, problem=Attention(16, 2048, 64))
    )
    interleaved = [case(Attention(*shape), Form("f16", "transposed")) for shape in SHAPES[:2]]

    def padded_by(hidden: float, queries: int) -> Attention:
        return PaddedByBias(8, queries, 64, keys=2048, mask="added", hidden=hidden)

    by_infinity = Ourselves(
        "-inf", lambda row: replace(row, problem=padded_by(-math.inf, row.problem.sizes["l"]))
    )
    return [
        *(
            Group(
                f"Attention, {title}, against PyTorch",
                [case(problem, dtype) for problem in problems for dtype in HALVES],
                ratio=1.0,
                against=PYTORCH,
            )
            for title, problems in [("short", short), ("odd head sizes", odd), ("padded", padded)]
        ),
        Group(
            "Attention, 32,768 keys, against as many scores at 2,048",
            [case(long, dtype) for dtype in HALVES],
            ratio=1 / 1.15,
            against=as_many_scores,
        ),
        Group(
            "Attention, [B, L, H, D] views, against dense",
            interleaved,
            ratio=0.95,
            against=Ourselves("dense", lambda row: row.laid_out("dense")),
        ),
        Group(
            "Attention, a mask of the lowest f16, against -inf",
            [case(padded_by(-65504, queries), "f16") for queries in (256, 2048)],
            ratio=1 / 1.2,
            against=by_infinity,
        ),
    ]


def _step(queries: int = 1, size: int = 128, key_heads: int = 8) -> Attention:
    return Attention(32, queries, size, keys=8192, key_heads=key_heads, cold=True)


def cache() -> list[Group]:
    steps = [_step(key_heads=heads) for heads in (8, 32)]
    scaled = [
        case(_step(size=size, key_heads=heads), "bf16", form)
        for size in (64, 128)
        for heads in (8, 32)
        for form in (INT8, SCALED_FP8)
    ]
    others = [case(_step(), "bf16", Form("i8", block=(1, 32))), case(_step(), "f16", INT8)]
    latent = [
        LatentAttention(heads, 1, 576, keys=4096, key_heads=1, value_size=512, cold=True)
        for heads in (128, 16)
    ]
    return [
        Group(
            "Attention, one query, 16-bit cache",
            [case(step, dtype) for step in steps for dtype in HALVES],
            ratio=2.0,
            share=0.8,
            charted=True,
        ),
        Group(
            "Attention, one query, FP8 cache",
            [case(step, "bf16", dtype) for step in steps for dtype in ("e4m3", "e5m2")],
            ratio=2.5,
            share=0.8,
            charted=True,
        ),
        Group("Attention, one query, a scale for each token", scaled, share=0.8),
        Group(
            "Attention, one query, a scale for each token, against bf16",
            scaled,
            ratio=1.5,
            against=Ourselves("bf16 cache", lambda row: case(row.problem, "bf16")),
        ),
        Group("Attention, one query, blocks of 32 or an f16 query", others),
        Group(
            "Attention, four queries",
            [
                case(_step(4), "bf16"),
                *(case(_step(4), "bf16", form) for form in (INT8, SCALED_FP8)),
            ],
            share=0.6,
        ),
        Group(
            "Attention, one query, latent, against PyTorch",
            [case(problem, "bf16") for problem in latent],
            ratio=1.0,
            against=PYTORCH,
        ),
    ]


def _sequences(heads: int, key_heads: int, size: int, *steps: tuple[int, int]) -> Sequences:
    queries, keys = map(sum, zip(*steps))
    return Sequences(heads, queries, size, True, keys, key_heads, steps=steps, cold=True)


def pages() -> list[Group]:
    bf16 = Form("bf16")
    work = [
        (_step(), bf16),
        (_step(), INT8),
        (Attention(9, 1, 64, keys=1024, key_heads=3, batch=16, cold=True), bf16),
        (Attention(32, 512, 128, causal=True, key_heads=8), bf16),
    ]

    def dense(row: Case) -> Case:
        return case(row.problem, "bf16", replace(row.form(1), layout="dense", page=None))

    layouts: list[tuple[str, Layout, int | None]] = [
        ("pages of 16", "dense", 16),
        ("pages of 16 as [P, page, H, D]", "transposed", 16),
        ("pages of 1", "dense", 1),
        ("[S, H, D] caches", "transposed", None),
    ]
    tokens = [(1, keys) for keys in range(100, 2000, 160)]
    drafts, prompts = [(4, 300), (5, 900), (3, 1500)], [(200, 200), (37, 37), (64, 576)]
    mixed = [
        _sequences(*heads, *steps)
        for heads in [(32, 8, 128), (9, 3, 64)]
        for steps in (tokens + drafts, tokens + drafts + prompts)
    ]
    return [
        *(
            Group(
                f"Attention, {title}, against dense",
                [
                    case(problem, "bf16", replace(form, layout=layout, page=page))
                    for problem, form in work
                ],
                ratio=0.9,
                against=Ourselves("dense", dense),
            )
            for title, layout, page in layouts
        ),
        Group(
            "Attention, packed sequences, against a call for each",
            [case(problem, Form("bf16", "packed"), "bf16") for problem in mixed],
            ratio=0.9,
            against=Ourselves("a call for each", lambda row: row.laid_out("dense")),
        ),
        Group(
            "Appending a token to each of 16 sequences",
            [case(Append(16, 8, 128), "bf16", form) for form in (bf16, INT8)],
            against=NO_PEERS,
        ),
    ]
