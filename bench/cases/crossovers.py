"""Sweeps of one size, along which one route overtakes another. bench/crossovers.py times them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..case import Case, case, fast
from ..data import Form
from ..problems import Attention, Conv, Linear
from .linear import BLOCKS, PER_ROW, packed

ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 20)
SIZES = (2, 4, 6, 8, 12, 16, 20, 24, 32, 48, 64, 96, 128)
LAYERS = [(1536, 576), (8192, 4096)]  # one that stays in a cache, and one that does not
GEMM = "gemm bf16"  # or, where that cannot run, the route that accepts all


@dataclass(frozen=True)
class Sweep:
    number: str | None  # its name in a tuning.h; None where a formula chooses
    what: str  # n is the size, in the number's unit
    case: Callable[[int], Case]
    sizes: Sequence[int]
    routes: tuple[str, str]  # for small sizes, and for large


def _gemv_rows(number: str, n: int, k: int, x: str, w: Form) -> Sweep:
    what = f"n×{n}×{k}: {x} & {w}"
    return Sweep(number, what, lambda m: case(Linear(m, n, k), x, w), ROWS, ("gemv", GEMM))


def _gemv_depth(m: int) -> Sweep:
    return Sweep(
        "HT_GEMV_WORDS_PER_ROW",
        f"{m}×2048×{2 * m}n: bf16",
        lambda words: case(Linear(m, 2048, 2 * m * words), "bf16"),
        SIZES,
        (GEMM, "gemv"),
    )


def _swapped(m: int, k: int) -> Sweep:
    return Sweep(
        "HT_MOST_SWAPPED_COLUMNS",
        f"{m}×n×{k}: bf16",
        lambda n: case(Linear(m, n, k), "bf16"),
        (*ROWS, 24, 32),
        ("swapped gemv", GEMM),
    )


def _int16(number: str, what: str, problem: Callable[[int], Linear]) -> Sweep:
    routes = ("gemm f32", "gemm int16")
    return Sweep(
        number, f"{what}: f16, fast", lambda n: fast(case(problem(n), "f16")), SIZES, routes
    )


def _crossed(number: str, what: str, problem: Callable[[int], Linear]) -> Sweep:
    return Sweep(
        number,
        f"{what}: bf16, fast",
        lambda n: fast(case(problem(n), "bf16")),
        (64, 128, 192, 256, 512, 1024),
        ("gemm bf16", "gemm int16"),
    )


def _products() -> list[Sweep]:
    forms = [
        ("HT_MOST_ROW_MAJOR_GEMV_ROWS", "bf16", Form("bf16")),
        ("HT_MOST_ROW_MAJOR_GEMV_ROWS", "f16", Form("f16")),
        ("HT_MOST_ROW_MAJOR_GEMV_ROWS", "bf16", Form("e4m3", block=PER_ROW)),
        ("HT_MOST_GROUPED_GEMV_ROWS", "bf16", Form("e4m3", block=BLOCKS)),
        ("HT_MOST_COLUMN_MAJOR_GEMV_ROWS", "bf16", packed("bf16")),
        ("HT_MOST_COLUMN_MAJOR_GEMV_ROWS", "bf16", Form("bf16", "transposed")),
    ]
    return [
        *(_gemv_rows(number, n, k, x, w) for number, x, w in forms for n, k in LAYERS),
        *map(_gemv_depth, (2, 4, 8)),
        _swapped(128, 4096),
        _swapped(1024, 576),
        _int16("HT_FEWEST_I16_ROWS", "n×768×768", lambda n: Linear(n, 768, 768)),
        _int16("HT_FEWEST_I16_COLUMNS", "256×n×768", lambda n: Linear(256, n, 768)),
        _int16("HT_FEWEST_I16_COLUMNS", "256×768×n", lambda n: Linear(256, 768, n)),
        _crossed("HT_FEWEST_CROSSED_ROWS", "n×3072×768", lambda n: Linear(n, 3072, 768)),
        _crossed("HT_FEWEST_CROSSED_COLUMNS", "512×n×n", lambda n: Linear(512, n, n)),
    ]


def _winograd(channels: int, dtype: str, w: Form) -> Sweep:
    return Sweep(
        None,
        f"3×3 {channels}→{channels} at n²: {dtype} & {w}",
        lambda side: case(Conv(1, side, channels, channels, (3, 3)), dtype, w),
        (2, 4, 7, 10, 14, 20, 28, 40),
        (GEMM, "winograd"),
    )


def _convolutions() -> list[Sweep]:
    return [
        *(
            _winograd(channels, dtype, w)
            for channels in (64, 256)
            for dtype in ("bf16", "f16")
            for w in (Form(dtype), packed(dtype))
        ),
        Sweep(
            None,
            "3×3 256→256 at 28², groups of n: bf16",
            lambda n: case(Conv(1, 28, 256, 256, (3, 3), groups=256 // n), "bf16"),
            (1, 2, 4, 8, 16, 32),
            ("depthwise", GEMM),
        ),
    ]


def _attention() -> list[Sweep]:
    def int16(number: str | None, what: str, problem: Callable[[int], Attention]) -> Sweep:
        routes = ("prefill-f32", "prefill-int16")
        return Sweep(number, f"{what}: f16", lambda n: case(problem(n), "f16"), SIZES, routes)

    def bf16(what: str, problem: Callable[[int], Attention]) -> Sweep:
        return Sweep(
            "HT_COSTS_AGAINST_BF16",
            f"{what}: bf16",
            lambda n: case(problem(n), "bf16"),
            (48, 64, 96, 128, 192, 256, 384, 512, 768, 1024),
            ("prefill-bf16", "prefill-int16"),
        )

    def decode(number: str | None, dtype: str, prefill: str, size: int) -> Sweep:
        return Sweep(
            number,
            f"2×n×{size}, 2048 keys: {dtype}",
            lambda n: case(Attention(2, n, size, keys=2048), dtype),
            (*ROWS[1:], 24),  # prefill-bf16 takes no single query
            ("decode", prefill),
        )

    return [
        int16("HT_KEY_COST", "2×n×64, 2048 keys", lambda n: Attention(2, n, 64, keys=2048)),
        int16("HT_QUERY_COST", "2×1024×64, n keys", lambda n: Attention(2, 1024, 64, keys=n)),
        int16(None, "12×n×64", lambda n: Attention(12, n, 64)),
        bf16("2×n×64, 2048 keys", lambda n: Attention(2, n, 64, keys=2048)),
        bf16("4×n×64", lambda n: Attention(4, n, 64)),
        bf16("4×n×128, causal", lambda n: Attention(4, n, 128, causal=True)),
        *(decode(None, "f16", "prefill-f32", size) for size in (64, 128)),
        *(decode("HT_MOST_DECODE_QUERIES", "bf16", "prefill-bf16", size) for size in (64, 128)),
    ]


def sweeps() -> list[Sweep]:
    return [*_products(), *_convolutions(), *_attention()]
