"""Attention for transformers' continuous batching, sequence by sequence and in its own cache.

A layer there asks the cache for all keys of the batch, and gives them to its attention function
with a mask. Here the cache writes the new keys and defers the gather, so that `attend` can read
them in place. Code that does look at them, as latent attention's does, gets them gathered.

The mask is an argument of the model, so transformers still builds it. It is read once a step, to
see that it says no more than the sequences' lengths do, and again if it may have been written.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial, wraps
from inspect import currentframe
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary
from torch.profiler import record_function

from .. import _attention
from .._types import Math
from ._deferred import Deferred, computed
from ._dispatch import thread
from ._private import (
    LayerGroup,
    cached_pages,
    count_dispatch_modes,
    frame_compiler,
    is_autocasting,
    is_profiling,
    is_unwritten,
    layer_groups,
    uncompiled,
    watch_writes,
    wrap_batching,
    write_to_cache,
)
from ._registry import Offer
from ._routes import are_plain_floats, is_plain, is_transformed
from ._sequences import Sequences
from .ops.attention import can_attend


class Group:
    """The layers of one type, which share a mask and places in the cache, for one step."""

    def __init__(self, given: LayerGroup) -> None:
        self.given = given
        self.sequences = Sequences(given.q_starts, given.kv_starts, given.window)
        self._was_explained: bool | None = None
        watch_writes(given.mask)

    def is_explained(self) -> bool:
        """Whether the mask, as it is now, says no more than the sequences do."""
        mask = self.given.mask
        # It is not marked again, which would hide the write from a group that shares it.
        if self._was_explained is None or not is_unwritten(mask):
            # Showing the mask to halftile's C code would count as a write.
            is_added = is_plain(mask) and mask.is_floating_point()
            self._was_explained = is_added and self.sequences.explain(mask)
        return self._was_explained

    @cached_property
    def slots(self) -> Tensor:
        """The cache's row for each key."""
        return self.sequences.with_new_slots(self.given.read, self.given.written)

    @cached_property
    def pages(self) -> Tensor | None:
        """None if all keys are new, or if the cache will not hold them all."""
        given = self.given
        if given.read.shape != given.mask.shape[-1:]:
            return None
        return self.sequences.page_table(self.slots, given.page, given.positions)


@dataclass
class Gather:
    """Of a layer's keys or values."""

    group: Group
    cache: Tensor  # [pages, page, heads, size]

    def __call__(self) -> Tensor:
        return self.cache.flatten(0, 1).index_select(0, self.group.slots).transpose(0, 1)[None]


@dataclass
class Step:
    """One call of the model."""

    inputs: dict[str, Any]
    deferred: list[weakref.ref[Deferred]] = field(default_factory=list)

    @cached_property
    def groups(self) -> list[Group]:
        return [Group(given) for given in layer_groups(self.inputs)]

    def defer(self, compute: Callable[[], Tensor], like: Tensor, shape: tuple[int, ...]) -> Tensor:
        tensor = Deferred(compute, shape, like.dtype)
        self.deferred.append(weakref.ref(tensor))
        return tensor


class _Batching(threading.local):
    step: Step | None = None


batching = _Batching()


def _is_plain_call(x: Tensor) -> bool:
    return not (
        has_torch_function_unary(x)
        or count_dispatch_modes()
        or torch.is_grad_enabled()
        or is_autocasting()
        or is_transformed()
        or frame_compiler() is not None
    )


def _in_steps(stock: Callable[..., None]) -> Callable[..., None]:
    @wraps(stock)
    def compute_batch(self: object, model: object, batch_data: dict[str, Any]) -> None:
        outer, step = batching.step, Step(batch_data)
        try:
            batching.step = step
            stock(self, model, batch_data)
        finally:
            batching.step = outer
        for reference in step.deferred:  # the next step changes what they would read
            computed(reference())

    return compute_batch


def _goes_to_halftile(caller: dict[str, Any]) -> bool:
    """Whether the code with these globals is transformers' own, and will call our function."""
    functions = caller.get("ALL_ATTENTION_FUNCTIONS", {})
    return (
        caller.get("__name__", "").startswith("transformers.models.")
        and type(functions.get("sdpa")) is type(functions.get("paged|eager")) is Offer
    )


@uncompiled
def _defer_gather(
    step: Step, cache: Any, key: Tensor, value: Tensor, layer: int, options: dict[str, Any]
) -> tuple[Gather, Gather] | None:
    if not (are_plain_floats((key, value)) and _is_plain_call(key)):
        return None
    for group in step.groups:
        stored = cached_pages(group.given, cache, layer, options)
        if stored is not None and group.is_explained() and group.pages is not None:
            return Gather(group, stored[0]), Gather(group, stored[1])
    return None


def _without_gathers(stock: Callable[..., Any]) -> Callable[..., Any]:
    def update(
        self: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> Any:
        arguments = self, key_states, value_states, layer_idx, kwargs
        if is_dynamo_compiling():
            return stock(*arguments)
        step, caller = batching.step, thread.caller
        if (
            step is None
            or caller is None
            or caller.math is None
            or not _goes_to_halftile(currentframe().f_back.f_globals)  # type: ignore[union-attr]
            or (gathers := _defer_gather(step, *arguments)) is None
        ):
            return stock(*arguments)
        write_to_cache(stock, *arguments)
        _, heads, _, size = key_states.shape
        shape = 1, heads, gathers[0].group.given.mask.shape[-1], size
        return step.defer(gathers[0], key_states, shape), step.defer(gathers[1], key_states, shape)

    return wraps(stock)(uncompiled(update, callees_too=False))


def _in_place(tensor: Any, group: Group) -> Tensor | None:
    gather = tensor.compute if type(tensor) is Deferred and tensor.result is None else None
    return (
        gather.cache.transpose(1, 2) if type(gather) is Gather and gather.group is group else None
    )


def attend(
    math: Math,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    repeats: int,
    sinks: Tensor | None = None,
) -> Tensor | None:
    """The result of an attention function, or None if the call is not plainly of a step."""
    step = batching.step
    if step is None or not _is_plain_call(query):
        return None
    group = next((group for group in step.groups if group.given.mask is mask), None)
    if group is None or not group.is_explained():
        return None
    _, _, queries, keys = group.given.mask.shape
    k, v = _in_place(key, group), _in_place(value, group)
    places: dict[str, Any]
    if k is not None and v is not None:
        places = {"pages": group.pages, "kv_lengths": group.sequences.lengths}
        one_k, one_v = k[:1], v[:1]
    else:
        one_k, one_v = computed(key), computed(value)
        if one_k.ndim != 4 or one_k.shape[2] != keys:
            return None
        k, v, places = one_k[0], one_v[0], {"kv_starts": group.given.kv_starts}
    if not (
        can_attend(query, one_k, one_v, None, scale, grouped=True)
        and are_plain_floats((query, sinks))
        and group.given.mask.dtype is query.dtype
        and query.shape[:3] == (1, one_k.shape[1] * repeats, queries)
        and (sinks is None or sinks.shape == query.shape[1:2])
    ):
        return None
    out = query.new_empty((1, queries, query.shape[1], v.shape[-1]))
    window = group.given.window
    with record_function("halftile::attention") if is_profiling() else nullcontext():
        _attention.attention(
            query[0],
            k,
            v,
            scale=scale,
            causal=True,
            q_offset="end",
            q_starts=group.given.q_starts,
            window=None if window is None else (window - 1, 0),
            sinks=sinks,
            math=math,
            out=out[0].transpose(0, 1),
            **places,
        )
    return out


follow_batching = partial(wrap_batching, _in_steps, _without_gathers)
