"""The int16 route's guard, on seeded mixtures of what breaks block-scaled integers."""

import numpy as np
import pytest

import halftile as ht
from reference import UNIT, rms, wide

# Short bfloat16 heads may be multiplied as they are, unless their size is no multiple of 32.
TYPES_AND_WIDTHS = [("float16", 64), ("bfloat16", 64), ("bfloat16", 72)]


def scaled_at(x, index, factor):
    x[index] *= factor
    return x


def spread(rng, shape):
    return np.exp(rng.standard_normal(shape) * rng.uniform(0, 3)) / 3


DISTORTIONS = [
    lambda x, rng: x * 10 ** rng.uniform(-2, 1),
    lambda x, rng: x + rng.standard_normal(x.shape[1]) * 10 ** rng.uniform(-1, 2),
    lambda x, rng: scaled_at(x, np.s_[:, rng.integers(x.shape[1])], 10 ** rng.uniform(-5, 2.5)),
    lambda x, rng: scaled_at(x, rng.integers(len(x), size=2), 10 ** rng.uniform(-5, 3)),
    lambda x, rng: scaled_at(x, np.s_[rng.integers(len(x)) :, 0], 10 ** rng.uniform(-5, -1)),
    lambda x, rng: scaled_at(x, 0, 1e-3),
    lambda x, rng: x[rng.integers(rng.integers(1, 9), size=len(x))],
    lambda x, rng: x[np.minimum(np.arange(len(x)), rng.integers(len(x)))],
    lambda x, rng: x[0] + x * 10 ** rng.uniform(-3, -1),
    lambda x, rng: x[:, :1] * np.ones_like(x),
    lambda x, rng: x * (rng.random(x.shape) < 10 ** rng.uniform(-2, -0.3)),
    lambda x, rng: x * spread(rng, x.shape),
    lambda x, rng: x * spread(rng, (len(x), 1)),
    lambda x, rng: np.sign(x),
    lambda x, rng: abs(x),
]


def hostile(rng, shape):
    x = rng.standard_normal(shape)
    for choice in rng.integers(len(DISTORTIONS), size=rng.integers(3)):
        x = DISTORTIONS[choice](x, rng)
    return np.clip(x, -6e4, 6e4)


def draw_head(rng, dtype, widest):
    queries, keys = rng.choice([80, 100, 200]), rng.choice([97, 200, 500])
    depth, value_depth = rng.choice([32, 64, 128]), rng.choice([1, 24, widest])
    q, k = hostile(rng, (queries, depth)), hostile(rng, (keys, depth))
    if rng.random() < 0.3:  # a sink, which every query favours
        q[:, 0], k[:, 0] = rng.uniform(1, 5), 0
        k[0, 0] = rng.uniform(0, 4) * depth**0.5
    return [x.astype(dtype) for x in (q, k, hostile(rng, (keys, value_depth)))]


def exact_weights(q, k, causal):
    scores = wide(q) @ wide(k).T / np.sqrt(q.shape[1])
    if causal:
        scores[~np.tri(*scores.shape, dtype=bool)] = -np.inf
    lse = np.logaddexp.reduce(scores, axis=1)
    return np.exp(scores - lse[:, None]), lse


@pytest.mark.parametrize(("dtype", "widest"), TYPES_AND_WIDTHS)
def test_hostile_mixtures_keep_the_promise(dtype, widest):
    # With math="fast" an f32 result has f16's grade, without f16's underflow.
    math = "fast" if dtype == "float16" else "default"
    out_dtype, promise = "float32" if math == "fast" else dtype, 8 * UNIT[dtype]
    for seed in range(400):
        rng = np.random.default_rng(seed)
        q, k, v = draw_head(rng, dtype, widest)
        options = {"causal": rng.random() < 0.3, "q_offset": 0, "return_lse": True}
        out, lse = ht.attention(q, k, v, math=math, out_dtype=out_dtype, **options)
        plain, plain_lse = ht.attention(q, k, v, out_dtype="float32", **options)
        weights, exact_lse = exact_weights(q, k, options["causal"])
        exact, size = weights @ wide(v), weights @ abs(wide(v))
        for axis in (0, 1):
            allowed = promise * rms(size, axis) + 2 * rms(plain - exact, axis) + 1e-30
            assert (rms(wide(out) - exact, axis) <= allowed).all(), (seed, axis)
        assert abs(lse - exact_lse).max() <= promise + 2 * abs(plain_lse - exact_lse).max(), seed


@pytest.mark.parametrize(("dtype", "width"), TYPES_AND_WIDTHS)
def test_a_head_that_copies_values_copies_them_exactly(dtype, width):
    rng = np.random.default_rng(0)
    k = np.sign(rng.standard_normal((200, 64))).astype(dtype)
    v = rng.standard_normal((200, width)).astype(dtype)
    order = rng.permutation(200)
    np.testing.assert_array_equal(wide(ht.attention(k[order], k, v, scale=1.0)), wide(v[order]))


@pytest.mark.parametrize("queries", [1, 100])
@pytest.mark.parametrize("codes", ["float8_e5m2", "float16"])
def test_tiny_scales_are_not_flushed(codes, queries):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((rows, 64), np.float32) for rows in (queries, 200, 200))
    v = ht.quantize(v * np.float32(1e-33), codes, block=(1, -1))
    exact = exact_weights(q, k, False)[0] @ wide(ht.cast(v, "float32"))
    out = ht.attention(q, k, v, out_dtype="bfloat16")
    assert rms(wide(out) - exact) <= UNIT["bfloat16"] * rms(exact)
