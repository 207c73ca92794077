"""What a frozen model needs: scales that fold into a layer, and weights that come back."""

import ml_dtypes
import numpy as np
import pytest

import halftile as ht

TYPES = [np.float32, np.float16, ml_dtypes.bfloat16]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("dtype", TYPES)
def test_output_scale(dtype, rows):
    x, w = normal(rows, 40, dtype=dtype), normal(70, 40, dtype=dtype)
    (scale, bias), add = normal(2, 70, dtype=dtype), normal(rows, 70)
    exact = np.float64(scale) * (np.float64(x) @ np.float64(w).T) + np.float64(bias) + add
    options = {"output_scale": scale, "add": add, "activation": "relu"}
    filters = ht.pack(w[:, None, None], compact=True)
    for got in (
        ht.linear(x, w, bias, **options),
        ht.linear(x, ht.pack(w), bias, **options),
        ht.conv2d(x[None, None], filters, bias, **options)[0, 0],
    ):
        np.testing.assert_allclose(got, np.maximum(exact, 0), rtol=0, atol=2e-5)


@pytest.mark.parametrize("math", ["default", "fast"])
@pytest.mark.parametrize("shape", [(70, 33), (2, 20, 8), (40, 3, 3, 34)])
@pytest.mark.parametrize("dtype", TYPES)
def test_unpack(dtype, shape, math):
    w = normal(*shape, dtype=dtype)
    packed = ht.pack(w, math=math, compact=True)
    assert ht.unpack(packed).dtype == dtype and ht.unpack(packed).tobytes() == w.tobytes()
    out = np.empty(shape[::-1], np.float32).T
    assert ht.unpack(packed, out=out) is out and np.array_equal(out, np.float32(w))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8", "int4"])
def test_unpack_applies_scales(dtype):
    w = ht.quantize(normal(20, 64), dtype, block=(1, 32))
    assert ht.unpack(ht.pack(w)).tobytes() == ht.cast(w, "float32").tobytes()
    assert ht.unpack(ht.pack(w), out_dtype="float16").tobytes() == ht.cast(w, "float16").tobytes()


def test_refusals():
    x, w = normal(2, 4), normal(3, 4)
    with pytest.raises(ValueError, match="output_scale has shape"):
        ht.linear(x, w, output_scale=normal(4))
    with pytest.raises(ValueError, match="output_scale cannot be used with a gate"):
        ht.linear(x, w, gate=w, output_scale=normal(3))
    with pytest.raises(TypeError, match="a Packed"):
        ht.unpack(w)
    with pytest.raises(ValueError, match="out has shape"):
        ht.unpack(ht.pack(w), out=x)


@pytest.mark.parametrize("rows", [1, 16])
def test_a_huge_scale_on_tiny_sums_that_cancel_keeps_the_int8_bound(rows):
    quantized = ht.quantize(normal(256, 1024) * 1e-12, "int8", block=(1, -1))
    w = np.float64(ht.cast(quantized, "float32"))
    basis, x = np.linalg.qr(w.T)[0], normal(rows, 1024, dtype=np.float64)
    x = np.float32((x - (1 - 1e-4) * (x @ basis) @ basis.T) * 1e-12)
    scale = np.full(256, 1e24, np.float32)
    got, exact = ht.linear(x, quantized, math="int8", output_scale=scale), x @ w.T * scale
    assert (np.linalg.norm(got - exact, axis=1) <= 2**-6 * np.linalg.norm(exact, axis=1)).all()
