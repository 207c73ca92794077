"""Products of Scaled tensors are those of their values, however large or small the codes are."""

import numpy as np
import pytest

import halftile as ht

# The codes' type, and the size of the other operand.
CASES = [("bfloat16", 1), ("float32", 1), ("float16", 1e35), ("float8_e5m2", 1e35)]
pytestmark = pytest.mark.parametrize(("dtype", "size"), CASES)


def gaussian(size, *shape):
    return (np.random.default_rng(shape).standard_normal(shape) * size).astype(np.float32)


def values(x):
    return ht.cast(x, "float32")


def assert_close(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("block", [None, (1, -1), (1, 32), (8, 64), (-1, 1)])
@pytest.mark.parametrize("rows", [1, 3, 50])
def test_linear(dtype, size, block, rows):
    x = ht.cast(gaussian(size, rows, 320), "bfloat16")
    w = ht.quantize(gaussian(1e-3 / size**0.5, 70, 320), dtype, block=block)
    expected = values(x).astype(np.float64) @ values(w).T
    for weights in (w, ht.pack(w)):
        out = expected.astype(np.float32)
        assert_close(ht.linear(x, weights, add=out, out=out), 2 * expected)
    assert_close(ht.linear(w, x, out_dtype="float32"), expected.T)
    assert_close(ht.matmul(x[:, :70], w), values(x)[:, :70].astype(np.float64) @ values(w))


@pytest.mark.parametrize("side", [3, 12])
def test_conv2d(dtype, size, side):
    x = ht.cast(gaussian(size, 2, side, side, 16), "bfloat16")
    w = ht.quantize(gaussian(size**-0.5, 70, 3, 3, 16), dtype)
    expected = ht.conv2d(values(x), values(w))
    for weights in (w, ht.pack(w)):
        assert_close(ht.conv2d(x, weights, out_dtype="float32"), expected)


@pytest.mark.parametrize("block", [None, (1, -1)])
@pytest.mark.parametrize("queries", [1, 4, 40])
def test_attention(dtype, size, block, queries):
    q = gaussian(size, queries, 64)
    k = ht.quantize(gaussian(1 / size, 200, 64), dtype, block=block)
    v = ht.quantize(gaussian(1, 200, 48), dtype, block=block)
    assert_close(ht.attention(q, k, v), ht.attention(q, values(k), values(v)))


@pytest.mark.parametrize("addend", ["bias", "add"])
@pytest.mark.parametrize("rows", [1, 30])
def test_an_addend_with_a_subnormal_scale(dtype, size, addend, rows):
    x = ht.cast(np.zeros((rows, 64), np.float32), "bfloat16")
    w = ht.cast(gaussian(size, 64, 64), "bfloat16")
    scaled = ht.Scaled(ht.cast(np.full(64, 448, np.float32), dtype), np.float32([2.0**-127]))
    assert (values(ht.linear(x, w, **{addend: scaled})) == 448 * 2.0**-127).all()
