"""Turns the declaration of an operation into a function that goes straight to C."""

import inspect
from collections.abc import Callable
from typing import TypeVar, cast

from . import _native

Function = TypeVar("Function", bound=Callable[..., object])


def builtin(declared: Function) -> Function:
    """The binding of that name in python/src, with this signature and docstring.

    It receives the arguments in the order in which they are declared.
    """
    given = inspect.signature(declared).parameters.values()
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in given]
    name = declared.__name__.lstrip("_")
    function = _native.bind(
        name,
        declared.__module__,
        f"{name}{inspect.Signature(parameters)}\n--\n\n{inspect.getdoc(declared) or ''}",
        tuple(parameter.name for parameter in parameters),
        sum(parameter.kind is not parameter.KEYWORD_ONLY for parameter in parameters),
        {p.name: p.default for p in parameters if p.default is not p.empty},
    )
    return cast(Function, function)
