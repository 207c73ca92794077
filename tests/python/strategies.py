"""Tensors of every type, layout and scaling, together with their exact values."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import halftile as ht
from reference import ACTIVATIONS, TYPES, wide

JUNK = 0xFF

seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
dtypes = st.sampled_from(TYPES)
activations = st.sampled_from(ACTIVATIONS)
# Either side of every vector width.
lengths = st.sampled_from([5, 1, 2, 3, 0, 8, 15, 16, 17, 31, 33, 64, 65, 130])
batches = st.lists(st.sampled_from([2, 1, 3, 1, 2, 3, 5, 0]), max_size=3).map(tuple)
layouts = st.sampled_from(["dense", "dense", "permuted", "strided", "misaligned"])


def lay_out(values, layout, rng):
    """The values in a new view. Its base holds junk everywhere else."""
    rank, scattered = values.ndim, layout == "strided"
    order = rng.permutation(rank) if layout == "permuted" or scattered else np.arange(rank)
    steps = rng.choice([1, 1, 2, -1, -2], rank) if scattered else np.ones(rank, int)
    shape = [values.shape[axis] * abs(step) for axis, step in zip(order, steps)]
    memory = np.full(math.prod(shape) * values.itemsize + 128, JUNK, np.uint8)
    whole = np.ndarray(shape, values.dtype, memory, offset=64 + (layout == "misaligned"))
    view = whole[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view[...] = values
    return view


def assert_surroundings_intact(view):
    view[...] = np.full(view.itemsize, JUNK, np.uint8).view(view.dtype)[0]
    assert (view.base == JUNK).all()


def squeezed(draw, shape):
    """A shape of the same rank that broadcasts to `shape`."""
    return tuple(1 if draw(st.booleans()) else size for size in shape)


def broadcastable(draw, shape):
    return squeezed(draw, shape)[draw(st.integers(0, len(shape))) :]


def expand_scales(scale, shape, block):
    """One scale for each element."""
    scale = wide(scale)
    for axis, size in zip((-2, -1), block or ()):
        scale = scale.take(np.arange(shape[axis]) // (2**62 if size == -1 else size), axis)
    return np.broadcast_to(scale, shape)


def blocks_of(shape, block):
    return tuple(1 if size == -1 else -(-n // size) for n, size in zip(shape[-2:], block))


block_sizes = st.sampled_from([1, 2, 3, 16, 32, -1])
blocks = st.tuples(block_sizes, block_sizes)


class Operand(NamedTuple):
    given: object
    exact: np.ndarray

    @property
    def result_type(self):
        plain = isinstance(self.given, np.ndarray) and self.given.itemsize == 2
        return self.given.dtype if plain else np.dtype("float32")


ABSENT = Operand(None, np.float64(0))


@st.composite
def arrays(draw, shape, dtypes=dtypes):
    rng = draw(seeds)
    stored = squeezed(draw, shape) if draw(st.integers(0, 7)) == 7 else shape
    data = lay_out(rng.standard_normal(stored).astype(draw(dtypes)), draw(layouts), rng)
    return Operand(np.broadcast_to(data, shape), wide(np.broadcast_to(data, shape)))


@st.composite
def scaled_arrays(draw, shape):
    block = draw(st.none() | blocks) if len(shape) >= 2 else None
    skipped = [draw(st.integers(0, 3)) for _ in block or ()]
    shape = (*shape[: len(shape) - len(skipped)], *map(sum, zip(shape[-2:], skipped)))
    data, exact = draw(arrays(shape))
    scale_shape = squeezed(draw, shape)
    if block:
        scale_shape = scale_shape[:-2] + blocks_of(shape, block)
    rng = draw(seeds)
    scale_type = draw(st.sampled_from(["float32", "float16", "bfloat16", "float8_e8m0fnu"]))
    scale = lay_out(rng.uniform(0.3, 2, scale_shape).astype(scale_type), draw(layouts), rng)
    index = (..., *(slice(start, None) for start in skipped))
    exact = exact * expand_scales(scale, shape, block)
    return Operand(ht.Scaled(data, scale, block)[index], exact[index])


def operands(shape):
    return arrays(shape) | arrays(shape) | scaled_arrays(shape)


def optional(shape):
    return st.just(ABSENT) | operands(shape)


@st.composite
def targets(draw, shape, dtypes=dtypes):
    return lay_out(np.zeros(shape, draw(dtypes)), draw(layouts), draw(seeds))


def run(data, operation, shape, default_type, dtypes=dtypes):
    """Calls with no `out`, an `out_dtype` or an `out`, and checks where the first result went."""
    options = data.draw(
        st.just({})
        | st.fixed_dictionaries({"out_dtype": dtypes})
        | st.fixed_dictionaries({"out": targets(shape, dtypes)})
    )
    results = operation(**options)
    first, *others = results if isinstance(results, tuple) else [results]
    kept = first.copy()
    if "out" in options:
        assert first is options["out"]
        assert_surroundings_intact(first)
    else:
        assert first.dtype == options.get("out_dtype", default_type)
    return (kept, *others) if others else kept
