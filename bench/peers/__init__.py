"""One adapter for each peer, imported on first use."""

import importlib
from collections.abc import Iterator
from functools import cache
from typing import Protocol, cast

import numpy as np

from ..data import Array
from ..problems import Attention, Problem
from .call import Recipe

TITLES = {
    "pytorch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "numkong": "NumKong",
    "ncnn": "ncnn",
}
UNHOLDABLE = ("onnxruntime", "ncnn")  # they have no switch for the instruction set


class Peer(Protocol):
    VERSION: str

    def recipes(self, problem: Problem, operands: list[Array], dtype: str) -> Iterator[Recipe]:
        """Each promising way that it has to solve the problem in this type; there may be none."""


@cache
def load(name: str) -> Peer:
    return cast(Peer, importlib.import_module(f".{name}", __name__))


def title(name: str) -> str:
    return TITLES.get(name, name)


def ungrouped(problem: Attention, operands: list[Array]) -> list[Array]:
    """Operands with as many query heads as key heads, which spares a peer the grouping.

    Where position does not matter, a group's queries become rows of one head, so that its keys
    are read only once.
    """
    q, k, v = operands
    if problem.causal:
        return [q, np.repeat(k, problem.group, 1), np.repeat(v, problem.group, 1)]
    return [q.reshape(problem.batch, problem.key_heads, -1, problem.size), k, v]


def channels_first(images: Array) -> Array:
    return images.transpose(0, 3, 1, 2)


def channels_last(images: Array) -> Array:
    return images.transpose(0, 2, 3, 1)
