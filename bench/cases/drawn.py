"""Shapes, types and layouts that nobody has tuned for. A seed and a number give one case."""

import math
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

from .. import problems as p
from ..case import Case, Group, Peers, by_isa, case
from ..data import BLOCKS, FP8, HALVES, PANEL, TYPES, WHOLE, WIDE, Form, Layout

# About ten times what the fixed cases usually have.
MOST_MULTIPLY_ADDS = 1e10
MOST_ELEMENTS = 2**25  # of an operand
MOST_STREAMED = 2**22


class Dice(Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def size(self, least: int, most: int) -> int:
        """Even on a log scale; round half of the time, as sizes in models are."""
        size = round(math.exp(self.uniform(math.log(least), math.log(most))))
        return size // 16 * 16 if size > 16 and self.chance(0.5) else size

    def matrix(self, least: int = 16, multiples: tuple[int, int] = (1, 1)) -> tuple[int, int]:
        elements = self.size(least, MOST_STREAMED)
        columns = self.size(4, min(elements, 2**14))
        height, width = multiples
        return math.ceil(elements / columns / height) * height, math.ceil(columns / width) * width

    def wide(self) -> str:
        return self.choice(WIDE + HALVES)

    def form(self, dtype: str, *others: Layout) -> Form:
        """One in four has one of the other layouts."""
        block = self.choice([None, *BLOCKS]) if dtype in FP8 else None
        return Form(dtype, self.choice(others) if self.chance(0.25) else "dense", block)

    def streamed(self, dtype: str) -> Form:
        return self.form(dtype, "pitched", "transposed")

    def with_math(self, row: Case) -> Case:
        return replace(row, math=self.choice(["fast", "strict"])) if self.chance(0.1) else row


def _cast(dice: Dice) -> Case:
    if dice.chance(0.25):  # with enough elements for the error to average out
        source, target = dice.choice(
            [("f32", dice.choice(HALVES)), (dice.wide(), dice.choice(FP8))]
        )
        problem = p.Cast(*dice.matrix(2**10), source, target, stochastic=True)
        return case(problem, dice.streamed(source))
    source = dice.choice(TYPES + WIDE)
    target = dice.choice([dtype for dtype in (WIDE if source in FP8 else TYPES) if dtype != source])
    return case(p.Cast(*dice.matrix(), source, target), dice.streamed(source))


def _quantize(dice: Dice) -> Case:
    rows, columns = block = dice.choice(BLOCKS)
    shape = dice.matrix(multiples=(abs(rows), abs(columns)))  # PyTorch needs whole blocks
    return case(p.Quantize(*shape, dice.choice(FP8), block), dice.streamed(dice.wide()))


def _scaled_add(dice: Dice) -> Case:
    x = dice.choice(HALVES)
    problem = p.ScaledAdd(*dice.matrix(2**10), stochastic=True)
    if dice.chance(0.75):
        x = dice.wide()
        y_axes: Any = dice.choice(["rc", "rc", "c", "r1"])
        problem = p.ScaledAdd(*dice.matrix(), a=dice.choice([1, 0.9]), y_axes=y_axes)
    y = dice.choice(TYPES) if dice.chance(0.3) and problem.y_axes == "rc" else x
    return case(problem, dice.form(x, "pitched"), dice.streamed(y))


def _rows_or_panels(dice: Dice) -> tuple[tuple[int, int], Form]:
    if dice.chance(0.2):
        return dice.matrix(multiples=(1, PANEL)), Form(dice.choice(HALVES), "panels")
    return dice.matrix(), dice.streamed(dice.wide())


def _reduce(dice: Dice) -> Case:
    shape, form = _rows_or_panels(dice)
    activation: Any = dice.choice(["gelu_tanh", "gelu", "silu", "relu"])
    return case(p.Reduce(*shape, activation, partials=dice.randint(1, 8)), form)


def _norm(dice: Dice) -> Case:
    norm = dice.choice([p.LayerNorm, p.RmsNorm])
    return case(norm(*dice.matrix()), dice.streamed(dice.wide()))


def _stage(dice: Dice) -> Case:
    if dice.chance(1 / 3):
        form = dice.streamed(dice.wide())
        return case(p.MergeAttention(*dice.matrix()), form, form, "f32")
    shape, form = _rows_or_panels(dice)
    return dice.choice(
        [case(p.SoftmaxBlock(*shape), form), case(p.MergeBlock(*shape), form, "f32")]
    )


def _attention(dice: Dice) -> Case:
    key_heads, keys = dice.size(1, 32), dice.size(4, 2**15)
    queries = dice.choice([keys, keys, keys, 1, min(keys, dice.size(2, 256)), dice.size(2, 2048)])
    batch = dice.choice([1, 1, 1, 2, 5, 16])
    options: list[dict[str, Any]] = [{}, {}, {"mask": dice.choice(["boolean", "added"])}]
    if batch > 1:
        options += [{"padded": True}] * 2
    if 1 < queries <= keys:
        options += [{"causal": True}] * 2
    if queries == keys:
        options += [{"causal": dice.chance(0.7), "window": dice.size(1, keys)}]
    problem = p.Attention(
        heads=key_heads * dice.choice([1, 1, 1, 2, 3, 4, 8]),
        queries=queries,
        size=dice.choice([32, 48, 64, 64, 80, 96, 128, 128, dice.size(8, 512)]),
        keys=keys,
        key_heads=key_heads,
        batch=batch,
        **dice.choice(options),
    )
    q = dice.form(dice.wide(), "transposed")
    cache = Form(dice.choice(FP8), block=dice.choice([None, (1, WHOLE)]))
    return dice.with_math(case(problem, q, cache) if dice.chance(0.2) else case(problem, q))


def _linear(dice: Dice) -> Case:
    rows = dice.choice([dice.size(1, 16), dice.size(1, 8192), dice.size(16, 8192)])
    problem = p.Linear(rows, dice.size(8, 2**14), dice.size(8, 2**14), fused=dice.chance(0.3))
    x = dice.wide()
    w = dice.form(dice.choice([x, x, dice.choice(FP8)]), "transposed")
    forms = [dice.form(x, "pitched"), replace(w, layout="packed") if dice.chance(0.5) else w]
    return dice.with_math(case(problem, *forms, *[x] * problem.fused))


def _matmul(dice: Dice) -> Case:
    problem = p.Matmul(dice.size(1, 512), *(dice.size(2, 2048) for _ in range(3)))
    dtype = dice.wide()
    return case(problem, dice.form(dtype, "transposed"), dice.form(dtype, "transposed"))


def _conv(dice: Dice) -> Case:
    kernel = dice.choice([(1, 1)] * 3 + [(3, 3)] * 5 + [(5, 5), (7, 7), (5, 1), (1, 3), (4, 4)])
    groups, inputs, outputs = 1, dice.size(3, 1024), dice.size(4, 1024)
    if kernel != (1, 1) and dice.chance(0.2):
        groups = inputs = outputs
    elif dice.chance(0.15):
        groups = dice.choice([2, 3, 4, 8, 32])
        inputs, outputs = groups * dice.size(2, 64), groups * dice.size(2, 64)
    stride = dice.choice([1, 1, 1, 2]) if kernel[0] % 2 else kernel[0]
    problem = p.Conv(
        batch=dice.choice([1, 1, 1, 3, 8, 32]),
        side=dice.size(4, 320),
        inputs=inputs,
        outputs=outputs,
        kernel=kernel,
        stride=stride,
        groups=groups,
        dilation=dice.choice([2, 3, 6]) if kernel == (3, 3) and dice.chance(0.2) else 1,
        width=dice.size(4, 640) if dice.chance(0.25) else 0,
        fused=dice.chance(0.3),
    )
    dtype = dice.choice([*WIDE, *HALVES, "bf16", "e4m3", "e4m3fnuz"])
    x = Form(dtype, "nchw" if dice.chance(0.15) else "dense")
    w = Form(dtype, "packed" if dice.chance(0.75) else x.layout)
    return case(problem, x, w, *[dtype] * problem.fused)


# Each family's draw, and its turns in twenty.
DRAWS: dict[str, tuple[Callable[[Dice], Case], int]] = {
    "attention": (_attention, 4),
    "linear": (_linear, 3),
    "matmul": (_matmul, 1),
    "conv": (_conv, 4),
    "streaming-cast": (_cast, 2),
    "streaming-quantize": (_quantize, 1),
    "streaming-add": (_scaled_add, 1),
    "streaming-reduce": (_reduce, 1),
    "streaming-norms": (_norm, 1),
    "streaming-stages": (_stage, 2),
}
TURNS = [family for family, (_, turns) in DRAWS.items() for _ in range(turns)]


def _fits(problem: p.Problem) -> bool:
    tensors = *problem.operand_axes, problem.result_axes
    largest = max(math.prod(problem.shape(axes)) for axes in tensors)
    if isinstance(problem, p.Attention):  # some peers hold every score, hidden or not
        scores = math.prod(problem.shape("bHls"))
        return largest <= MOST_ELEMENTS and 2 * scores * max(problem.size, 64) <= MOST_MULTIPLY_ADDS
    return largest <= MOST_ELEMENTS and problem.multiply_adds <= MOST_MULTIPLY_ADDS


def _draw(family: str, seed: int, number: int) -> Case:
    dice, (draw, _) = Dice(f"{seed} {number}"), DRAWS[family]
    while not _fits((row := draw(dice)).problem):
        pass
    return replace(row, number=number)


def _peer_types(row: Case) -> tuple[str, ...]:
    """As for the fixed cases: bf16 dots do not race against products that must be finer."""
    finer = row.math == "strict" or row.out == "f32"
    match row.problem:
        case p.Attention() | p.Conv(kernel=(3, 3), stride=1, groups=1, dilation=1):
            pass
        case p.Streaming():
            finer = False
        case _:
            finer |= row.forms[0].dtype == "f16"
    return by_isa(WIDE, ("f32", "f16")) if finer else WIDE


def groups(seed: int, count: int, families: list[str]) -> list[Group]:
    return [
        Group(
            family,
            [_draw(family, seed, n) for n in range(count) if TURNS[n % len(TURNS)] == family],
            against=Peers(types=_peer_types),
        )
        for family in families
    ]
