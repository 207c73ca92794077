"""Scaled tensors: their views, their copies, and quantizing into them."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import halftile as ht
from calls import contents
from reference import assert_same_bits, wide
from strategies import blocks, blocks_of, expand_scales, scaled_arrays

FP8 = "float8_e4m3fn"
shapes = st.lists(st.integers(1, 7), max_size=4).map(tuple)


def values(scaled):
    return ht.cast(scaled, "float32")


@given(st.data(), shapes)
def test_views_carry_their_scales(data, shape):
    scaled, exact = data.draw(scaled_arrays(shape))
    for _ in range(3):
        index = data.draw(basic_indices(exact.shape, max_dims=5, allow_newaxis=True))
        try:
            scaled, exact = scaled[index], np.asarray(exact[index])
        except ValueError as error:
            assert "cannot step" in str(error) and max(scaled.block) > 1
        if exact.ndim:
            axes = [data.draw(st.integers(-exact.ndim, exact.ndim - 1)) for _ in range(2)]
            scaled, exact = scaled.swapaxes(*axes), exact.swapaxes(*axes)
        assert scaled.shape == exact.shape
        np.testing.assert_array_equal(values(scaled), np.float32(exact))


@given(st.data(), blocks)
def test_quantizing_into_a_slice_never_changes_its_neighbours(data, block):
    shape = (2, 6, 7)
    scale_shape = (2, *blocks_of(shape, block))
    cache = ht.Scaled(np.ones(shape, FP8), np.ones(scale_shape, np.float32), block)
    ends = [sorted(data.draw(st.tuples(st.integers(0, n), st.integers(0, n)))) for n in shape]
    index = tuple(slice(*pair) for pair in ends)
    inside = np.zeros(shape, bool)
    inside[index] = True
    owners = expand_scales(np.arange(cache.scale.size).reshape(scale_shape), shape, block)

    x = np.full(inside[index].shape, 896, np.float32)
    if set(owners[inside]) & set(owners[~inside]):
        with pytest.raises(ValueError, match="share"):
            ht.quantize(x, out=cache[index])
        assert (values(cache) == 1).all()
    else:
        ht.quantize(x, out=cache[index])
        np.testing.assert_array_equal(values(cache), np.where(inside, 896, 1))


@pytest.mark.parametrize("block", [None, (1, -1)])
def test_a_cache_grows_a_token_at_a_time(rng, block):
    k = rng.standard_normal((2, 9, 16), np.float32)
    cache = ht.Scaled(np.zeros(k.shape, FP8), np.zeros((2, 9, 1), np.float32), block)
    ht.quantize(k[:, :4], FP8, block=(1, -1), out=cache[:, :4])
    for token in range(4, 9):
        out = cache[:, token]
        assert ht.quantize(k[:, token], FP8, out=out) is out
    assert contents(cache) == contents(ht.quantize(k, FP8, block=(1, -1)))


def test_a_cache_with_one_fixed_scale():
    cache, x = ht.Scaled(np.zeros((4, 2), FP8), 0.5), np.float32([3, 5])
    ht.quantize(x, scale=cache.scale, out=cache[1])
    ht.quantize(x, scale=0.5, out=cache[2])
    for scale in (None, 0.25):
        with pytest.raises(ValueError, match="share"):
            ht.quantize(x, scale=scale, out=cache[3])
    assert values(cache).tolist() == [[0, 0], [3, 5], [3, 5], [0, 0]]


def test_given_scales_are_written_to_out():
    cache, x = ht.Scaled(np.zeros((3, 2), FP8), np.ones((3, 1), np.float32)), np.float32([[8, 16]])
    ht.quantize(x, scale=np.float32([[4]]), out=cache[1:2])
    assert (cache.scale.ravel().tolist(), wide(cache.data[1]).tolist()) == ([1, 4, 1], [2, 4])
    before = contents(cache)
    with pytest.raises(ValueError, match="shape"):
        ht.quantize(x, scale=8.0, out=cache)
    assert contents(cache) == before


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dtype": "float8_e5m2"}, ValueError, "out is float8_e4m3fn"),
        ({"block": (2, -1)}, ValueError, "blocks"),
        ({"block": (1, 2)}, ValueError, "blocks"),
        ({"scale_dtype": "bfloat16"}, ValueError, "scale_dtype is bfloat16"),
        ({"scale": np.float16(1)}, TypeError, "scale is float16"),
        ({"scale": np.ones(4, np.float32)}, ValueError, "scale has shape"),
    ],
)
def test_out_must_agree_with_the_options(options, error, words):
    out = ht.Scaled(np.zeros((4, 4), FP8), np.ones((4, 1), np.float32))
    with pytest.raises(error, match=words):
        ht.quantize(np.ones((4, 4), np.float32), out=out, **options)


def test_scales_come_from_finite_values():
    result = ht.quantize(np.float32([np.inf, np.nan, -896]), "float8_e4m3fn")
    np.testing.assert_array_equal(values(result), [np.nan, np.nan, -896])


def test_int8_rounds_ties_to_even_and_saturates():
    result = ht.quantize(np.float32([0.5, 1.5, -2.5, 126.6, 1e9, -128]), "int8", scale=1)
    assert_same_bits(result.data, np.int8([0, 2, -2, 127, 127, -127]))


@pytest.mark.parametrize("scale_dtype", ["float32", "float16", "bfloat16", "float8_e8m0fnu"])
def test_int8_is_within_half_a_step(rng, scale_dtype):
    x = rng.standard_normal((5, 70), np.float32)
    result = ht.quantize(x, np.int8, block=(1, 32), scale_dtype=scale_dtype)
    assert (result.data.dtype, result.scale.dtype) == (np.int8, scale_dtype)
    steps = expand_scales(wide(result.scale), x.shape, (1, 32))
    assert_same_bits(values(result), np.float32(result.data * steps))
    assert (abs(result.data * steps - x) <= steps * 0.50001).all()
    assert abs(result.data).max() >= (64 if scale_dtype == "float8_e8m0fnu" else 126)
    empty = ht.quantize(x[:0], "int8", scale_dtype=scale_dtype)
    assert empty.scale == ht.quantize(x * 0, "int8", scale_dtype=scale_dtype).scale


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_int8_hides_no_nan_or_infinity(odd):
    x = np.float32([[127, odd], [127, -3]])
    result = ht.quantize(x, "int8", block=(1, -1))
    np.testing.assert_array_equal(values(result), [[np.nan, np.nan], [127, -3]])
    with pytest.raises(ValueError, match="NaN or infinity"):
        ht.quantize(x, "int8", scale=1)


def test_queries_and_activations_refuse_int8():
    x = np.ones((1, 4, 16), np.float32)
    codes = ht.quantize(x, "int8")
    for call in (lambda: ht.attention(codes, x, x), lambda: ht.linear(codes, x[0])):
        with pytest.raises(TypeError, match="has type int8"):
            call()


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy]
    + [lambda x, p=protocol: pickle.loads(pickle.dumps(x, p)) for protocol in (0, 5)],
)
def test_copies_of_a_slice_from_the_middle_of_a_block(rng, duplicate):
    original = ht.quantize(rng.standard_normal((9, 9), np.float32), FP8, block=(4, 4))[3:, 2:7]
    replica = duplicate(original)
    assert replica.block == (4, 4)
    assert_same_bits(values(replica), values(original))
    assert np.shares_memory(replica.data, original.data) == (duplicate is copy.copy)


def test_parts_are_the_callers_own():
    data, scale = np.ones((4, 6), FP8), np.ones((2, 1), np.float16)
    scaled = ht.Scaled(data, scale, block=[2, -1])
    assert scaled.data is data and scaled.scale is scale
    assert (scaled.block, scaled.nbytes, len(scaled), len(list(scaled))) == ((2, -1), 28, 4, 4)
    with pytest.raises(AttributeError):
        scaled.data = data


@pytest.mark.parametrize(
    ("scale", "block", "error", "words"),
    [
        (np.ones(4, np.float32), None, ValueError, "rank"),
        (np.ones((2, 1), np.float32), None, ValueError, "broadcast"),
        (np.ones((4, 1)), None, TypeError, "scale has type float64"),
        (np.ones((4, 1), FP8), None, TypeError, "scale is float8_e4m3fn"),
        (np.ones((1, 2), np.float32), (2, 2), ValueError, "each block"),
        (np.ones((2, 2), np.float32), (0, 2), ValueError, "block"),
        (np.ones((2, 2), np.float32), (2, 2, 2), ValueError, "block"),
        (np.ones((2, 2), np.float32), 2, TypeError, "block"),
        ([1.0], None, TypeError, "scale"),
    ],
)
def test_bad_scales(scale, block, error, words):
    with pytest.raises(error, match=words):
        ht.Scaled(np.ones((4, 4), FP8), scale, block)


def test_parts_that_shrink_afterwards_are_refused():
    scaled = ht.Scaled(np.ones((4, 4), FP8), np.ones((4, 1), np.float32))
    scaled.scale.resize((2, 1), refcheck=False)
    with pytest.raises(ValueError, match="scale has shape"):
        values(scaled)


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (4, IndexError),
        ((0, 0, 0), IndexError),
        ((..., ...), IndexError),
        ([0, 1], TypeError),
        (np.array([1]), TypeError),
        (True, TypeError),
    ],
)
def test_bad_indices(index, error):
    with pytest.raises(error):
        ht.Scaled(np.ones((4, 4), FP8), 1.0)[index]


def test_the_ipu_form_goes_both_ways():
    codes = np.arange(256, dtype=np.uint8)
    for top_bit, dtype in [(0x80, "float8_e4m3fnuz"), (0, "float8_e5m2fnuz")]:
        for power in range(-32, 32):
            scaled = ht.Scaled.from_ipu(codes, top_bit | power % 64)
            np.testing.assert_array_equal(values(scaled), wide(codes.view(dtype)) * 2.0**power)
            view, byte = scaled.to_ipu()
            assert (byte, view.dtype) == (top_bit | power % 64, np.uint8)
            assert np.shares_memory(view, codes)


def test_what_the_ipu_form_cannot_hold():
    fnuz = np.ones((2, 2), "float8_e4m3fnuz")
    for scale in (3.0, 2.0**32, np.float32([[1], [2]])):
        with pytest.raises(ValueError, match="scale"):
            ht.Scaled(fnuz, scale).to_ipu()
    with pytest.raises(TypeError, match=FP8):
        ht.Scaled(fnuz.view(FP8), 1.0).to_ipu()
    with pytest.raises(ValueError, match="metadata_byte"):
        ht.Scaled.from_ipu(fnuz, 256)
    with pytest.raises(TypeError, match="codes"):
        ht.Scaled.from_ipu(fnuz, 0)


def test_numpy_does_not_take_it_for_a_list():
    with pytest.raises(TypeError, match="gives its values"):
        np.asarray(ht.Scaled(np.ones(2, np.float32), 2))


def test_a_scaled_without_parts_is_refused():
    with pytest.raises(AttributeError, match="ht_cast: x is a Scaled that has no _data"):
        ht.cast(ht.Scaled.__new__(ht.Scaled), "float32")
    with pytest.raises(TypeError, match="self must be a Scaled"):
        ht.Scaled.__init__(object(), np.ones(2, np.float32), 1.0)
