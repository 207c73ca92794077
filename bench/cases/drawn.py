"""Shapes, types and layouts that nobody has tuned for."""

import math
from collections.abc import Callable
from random import Random

from .. import problems as p
from ..case import Case, Group, case
from ..data import FP8, TYPES, WHOLE, WIDE, Form, Layout
from .streaming import BLOCKS, cast

CASES = 24
MOST_MULTIPLY_ADDS = 2e9
HALVES = ("f16", "bf16")


def _size(random: Random, least: int, most: int) -> int:
    """Even on a log scale; round half of the time, as sizes in models are."""
    size = round(math.exp(random.uniform(math.log(least), math.log(most))))
    return size // 16 * 16 if size > 16 and random.random() < 0.5 else size


def _form(random: Random, dtype: str, *layouts: Layout) -> Form:
    block = random.choice([None, *BLOCKS]) if dtype in FP8 else None
    return Form(dtype, random.choice(["dense", *layouts]), block)


def _streaming(random: Random) -> Case:
    columns = _size(random, 8, 8192)
    shape = max(1, _size(random, 2**12, 2**22) // columns), columns
    source, target = random.sample(TYPES, 2)
    problems: list[p.Problem] = [
        p.Quantize(*shape, random.choice(FP8), (random.choice([1, WHOLE]), WHOLE)),
        p.ScaledAdd(*shape, random.choice([1, 0.9]), y_axes=random.choice(["rc", "c", "r1"])),
        p.Reduce(
            *shape, random.choice(["gelu_tanh", "gelu", "silu", "relu"]), random.randint(1, 6)
        ),
        p.LayerNorm(*shape),
        p.RmsNorm(*shape),
        p.SoftmaxBlock(*shape),
    ]
    if random.random() < 0.25:
        return cast(_form(random, source, "pitched", "transposed"), target, shape)
    return case(
        random.choice(problems),
        _form(random, random.choice(WIDE), "dense", "pitched", "transposed"),
    )


def _attention(random: Random) -> Case:
    key_heads, keys = _size(random, 1, 16), _size(random, 16, 4096)
    queries = random.choice([keys, keys, 1, _size(random, 2, 256)])
    problem = p.Attention(
        heads=key_heads * random.choice([1, 1, 3, 4]),
        queries=queries,
        size=random.choice([32, 48, 64, 80, 96, 128, _size(random, 16, 256)]),
        causal=queries == keys and random.random() < 0.5,
        keys=keys,
        key_heads=key_heads,
        batch=random.choice([1, 1, 2, 5]),
    )
    q = _form(random, random.choice(WIDE + HALVES), "transposed")
    return case(problem, q, random.choice([q, q, Form(random.choice(FP8), block=(1, WHOLE))]))


def _linear(random: Random) -> Case:
    x = random.choice(WIDE + HALVES)
    if random.random() < 0.2:
        problem = p.Matmul(_size(random, 2, 64), *(_size(random, 8, 512) for _ in range(3)))
        return case(problem, x, _form(random, x, "transposed"))
    shape = _size(random, 1, 1024), _size(random, 64, 6144), _size(random, 64, 6144)
    w = _form(random, random.choice([x, random.choice(FP8)]), "packed", "packed", "transposed")
    return case(p.Linear(*shape), x, w)


def _conv(random: Random) -> Case:
    inputs = _size(random, 3, 512)
    depthwise = random.random() < 0.2
    problem = p.Conv(
        batch=random.choice([1, 1, 3, 8]),
        side=_size(random, 7, 112),
        inputs=inputs,
        outputs=inputs if depthwise else _size(random, 8, 512),
        kernel=random.choice([(1, 1), (3, 3), (3, 3), (5, 5), (5, 1), (1, 3)]),
        stride=random.choice([1, 1, 2]),
        groups=inputs if depthwise else 1,
    )
    dtype = random.choice([*HALVES, "e4m3", "e4m3fnuz"])
    return case(problem, dtype, Form(dtype, random.choice(["packed", "packed", "dense"])))


DRAWS: dict[str, Callable[[Random], Case]] = {
    "attention": _attention,
    "linear": _linear,
    "conv": _conv,
    "streaming": _streaming,
}


def group(seed: int, families: list[str]) -> Group:
    random = Random(seed)
    cases: list[Case] = []
    while len(cases) < CASES:
        row = DRAWS[families[len(cases) % len(families)]](random)
        if row.problem.multiply_adds <= MOST_MULTIPLY_ADDS:
            cases.append(row)
    return Group(f"Drawn with seed {seed}, worst first", cases, ratio=1.0)
