"""Weights of 4 to 8 bits. Shapes are M, N and K. Against ggml, activations are f32."""

from collections.abc import Iterable
from dataclasses import replace

from ..case import Case, Group, Math, Ourselves, Peers, by_isa
from ..data import GGUF, INT4_GROUP, LOW_BIT, WHOLE, Form
from ..problems import Experts, Gated, Layer, Projection

MANY = [Projection(512, 4096, 4096), Projection(512, 14336, 4096), Projection(512, 8192, 2048)]
COMMON = ("Q4_0", "Q4_K", "Q8_0", "int4", "int8")
BLOCKS = {"int4": (1, INT4_GROUP), "int8": (1, WHOLE), "e4m3": (128, 128)}

FASTEST_IN_GGML = ("Q4_0", "Q4_K")  # with repacked weights, and with its tiled kernels
GGML_FASTEST = Peers(("ggml",), lambda row: (*FASTEST_IN_GGML, row.ggml_type))
GGML_ALIKE = Peers(("ggml",), lambda row: (row.ggml_type,))
INTEGER_PEERS = Peers(
    ("pytorch", "onnxruntime", "openvino", "ggml"), ("int8", "int4", *FASTEST_IN_GGML)
)


def rows(
    problems: Iterable[Layer], types: Iterable[str], math: Math = "default", x: str = "f32"
) -> list[Case]:
    """Weights as they lie, and packed. The K types need whole blocks of 256."""
    return [
        Case(problem, (Form(x), Form(dtype, layout, BLOCKS.get(dtype))), math)
        for problem in problems
        for dtype in types
        for layout in ("dense", "packed")
        if not dtype.endswith("_K") or problem.sizes["k"] % 256 == 0
    ]


def int8_math() -> list[Group]:
    return [
        Group(
            "Linear, many rows, int8 math, GGUF and FP4, against ggml's fastest type",
            rows(MANY, (*GGUF, "mxfp4", "nvfp4"), "int8"),
            ratio=by_isa(1.5, 1.8),
            against=GGML_FASTEST,
        ),
        *(
            Group(
                f"Linear, many rows, int8 math, {dtype} weights",
                rows(MANY, [dtype], "int8"),
                ratio=by_isa(1.5, None),
                share=by_isa(None, share),
                against=INTEGER_PEERS,
            )
            for dtype, share in [("int4", 1.0), ("int8", 0.85)]
        ),
    ]


def fast_math() -> list[Group]:
    problems = [*MANY, Projection(197, 3072, 768)]
    types = ("bf16", "e4m3", "Q4_K", "mxfp4", "int4", "int8")
    wide = by_isa("f32", "bf16")  # the peers' best type
    return [
        Group(
            f"Linear, many rows, fast math, any weights, against {wide} peers",
            rows(problems, types, "fast", x=wide),
            ratio=by_isa(1.5, 1.25),
            against=Peers(types=(wide,)),
        )
    ]


def _in_bf16(row: Case) -> Case:
    return replace(row, forms=(row.form(0), Form("bf16", row.form(1).layout)))


def default_math() -> list[Group]:
    return [
        Group(
            "Linear, many rows, low-bit weights, against bf16",
            rows(MANY[:1], LOW_BIT, x="bf16") + rows(MANY[1:], ("Q4_K", "int4"), x="bf16"),
            ratio=0.9,
            against=Ourselves("bf16", _in_bf16),
        )
    ]


def few_rows() -> list[Group]:
    shapes = [(4096, 4096), (1536, 576), (576, 576)]
    first, *others = [Projection(m, *shape, cold=True) for m in (1, 4) for shape in shapes]
    default = rows([first], (*LOW_BIT, "bf16")) + rows(others, (*COMMON, "bf16"))
    int8 = rows([first, *others], COMMON, "int8")
    fast = rows([first], COMMON, "fast")
    return [
        Group("Linear, 1 row, fast math, against ggml", fast, share=0.85, against=GGML_ALIKE),
        Group("Linear, 1 to 4 rows, against ggml", default, share=0.85, against=GGML_ALIKE),
        Group("Linear, 1 to 4 rows, int8 math, against ggml", int8, share=0.85, against=GGML_ALIKE),
    ]


def between() -> list[Group]:
    problems = [Projection(m, 4096, 4096, cold=True) for m in (8, 16)]
    return [
        Group(
            "Linear, 8 to 16 rows, 4-bit weights, int8 math, against ggml",
            rows(problems, ("Q4_0", "Q4_K", "MXFP4", "int4"), "int8"),
            ratio=2.0,
            against=GGML_ALIKE,
        )
    ]


def experts() -> list[Group]:
    """Those of Qwen3-30B-A3B."""
    one, many = (Experts(tokens, 128, 8, 768, 2048, cold=True) for tokens in (1, 512))
    types = ("Q4_0", "Q4_K", "MXFP4", "Q8_0")
    return [
        Group("Experts, one token", rows([one], types, "int8"), share=0.85, against=GGML_ALIKE),
        Group("Experts, 512 tokens", rows([many], types, "int8"), ratio=1.5, against=GGML_ALIKE),
    ]


def _ungated(row: Case) -> Case:
    assert isinstance(row.problem, Gated)
    return replace(row, problem=row.problem.half)


def gated() -> list[Group]:
    """Qwen3-0.6B's."""
    problems = [Gated(1, 3072, 1024, cold=True), Gated(512, 3072, 1024)]
    low_bit = rows(problems, ("Q4_0", "Q4_K", "Q8_0"), "int8")
    return [
        Group("Gated product, against ggml", low_bit, against=GGML_ALIKE),
        Group(
            "Gated product, against two plain ones",
            low_bit + rows(problems, ["bf16"], x="bf16"),
            against=Ourselves("two plain", _ungated, times=2),
        ),
    ]
