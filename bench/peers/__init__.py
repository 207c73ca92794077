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
    "ggml": "ggml",
}
UNHOLDABLE = ("onnxruntime", "ncnn")  # they have no switch for the instruction set
FEW_QUERIES = 64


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
    """Operands with as many query heads as key heads, and then the bias if one is needed.

    A group's queries become rows of one head, so that its keys are read only once; unless that
    would cost the peer its causal route, or make a large bias larger.
    """
    q, k, v = operands
    by_query = bool(problem.causal or problem.mask) or problem.window is not None
    queries = np.arange(problem.queries if by_query else 1)
    if problem.is_triangular or len(queries) > FEW_QUERIES:
        k, v = np.repeat(k, problem.group, 1), np.repeat(v, problem.group, 1)
    else:
        q = q.reshape(problem.batch, problem.key_heads, -1, problem.size)
        queries = np.tile(queries, problem.group if by_query else 1)
    if not problem.needs_bias:
        return [q, k, v]
    return [q, k, v, problem.bias(queries)[: problem.batch if problem.padded else 1]]
