"""Shapes are M, N and K."""

from ..case import ALL_PEERS, F32_PEERS, Group, Ourselves, Peers, by_isa, case, fast
from ..data import WHOLE, Form
from ..problems import Linear, Matmul

PER_ROW, BLOCKS = (1, WHOLE), (128, 128)
MANY = [Linear(197, 3072, 768), Linear(1024, 1024, 1024), Linear(32, 4096, 4096)]
# From memory, twice the bytes cannot win.
HALF_PEERS = Peers(types=("f16", "bf16"))


def packed(dtype: str, block: tuple[int, int] | None = None) -> Form:
    return Form(dtype, "packed", block)


def few_rows() -> list[Group]:
    up, *others = [
        Linear(1, 14336, 4096, cold=True),
        Linear(1, 4096, 14336, cold=True),
        Linear(4, 14336, 4096, cold=True),
    ]
    usual = [Form("e4m3", block=BLOCKS), packed("e4m3", PER_ROW)]
    formats = [Form("e4m3", block=block) for block in [(WHOLE, WHOLE), PER_ROW, (1, 32)]]
    formats += [Form(dtype, block=PER_ROW) for dtype in ("e5m2", "e4m3fnuz", "e5m2fnuz")]
    return [
        Group(
            "Linear, 1 to 4 rows, FP8 weights",
            [case(problem, "bf16", w) for problem in (up, *others) for w in usual]
            + [case(up, "f16", w) for w in formats],
            ratio=1.8,
            share=0.85,
            against=HALF_PEERS,
            charted=True,
        ),
        Group(
            "Linear, 1 to 4 rows, 16-bit weights",
            [
                case(problem, w.dtype, w)
                for problem in (up, *others)
                for w in (Form("bf16"), packed("f16"))
            ],
            share=0.85,
            against=HALF_PEERS,
            charted=True,
        ),
    ]


def between() -> list[Group]:
    problems = [Linear(rows, 4096, 4096, cold=True) for rows in (2, 8, 16, 64)]
    weights = [Form("bf16"), Form("e4m3", block=BLOCKS), packed("e4m3", PER_ROW)]
    cases = [case(problem, "bf16", w) for problem in problems for w in weights]
    return [
        Group("Linear, 2 to 64 rows, weights from memory", cases, ratio=1.0, against=HALF_PEERS)
    ]


def many_rows() -> list[Group]:
    exact_in_bf16 = [packed("bf16"), packed("e4m3", PER_ROW), packed("e4m3", BLOCKS)]
    f16 = [case(problem, "f16", packed("f16")) for problem in MANY]
    as_they_lie = [
        case(problem, dtype, Form(dtype, layout))
        for problem in MANY[:2]
        for dtype in ("f16", "bf16")
        for layout in ("dense", "transposed")
    ]
    as_they_lie += [case(problem, "bf16", Form("e4m3", block=BLOCKS)) for problem in MANY[:2]]
    batched = [Matmul(12, 197, 197, 64), Matmul(8, 512, 512, 512), Matmul(256, 32, 32, 32)]
    return [
        Group(
            "Linear, many rows, bf16 and FP8",
            [case(problem, "bf16", w) for problem in MANY for w in exact_in_bf16],
            ratio=1.0,
            charted=True,
        ),
        Group(
            "Linear, many rows, f16" + by_isa("", ", against f32 peers"),
            f16,
            ratio=1.0,
            against=by_isa(ALL_PEERS, F32_PEERS),
        ),
        Group(
            "Linear, many rows, fast math" + by_isa("", ", against f32 peers"),
            list(map(fast, f16)),
            ratio=by_isa(1.5, 1.7),
            against=by_isa(ALL_PEERS, F32_PEERS),
        ),
        Group(
            "Linear, weights as they lie, against packed",
            as_they_lie,
            ratio=1 / 1.15,
            against=Ourselves("packed", lambda row: row.laid_out("packed", 1)),
        ),
        Group(
            "Batched matmul, against a packed linear of as many rows",
            [case(batched[1], dtype) for dtype in ("f16", "bf16")],
            ratio=1 / 1.15,
            against=Ourselves(
                "packed", lambda row: case(Linear(8 * 512, 512, 512), row.dtype, packed(row.dtype))
            ),
        ),
        Group("Batched matmul, bf16", [case(problem, "bf16") for problem in batched], ratio=1.0),
    ]
