"""Activations that a model spells out.

There are many spellings, so one is known by its answers. It is made of analytic functions alone,
and two of those that agree on a wide range agree everywhere.
"""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._routes import FLOAT_TYPES
from ..tracing import views
from ..tracing.graph import Graph, Node, is_tensor
from .match import is_call, is_cast, scalar

CURVES = ("tanh", "erf", "sigmoid")
ANALYTIC = (*CURVES, "add", "sub", "__rsub__", "mul", "div", "neg", "pow", "square")
KNOWN: dict[str, tuple[Any, dict[str, str]]] = {
    "gelu": (functional.gelu, {}),
    "gelu_tanh": (functional.gelu, {"approximate": "tanh"}),
    "silu": (functional.silu, {}),
}
X = ("x",)


def activation_of(node: Node) -> str | None:
    """Its name in halftile's kernels."""
    if node.name in ("relu", "silu") and node.op and node.dtype in FLOAT_TYPES:
        return node.name
    if node.name == "gelu" and node.op and len(node.args) == 1:
        return "gelu_tanh" if node.options.get("approximate") == "tanh" else "gelu"
    return None


def _answers(formula: Any, x: Tensor) -> Any:
    if not isinstance(formula, tuple):
        return formula
    return x if formula == X else formula[0](*map(partial(_answers, x=x), formula[1:]))


@lru_cache(256)
def _identify(formula: tuple[Any, ...]) -> str | None:
    sizes = torch.cat([torch.logspace(-6, 6, 49), torch.linspace(0, 8, 65)]).double()
    x = torch.cat([sizes, -sizes])
    try:
        got = _answers(formula, x)
    except TypeError:  # a constant tensor is its first operand
        return None
    for name, (function, options) in KNOWN.items():
        # Models write the constants to seven digits or more.
        if ((got - function(x, **options)).abs() <= 2e-7 * x.abs()).all():
            return name
    return None


def find_activations(graph: Graph) -> None:
    formulas: dict[Node, tuple[Node, tuple[Any, ...], bool]] = {}  # its variable; has it a curve?

    def rule(node: Node) -> Node | None:
        is_widening = is_cast(node) and node.dtype is torch.float32
        if not (is_call(node, *ANALYTIC) or is_widening) or node.dtype not in FLOAT_TYPES:
            return None
        tensors = [arg for arg in node.args if is_tensor(arg) and scalar(arg) is None]
        parts = {arg: formulas.get(arg, (arg, X, False)) for arg in tensors}
        variables = {variable for variable, _, _ in parts.values()}
        if len(variables) != 1 or any(type(scalar(arg)) is Node for arg in node.args):
            return None
        (x,) = variables
        operands = (parts[arg][1] if arg in tensors else scalar(arg) for arg in node.args)
        formula = parts[node.args[0]][1] if is_cast(node) else (node.op, *operands)
        has_curve = node.name in CURVES or any(part[2] for part in parts.values())
        name = _identify(formula) if has_curve and node.name == "mul" else None
        if name is not None and x.dtype in FLOAT_TYPES:
            function, options = KNOWN[name]
            x = views.convert(x, torch.promote_types(x.dtype, node.dtype))
            new = Node(function, x, dtype=x.dtype, shape=x.shape, options=options)
            return views.convert(new, node.dtype)
        if node.uses == 1:  # otherwise it may be the variable of a formula that starts here
            formulas[node] = x, formula, has_curve
        return None

    graph.rewrite(rule)
