"""What PyTorch's operators do, as far as their names and tags tell."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

import torch

# What these say of a tensor is the same in every call that passes the guards, or changes no value.
FIXED = {"dim", "ndimension", "is_floating_point", "is_complex", "element_size", "is_contiguous"}
FIXED |= {"get_device", "is_inference", "result_type", "type", "is_signed", "__hash__"}
READERS = {"item", "tolist", "equal", "allclose", "is_nonzero", "__contains__"}
READERS |= {"__bool__", "__int__", "__float__", "__index__"}
CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "double", "long", "int", "bool"}
POINTWISE = re.compile(r"__r?(eq|ne|lt|le|gt|ge|and|or|xor|invert|sub|div|pow|floordiv|mod)__")
# Pointwise, though PyTorch has not tagged them so.
UNTAGGED = {"relu6", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid"}
UNTAGGED |= {"elu", "mish", "softplus"}
SAME_SHAPE = {"batch_norm", "group_norm", "instance_norm", "log_softmax", "normalize", "cumsum"}
SAME_SHAPE |= {"tril", "triu", "roll", "flip", "zeros_like", "ones_like", "full_like"}
NOT_POINTWISE = {"max", "min", "positive", "conj_physical"}  # though tagged so
WRITERS = re.compile(
    r"_?[a-z].*[^_]_|__set__|__delete__|__setitem__|__i(and|or|xor|pow|floordiv|mod|[lr]shift)__"
)
RANDOM = re.compile(r"rand|gumbel|fractional|dropout")
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}  # tagged as random, for their dropout
ALIASES = {"multiply": "mul", "true_divide": "div", "divide": "div", "subtract": "sub"}


@cache
def _tags(name: str) -> set[Any]:
    overloads = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    names = overloads.overloads() if hasattr(overloads, "overloads") else ()  # type: ignore[union-attr]
    return {tag for each in names for tag in getattr(overloads, each).tags}


@cache
def is_pointwise(name: str) -> bool:
    is_tagged = torch.Tag.pointwise in _tags(name) and name not in NOT_POINTWISE
    return is_tagged or name in UNTAGGED or bool(POINTWISE.fullmatch(name))


@cache
def _is_random(name: str) -> bool:
    is_tagged = torch.Tag.nondeterministic_seeded in _tags(name)
    return (is_tagged and name not in RECURRENT) or bool(RANDOM.search(name))


def _is_idle(name: str, args: Any, options: dict[str, Any]) -> bool:
    """Whether an operator that can draw random numbers draws none."""
    if name == "scaled_dot_product_attention":
        return not options.get("dropout_p", args[4] if len(args) > 4 else 0)
    is_training = options.get("training", options.get("train", args[-1]))
    return "dropout" in name and (is_training is False or options.get("p") == 0)


def draws_random_numbers(name: str, args: Any, options: dict[str, Any]) -> bool:
    return _is_random(name) and not _is_idle(name, args, options)


def reshapes_in_place(name: str) -> bool:
    return torch.Tag.inplace_view in _tags(name)
