"""The words in which the tables of cases/ are written."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import halftile as ht

from .data import LOW_BIT, WIDE, Form, Layout
from .problems import Cast, MergeBlock, Problem, Quantize

T = TypeVar("T")
Math = Literal["default", "strict", "fast", "int8"]


def by_isa(avx2: T, avx512: T) -> T:
    """Targets are set for these two; any other instruction set takes AVX2's."""
    return avx512 if ht.isa() == "avx512_bf16" else avx2


@dataclass(frozen=True)
class Flood:
    """Factors for the first operands' values, which make something subnormal."""

    what: str
    factors: tuple[float, ...]


@dataclass(frozen=True)
class Case:
    """A problem as halftile is given it: a row of a table."""

    problem: Problem
    forms: tuple[Form, ...]  # of the operands; the last stands for any that remain
    math: Math = "default"
    threads: int | None = None  # all
    kind: Literal["numpy", "torch"] = "numpy"
    number: int | None = None  # of a drawn case
    flood: Flood | None = None

    def __str__(self) -> str:
        types = " & ".join(map(str, self.forms))
        if isinstance(self.problem, Cast | Quantize):
            types += f" → {self.out}"
        words = [
            ("" if self.number is None else f"#{self.number:03} ") + f"{self.problem}: {types}",
            self.math != "default" and self.math,
            self.kind == "torch" and "torch tensors",
            self.flood and f"subnormal {self.flood.what}",
        ]
        return ", ".join(word for word in words if word)

    def form(self, operand: int) -> Form:
        return self.forms[min(operand, len(self.forms) - 1)]

    @property
    def out(self) -> str:
        """The result's type."""
        if isinstance(self.problem, Cast | Quantize):
            return self.problem.target
        if isinstance(self.problem, MergeBlock):
            return "f32"
        return self.forms[0].dtype if self.forms[0].dtype in WIDE else "f16"

    @property
    def dtype(self) -> str:
        """What counts as the same type for PyTorch, which has no arithmetic in FP8."""
        first = self.forms[0].dtype
        return first if first in WIDE or isinstance(self.problem, Cast) else "f16"

    @property
    def low_bit(self) -> str | None:
        """The weights' type, if it is one of those."""
        return self.form(1).dtype if self.form(1).dtype in LOW_BIT else None

    @property
    def ggml_type(self) -> str:
        """The nearest that ggml has to the weights' type."""
        nearest = {"mxfp4": "MXFP4", "nvfp4": "NVFP4", "int4": "Q4_0", "int8": "Q8_0"}
        return nearest.get(self.form(1).dtype, self.form(1).dtype)

    def laid_out(self, layout: Layout, operand: int = 0) -> Case:
        forms = [self.form(index) for index in range(max(operand + 1, len(self.forms)))]
        forms[operand] = replace(forms[operand], layout=layout)
        return replace(self, forms=tuple(forms))


def case(problem: Problem, *forms: Form | str) -> Case:
    return Case(problem, tuple(Form(form) if isinstance(form, str) else form for form in forms))


def fast(row: Case) -> Case:
    return replace(row, math="fast")


@dataclass(frozen=True)
class Peers:
    """Which peers a group is measured against."""

    names: tuple[str, ...] = ("pytorch", "onnxruntime", "openvino", "numkong", "ncnn", "ggml")
    types: tuple[str, ...] | Callable[[Case], tuple[str, ...]] = WIDE

    def types_for(self, row: Case) -> tuple[str, ...]:
        if isinstance(row.problem, Cast):
            return (row.problem.source,)
        return self.types(row) if callable(self.types) else self.types


@dataclass(frozen=True)
class Ourselves:
    """In place of peers: halftile on a related case."""

    name: str
    twin: Callable[[Case], Case]
    times: int = 1  # that the twin must run to do as much work


ALL_PEERS = Peers()
PYTORCH = Peers(names=("pytorch",))
NO_PEERS = Peers(names=())
F32_PEERS = Peers(types=("f32",))


@dataclass(frozen=True)
class Group:
    """Rows with a target, which is met by any one of `ratio`, `share` and `seconds`."""

    title: str
    cases: Sequence[Case]
    ratio: float | None = None
    share: float | None = None  # of the machine's limit
    seconds: float | None = None  # from C
    against: Peers | Ourselves = ALL_PEERS
    every_row: bool = False  # must meet it, and not only their mean
    charted: bool = False
    worst_rows: int | None = None  # the page lists only so many


def matching(groups: list[Group], pattern: re.Pattern[str] | None) -> list[Group]:
    def matches(text: str) -> bool:
        return not pattern or bool(pattern.search(text.replace("×", "x")) or pattern.search(text))

    narrowed = (
        replace(group, cases=[case for case in group.cases if matches(f"{group.title}: {case}")])
        for group in groups
    )
    return [group for group in narrowed if group.cases]
