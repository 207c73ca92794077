"""Times contenders in turns, and checks their answers against float32's."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..page import duration
from ..timer import best_time, wait_for_idle_threads

STOCK, OPENVINO, LLAMA = "PyTorch bf16", "OpenVINO", "llama.cpp"
ACCELERATE, FREEZE = "`accelerate`", "`freeze`"
PEERS = STOCK, OPENVINO, LLAMA
ROUNDS, TURN_SECONDS = 3, 0.15
WORST_ERROR = 0.3  # of the answer's RMS; more is a wrong answer

Model = Any
IsChosen = Callable[[str], object]  # of a row's name


@dataclass(frozen=True, eq=False)
class Contender:
    """One way to do some work. It gives a time and an answer for each part of that work."""

    column: str  # where several share one, the fastest counts
    turn: Callable[[], Sequence[float]]
    answers: Callable[[], Sequence[torch.Tensor]]
    note: str = ""


@dataclass(frozen=True)
class Result:
    seconds: float
    error: float
    note: str

    @property
    def cell(self) -> str:
        return f"{duration(self.seconds)} ({self.error:.1e}) {self.note}".strip()


@dataclass(frozen=True)
class Target:
    work: str
    ratio: float
    over: str


@dataclass(frozen=True)
class Row:
    name: str
    results: dict[str, Result]
    target: Target | None  # a model that nothing was tuned on has none

    @property
    def best_peer(self) -> str:
        return min(self.results.keys() & PEERS, key=lambda peer: self.results[peer].seconds)

    def over(self, column: str) -> float:
        return self.results[column].seconds / self.results[FREEZE].seconds


def warm_up(column: str, run: Callable[[], object]) -> None:
    for _ in range(2 if column.startswith(FREEZE) else 1):  # it traces and packs on its first calls
        run()


def calling(
    column: str, run: Callable[[], Any], answer: Callable[[], torch.Tensor] | None = None
) -> Contender:
    """Work of one part. The answer is what `run` returns, unless there is another way to it."""
    warm_up(column, run)
    return Contender(column, lambda: [best_time([run], TURN_SECONDS)], lambda: [(answer or run)()])


def race(
    name: str, contenders: Iterable[Contender], exact: Sequence[torch.Tensor], rounds: int = ROUNDS
) -> list[dict[str, Result]]:
    """Each column's result, for each part. Only a column's fastest stay after the first round."""

    def turn(contender: Contender) -> Sequence[float]:
        wait_for_idle_threads()
        return contender.turn()

    def leaders(part: int) -> dict[str, Contender]:
        slowest_first = sorted(times, key=lambda contender: -times[contender][part])
        return {contender.column: contender for contender in slowest_first}

    parts = range(len(exact))
    times = {contender: turn(contender) for contender in contenders}
    times = {c: times[c] for c in times if any(c in leaders(part).values() for part in parts)}
    for _ in range(rounds - 1):
        times = {c: list(map(min, seconds, turn(c))) for c, seconds in times.items()}

    errors = {}
    for contender in times:
        pairs = zip(contender.answers(), exact, strict=True)
        errors[contender] = [float((x.float() - y).norm() / y.norm()) for x, y in pairs]
        for error in errors[contender]:
            if not error < WORST_ERROR:
                raise SystemExit(f"bench: {name}: {contender.column} is wrong, by {error:.2g}")
    return [
        {column: Result(times[c][p], errors[c][p], c.note) for column, c in leaders(p).items()}
        for p in parts
    ]
