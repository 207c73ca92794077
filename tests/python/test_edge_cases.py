"""Faults that other libraries have shipped, at lengths that reach vector bodies and tails.

Those of attention, stochastic rounding and threads are in the files for those subjects.
"""

import ctypes
import mmap
import platform

import numpy as np
import pytest

import halftile as ht
from reference import FP8, NARROW, bits, to_panels, wide

nan, inf = np.nan, np.inf
equal = np.testing.assert_array_equal


@pytest.fixture(params=[1, 7, 65, 300])
def copies(request):
    return request.param


@pytest.fixture
def many(copies):
    return lambda values, dtype="float32": np.tile(np.array(values, dtype), copies)


def test_fp8_overflow(many):
    x = many([464, 465, 500])
    equal(wide(ht.cast(x, "float8_e4m3fn")), 448)
    equal(wide(ht.cast(x, "float8_e4m3fn", saturate=False)), many([448, nan, nan]))


@pytest.mark.parametrize("stochastic", [None, ht.Stream(0)])
@pytest.mark.parametrize("dtype", FP8)
def test_a_tiny_negative_is_not_the_nan_of_fnuz(many, dtype, stochastic):
    codes = bits(ht.cast(many([-0.0, -1e-19]), dtype, stochastic=stochastic))
    equal(codes, 0 if dtype.endswith("fnuz") else 0x80)


def test_rounding_happens_once(many):
    x = many([1.0625 + 2**-20])
    for result in [
        ht.cast(x, "float8_e4m3fn"),
        ht.reduce([x], out_dtype="float8_e4m3fn"),
        ht.linear(x[:, None], np.ones((17, 1), np.float16), out_dtype="float8_e4m3fn"),
        ht.scaled_add(np.zeros(x.shape, "float8_e4m3fn"), x),
    ]:
        equal(bits(result), 0x39)


@pytest.mark.parametrize("dtype", FP8)
def test_every_reader_decodes_every_code(copies, dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    values = wide(codes)
    equal(ht.cast(codes, "float32"), values)
    w = np.zeros((256, 70), dtype)
    w[:, 33] = codes
    x = np.ones((copies, 70), np.float16)
    for weights in (w, ht.pack(w)):
        equal(ht.linear(x, weights, out_dtype="float32"), np.tile(values, (copies, 1)))
    out = ht.attention(np.float32(x), w[:1], codes[None])
    equal(out, np.tile(values, (copies, 1)))


@pytest.mark.parametrize("stochastic", [None, ht.Stream(0)])
@pytest.mark.parametrize("saturate", [None, True, False])
def test_nan_stays_nan(many, stochastic, saturate):
    x = many([0x7F800100, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF], "uint32").view(np.float32)
    for dtype in NARROW:
        assert np.isnan(wide(ht.cast(x, dtype, stochastic=stochastic, saturate=saturate))).all()


@pytest.mark.parametrize("dtype", FP8)
def test_a_zero_or_tiny_maximum(many, dtype):
    x = np.stack([many([0, 0]), many([1e-38, 0])])
    result = ht.quantize(x, dtype, block=(1, -1))
    assert np.isfinite(result.scale).all()
    np.testing.assert_allclose(ht.cast(result, "float32"), x, rtol=2**-3)


def test_a_partial_last_block(copies):
    w = ht.Scaled(np.ones((192, 128), "float8_e4m3fn"), np.float32([[1], [2]]), block=(128, 128))
    rows = np.repeat([1, 2], [128, 64])
    equal(ht.cast(w, "float32"), np.tile(rows[:, None], 128))
    for weights in (w, ht.pack(w)):
        equal(ht.linear(np.ones((copies, 128), np.float16), weights), [128 * rows] * copies)


def test_factors_are_not_rounded_to_16_bits(many):
    for b in (2**-26, np.float32([2**-26])):
        equal(ht.scaled_add(many([0], "float16"), many([1024], "float16"), b=b), 2**-16)


def test_the_tail_is_like_the_body(many):
    equal(ht.scaled_add(many([-49152], "float16"), many([32768], "float16"), b=3), 49152)


@pytest.mark.parametrize("math", ["default", "strict", "fast"])
def test_sums_are_not_kept_in_16_bits(copies, math):
    x = np.ones((copies, 600), "bfloat16")
    equal(wide(ht.linear(x, x, math=math)), 600)
    equal(wide(ht.matmul(x, x.T, math=math)), 600)
    equal(wide(ht.conv2d(x[None, None], x[:, None, None], math=math)), 600)
    equal(wide(ht.reduce([x[:, :2]] * 600)), 600)


@pytest.mark.parametrize(("activation", "tail"), [("gelu", -5.9195e-9), ("gelu_tanh", -8.4396e-11)])
def test_gelu_far_out(many, activation, tail):
    x, one = many([inf, -inf, 12, 3e38, -6]), np.ones((1, 1), np.float32)
    for result in (
        ht.reduce([x], activation=activation),
        ht.linear(x[:, None], one, activation=activation).ravel(),
    ):
        np.testing.assert_allclose(result, many([inf, 0, 12, 3e38, tail]), rtol=2e-5)
        assert np.signbit(result[1::5]).all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "float8_e4m3fn"])
@pytest.mark.parametrize("channels", [1, 17, 64])
def test_convolution_corners(dtype, channels):
    def image(rows):
        x = np.zeros((channels, *np.shape(rows), channels), dtype)
        x[..., 0] = rows
        return x

    equal(ht.conv2d(image([[1, 2], [3, 4]]), image([[1, 1], [1, 2]])), 14)
    out = ht.conv2d(image([range(1, 8)]), image([[1, 10]]), stride=3)
    equal(out, np.broadcast_to([[21], [54]], (channels, 1, 2, channels)))


def test_the_callers_rounding_mode(many):
    library = ctypes.CDLL(None)
    upward = {"x86_64": 0x800, "aarch64": 0x400000, "arm64": 0x400000}[platform.machine()]
    x, tiny = many([1]), many([2**-30])
    assert library.fesetround(upward) == 0
    try:
        ht.scaled_add(x, tiny)
        mode = library.fegetround()
    finally:
        library.fesetround(0)
    assert mode == upward
    equal(x, 1)


def test_offsets_do_not_wrap_at_2_to_the_31():
    memory = mmap.mmap(-1, 2**31 + 128, flags=mmap.MAP_PRIVATE)
    memory[0], memory[2**31 + 64] = 0x38, 0x40
    x = np.ndarray((2, 1), "float8_e4m3fn", memory, strides=(2**31 + 64, 1))
    one = np.ones((1, 1), np.float32)
    equal(ht.cast(x, "float32"), [[1], [2]])
    equal(ht.linear(x, one), [[1], [2]])
    equal(ht.linear(one, x), [[1, 2]])
    equal(ht.conv2d(x[None, None], one[None, None]).ravel(), [1, 2])
    equal(ht.attention(one, np.zeros((2, 1), np.float32), x), 1.5)
    equal(wide(ht.scaled_add(x, one)), [[2], [3]])


def test_misaligned_weights(many, copies):
    w = np.ndarray((3, 2 * copies), "bfloat16", bytearray(12 * copies + 1), offset=1)
    w[:] = many([1, 2])
    equal(ht.linear(many([3, 4], "bfloat16"), w, out_dtype="float32"), 11 * copies)


@pytest.mark.parametrize("keys", [15, 31, 47])
def test_softmax_leaves_neighbouring_rows_alone(keys):
    weights, _, row_sum = ht.softmax_block(
        to_panels(np.ones((3, 64), np.float16)), scale=1, keys=keys, layout="panels"
    )
    equal(weights, to_panels(np.tile(np.arange(64) < keys, (3, 1))))
    equal(row_sum, keys)


def test_two_ipu_scales_do_not_wrap():
    x = ht.Scaled.from_ipu(np.full((1, 1, 1, 32), 0x40, np.uint8), 0x80 | 31)
    equal(ht.conv2d(x, x), 32 * 2.0**62)
