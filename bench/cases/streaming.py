"""Shapes are rows and columns."""

from dataclasses import replace

from .. import problems as p
from ..case import PYTORCH, Case, Group, Ourselves, case
from ..data import BLOCKS, FP8, HALVES, WHOLE, WIDE, Form

CACHED = 256, 1024  # 2^18 elements
LARGE = 8192, 4096  # 2^25
DENSE = Ourselves("dense", lambda row: row.laid_out("dense"))


def cast(
    source: Form | str, target: str, shape: tuple[int, int] = CACHED, stochastic: bool = False
) -> Case:
    dtype = source if isinstance(source, str) else source.dtype
    return case(p.Cast(*shape, dtype, target, stochastic), source)


def _to_nearest(row: Case) -> Case:
    assert isinstance(row.problem, p.Cast | p.ScaledAdd)
    return replace(row, problem=replace(row.problem, stochastic=False))


def casts() -> list[Group]:
    listed = [(wide, narrow) for wide in WIDE for narrow in FP8[:2]]
    fnuz = [("f32", "e4m3fnuz"), ("f16", "e5m2fnuz")]
    laid_out = [cast(Form("f32", "pitched"), "e4m3"), cast(Form("e4m3", "pitched"), "f16")]
    laid_out += [cast(Form("e4m3", block=block), "bf16") for block in BLOCKS]
    wide_pairs = [cast(source, target) for source in WIDE for target in WIDE if source != target]
    stochastic = [cast("f32", target, stochastic=True) for target in (*HALVES, "e4m3")]
    stochastic += [case(p.ScaledAdd(*CACHED, stochastic=True), dtype) for dtype in HALVES]
    transposed = [
        cast(Form(source, "transposed"), target)
        for source, target in [("f32", "e4m3"), ("f16", "f32"), ("e4m3", "bf16")]
    ]
    quantized = [
        case(p.Quantize(*CACHED, "e4m3", block), dtype)
        for block in BLOCKS
        for dtype in ("f32", "bf16")
    ]
    return [
        Group("Cast to FP8", [cast(*pair) for pair in listed + fnuz], ratio=3.0, charted=True),
        Group(
            "Cast from FP8",
            [cast(narrow, wide) for wide, narrow in listed],
            ratio=3.0,
            charted=True,
        ),
        Group("Cast from FP8, fnuz", [cast(narrow, wide) for wide, narrow in fnuz], ratio=3.0),
        Group("Cast, FP8 with a pitch or scales, against a plain cast", laid_out, ratio=3.0),
        Group("Cast between wider types", wide_pairs, ratio=2.0, share=0.8),
        Group("Quantize", quantized, ratio=3.0),
        Group(
            "Stochastic rounding, against PyTorch's recipe", stochastic, ratio=20.0, against=PYTORCH
        ),
        Group(
            "Stochastic rounding, against nearest",
            stochastic,
            ratio=0.5,
            against=Ourselves("nearest", _to_nearest),
        ),
        Group("Cast, transposed, against dense", transposed, ratio=1 / 3, against=DENSE),
    ]


def stages(shape: tuple[int, int], form: Form) -> list[Case]:
    return [case(p.SoftmaxBlock(*shape), form), case(p.MergeBlock(*shape), form, "f32")]


def arithmetic() -> list[Group]:
    add, reduce = p.ScaledAdd(*CACHED), p.Reduce(*CACHED)
    adds = [case(problem, dtype) for problem in (add, replace(add, a=0.9)) for dtype in HALVES]
    other_adds = [
        case(add, "bf16", y) for y in (Form("f32"), Form("e4m3"), Form("e4m3", block=(1, 32)))
    ]
    other_adds += [case(add, Form("f16", "pitched"))]
    other_adds += [case(replace(add, y_axes="c"), "f16"), case(replace(add, y_axes="r1"), "f16")]
    reductions = [
        case(reduce, form)
        for form in (*map(Form, HALVES), Form("f16", "panels"), Form("f16", "pitched"))
    ]
    other_reductions = [case(reduce, "f32"), case(reduce, "e4m3")]
    other_reductions += [case(p.Reduce(*CACHED, kind), "bf16") for kind in ("gelu", "silu", "relu")]
    norms = [
        case(norm(*shape), dtype)
        for norm in (p.LayerNorm, p.RmsNorm)
        for shape, dtypes in [(CACHED, WIDE), ((4096, 64), ["bf16"])]
        for dtype in dtypes
    ]
    residuals = [case(p.ResidualNorm(*CACHED), dtype) for dtype in WIDE]
    residuals += [case(p.ResidualNorm(*CACHED), "bf16", "bf16", "f32")]
    ropes = [
        case(rope, dtype, "f32")
        for rope in (
            p.Rope(512, 64, 8),
            p.Rope(512, 128),
            p.Rope(512, 128, interleaved=True),
            p.Rope(1, 128),
        )
        for dtype in ("f32", "bf16")
    ]
    blocks = [
        row for layout in ("dense", "panels") for row in stages((1024, 256), Form("f16", layout))
    ]
    blocks += [case(p.MergeAttention(2048, 128), "f16", "f16", "f32")]
    transposed = [
        case(add, "f16", Form("f16", "transposed")),
        case(p.RmsNorm(*CACHED), Form("f16", "transposed")),
    ]
    return [
        Group("Scaled add, 16-bit", adds, ratio=2.0, charted=True),
        Group("Scaled add, mixed, pitched and broadcast", other_adds, ratio=2.0),
        Group("Reduce + bias + GELU", reductions, ratio=2.0, charted=True),
        Group("Reduce, other types and activations", other_reductions, ratio=2.0),
        Group("Norms", norms, ratio=2.0, share=0.8, charted=True),
        Group("Norms of a residual", residuals, ratio=2.0),
        Group("Rope", ropes, ratio=2.0),
        Group("Attention's stages", blocks, ratio=2.0),
        Group(
            "Arithmetic, transposed, against dense",
            transposed,
            ratio=1 / 3,
            against=Ourselves("dense", lambda row: case(row.problem, "f16")),
        ),
    ]


def large() -> list[Group]:
    cases = [
        cast("f32", "e4m3", LARGE),
        cast("e4m3", "bf16", LARGE),
        cast("f32", "f16", LARGE),
        cast("f32", "bf16", LARGE, stochastic=True),
        case(p.Quantize(*LARGE, "e4m3", (1, WHOLE)), "bf16"),
        case(p.Quantize(*LARGE, "e4m3", (128, 128)), "bf16"),
        case(p.ScaledAdd(*LARGE), "f16"),
        case(p.ScaledAdd(*LARGE, stochastic=True), "bf16"),
        case(p.Reduce(*LARGE), "f16"),
        case(p.LayerNorm(*LARGE), "bf16"),
        case(p.RmsNorm(*LARGE), "f16"),
        case(p.ResidualNorm(*LARGE), "bf16"),
        *stages(LARGE, Form("f16")),
    ]
    return [
        Group("Streaming, 2^25 elements", cases, share=0.8, every_row=True),
        Group(
            "Cast, 2^25 elements, transposed, against dense",
            [cases[0].laid_out("transposed")],
            ratio=1 / 3,
            against=DENSE,
        ),
    ]
