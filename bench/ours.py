"""halftile's call for a case."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, starmap
from typing import Any

import numpy as np

import halftile as ht

from . import limits, low_bit
from . import problems as p
from .case import Case
from .data import (
    FULL_NAMES,
    LOW_BIT,
    PANEL,
    Array,
    Form,
    channels_first,
    channels_last,
    convert,
    page_table,
    to_numpy,
    to_torch,
    zeros,
)

PITCH = 40  # elements between the end of one row and the start of the next


@dataclass(frozen=True)
class Prepared:
    problem: p.Problem
    run: partial[Any]
    samples: list[Array]  # of the operands, as they were rounded for it
    operands: list[Any]
    out: Any

    def sample_answer(self) -> Array:
        self.run()
        axes = self.problem.result_axes
        if isinstance(self.out, ht.Scaled):
            return _values(self.out, self.problem.indices(axes))
        is_panels = self.out.ndim > len(axes)
        return self.problem.sample(self.out.swapaxes(0, 1) if is_panels else self.out, axes)

    def fast_share(self) -> float:
        """The part of an attention call's work that was done on pairs of int16 or bf16."""
        report = ht.AttentionReport()
        self.run(report=report)
        return report.fast_share


def _paged(cache: Array, page: int, dtype: str) -> Array:
    """From [batch, heads, keys, channels] to the pages that `page_table` names."""
    batch, heads, keys, channels = cache.shape
    pool = zeros((batch * keys // page, heads, page, channels), dtype)
    pool[page_table(batch, keys // page)] = cache.reshape(
        batch, heads, -1, page, channels
    ).swapaxes(1, 2)
    return pool


def _lay_out(tensor: Array, form: Form) -> Array:
    """The same values. Vectors stay as they are."""
    if tensor.ndim < 2 or tensor.shape[1:] == (1,):
        return tensor
    if form.page:
        tensor = _paged(tensor, form.page, form.dtype)
    if form.layout == "pitched":
        wider = zeros((*tensor.shape[:-1], tensor.shape[-1] + PITCH), form.dtype)
        wider[..., :-PITCH] = tensor
        return wider[..., :-PITCH]
    if form.layout == "transposed":  # attention's heads are interleaved, as models leave them
        axes = (-3, -2) if tensor.ndim == 4 else (-2, -1)
        return convert(tensor.swapaxes(*axes), form.dtype).swapaxes(*axes)
    if form.layout == "nchw":
        return channels_last(convert(channels_first(tensor), form.dtype))
    if form.layout == "panels":
        return convert(tensor.reshape(len(tensor), -1, PANEL).swapaxes(0, 1), form.dtype)
    return tensor


def _values(scaled: ht.Scaled[Any], indices: tuple[Array, ...]) -> Array:
    """In float64, at indices from np.ix_."""
    *leading, row, column = indices
    assert scaled.block is not None
    rows, columns = (size if size > 0 else 2**62 for size in scaled.block)
    scales = scaled.scale[(*leading, row // rows, column // columns)]
    return np.asarray(scaled.data[indices].astype(np.float64) * scales)


def _operand(case: Case, place: int, values: Array) -> tuple[Any, Array]:
    """The operand in its form, and a sample of its values."""
    problem, form = case.problem, case.form(place)
    axes = problem.operand_axes[place]
    if isinstance(problem, p.Layer) and form.dtype in LOW_BIT:
        weights, rows = low_bit.weights(problem, place, form)
        return weights, problem.sample_weights(rows)
    if form.block is None or values.ndim < 2:
        tensor = convert(values, form.dtype)
        return _lay_out(tensor, form), problem.sample(tensor, axes)
    scaled = ht.quantize(values, FULL_NAMES[form.dtype], block=form.block)
    codes = _lay_out(convert(scaled.data, form.dtype), form)
    scale = scaled.scale
    if isinstance(problem, p.Attention) and form.block[0] == 1 and form.layout != "pitched":
        scale = _lay_out(scale, replace(form, dtype="f32"))  # a token's scales go where it does
    return ht.Scaled(codes, scale, form.block), _values(scaled, problem.indices(axes))


def _visibility(problem: p.Attention, dtype: str) -> dict[str, Any]:
    mask = problem.given_mask()
    return {
        "causal": problem.causal,
        "q_offset": "end",
        "kv_lengths": problem.lengths if problem.padded else None,
        "window": None if problem.window is None else (problem.window, problem.window),
        "mask": mask if mask is None or mask.dtype == bool else convert(mask, dtype),
    }


def _attend_apart(*calls: tuple[Any, ...], **options: Any) -> None:
    for q, k, v, out in calls:
        ht.attention(q, k, v, out=out, **options)


def _bind_attention(
    case: Case, problem: p.Attention, operands: list[Any], out: Any
) -> partial[Any]:
    options = {"math": case.math, **_visibility(problem, case.out)}
    if page := case.form(1).page:
        options["pages"] = page_table(problem.batch, problem.keys // page)
    if isinstance(problem, p.LatentAttention):
        operands = [*operands, operands[1][..., : problem.value_size]]
    if not isinstance(problem, p.Sequences):
        return partial(ht.attention, *operands, out=out, **options)
    q, k, v, out = (x[0] for x in (*operands, out))
    q_starts, kv_starts = problem.starts
    if case.form(0).layout == "packed":
        starts = {"q_starts": q_starts, "kv_starts": kv_starts}
        return partial(ht.attention, q, k, v, out=out, **options | starts)
    spans = zip(*(starmap(slice, pairwise(starts)) for starts in problem.starts))
    calls = [(q[:, rows], k[:, keys], v[:, keys], out[:, rows]) for rows, keys in spans]
    return partial(_attend_apart, *calls, **options)


def _viewed(view: Callable[[Any], Any], tensor: Any) -> Any:
    if isinstance(tensor, ht.Scaled):
        return ht.Scaled(view(tensor.data), view(tensor.scale), tensor.block)
    return view(tensor)


def _bind_streaming(case: Case, operands: list[Any], out: Any) -> tuple[partial[Any], Any]:
    x, *rest = operands
    layout: Any = "panels" if case.forms[0].layout == "panels" else "rows"
    match problem := case.problem:
        case p.Cast():
            stream = ht.Stream(0) if problem.stochastic else None
            return partial(ht.cast, x, out=out, stochastic=stream), out
        case p.Quantize():
            scaled = ht.quantize(x, FULL_NAMES[problem.target], block=problem.block)
            return partial(ht.quantize, x, out=scaled), scaled
        case p.ScaledAdd():
            stream = ht.Stream(0) if problem.stochastic else None
            return partial(ht.scaled_add, x, *rest, a=problem.a, b=problem.b, stochastic=stream), x
        case p.Reduce():
            *partials, bias = operands
            call = partial(ht.reduce, partials, bias=bias, activation=problem.activation)
            return partial(call, layout=layout, out=out), out
        case p.LayerNorm():
            return partial(ht.layer_norm, *operands, out=out), out
        case p.RmsNorm():
            return partial(ht.rms_norm, *operands, out=out), out
        case p.ResidualNorm():
            weight, residual = rest
            return partial(ht.rms_norm, x, weight, residual=residual, out=out), out
        case p.Rope():
            return partial(ht.rope, *operands, interleaved=problem.interleaved, out=out), out
        case p.SoftmaxBlock():
            return partial(ht.softmax_block, x, scale=problem.scale, layout=layout, out=out), out
        case p.MergeBlock():
            block, state = operands[:3], operands[3:]
            merge = partial(ht.merge_block, *state, *block, first=False, last=False, layout=layout)
            return merge, state[0]
        case p.MergeAttention():
            return partial(ht.merge_attention, operands[:2], operands[2:], out=out), out
    raise NotImplementedError(problem)


def _bind_product(case: Case, x: Any, w: Any, *rest: Any) -> partial[Any]:
    options: dict[str, Any] = {"math": case.math}

    def held(weights: Any) -> Any:
        return ht.pack(weights, **options) if case.form(1).layout == "packed" else weights

    match problem := case.problem:
        case p.Matmul():
            return partial(ht.matmul, x, w, **options)
        case p.Gated():
            return partial(ht.linear, x, held(w), gate=held(*rest), activation="silu", **options)
        case p.Experts():
            return partial(ht.grouped_linear, x, held(w), problem.choices[0], **options)
        case p.Conv():
            options |= {"stride": problem.stride, "padding": problem.padding}
            options |= {"dilation": problem.dilation, "groups": problem.groups}
    assert isinstance(problem, p.Linear | p.Conv)
    layer: Callable[..., Any] = ht.conv2d if isinstance(problem, p.Conv) else ht.linear
    activation = "relu" if problem.fused else None
    return partial(layer, x, held(w), *rest, activation=activation, **options)


def _bind(case: Case, operands: list[Any], out: Any) -> tuple[partial[Any], Any]:
    """The call, and where its answer will lie."""
    match problem := case.problem:
        case p.Streaming():
            return _bind_streaming(case, operands, out)
        case p.Attention():
            return _bind_attention(case, problem, operands, out), out
        case p.Append():
            new, caches = operands
            append = partial(ht.append_kv, caches[0], caches[1], *new)
            return partial(append, pages=problem.table, kv_lengths=problem.lengths), caches
    return partial(_bind_product(case, *operands), out=out), out


def prepare(case: Case, values: list[Array]) -> Prepared:
    problem = case.problem
    if case.flood:
        flooded = [x * np.float32(factor) for x, factor in zip(values, case.flood.factors)]
        values = flooded + values[len(flooded) :]
    pairs = [_operand(case, *item) for item in enumerate(values)]
    operands = [operand for operand, _ in pairs]
    out: Any = zeros(problem.shape(problem.result_axes), case.out)
    if case.forms[0].layout in ("panels", "nchw"):
        out = _lay_out(out, Form(case.out, case.forms[0].layout))
    if case.kind == "torch":
        run, result = _bind(case, [_viewed(to_torch, x) for x in operands], to_torch(out))
        out = _viewed(to_numpy, result)
    else:
        run, out = _bind(case, operands, out)
    given = {name: value for name, value in run.keywords.items() if value is not None}
    run = partial(run.func, *run.args, **given)
    return Prepared(problem, run, [sample for _, sample in pairs], operands, out)


def rotation(case: Case, values: list[Array], first: Prepared) -> list[partial[Any]]:
    """The calls that take turns: `first`'s, and enough others to keep cold operands uncached."""
    copies = limits.copies(case.problem, sum(operand.nbytes for operand in first.operands))
    runs = [first.run] + [prepare(case, values).run for _ in range(copies - 1)]
    if not isinstance(case.problem, p.Experts):
        return runs
    return [
        partial(run.func, *run.args[:2], chosen, **run.keywords)
        for run in runs
        for chosen in case.problem.choices
    ]
