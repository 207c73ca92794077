"""The many forms of a NumPy array and of a type, and the types of results."""

import copy
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import halftile as ht
from reference import TYPES, assert_same_bits, wide


@pytest.mark.parametrize("name", TYPES)
def test_every_spelling_of_a_type(name):
    for spelling in (name, np.dtype(name), np.dtype(name).type):
        assert ht.cast(np.ones(3, np.float32), spelling).dtype == name


@pytest.mark.parametrize(
    "dtype", [float, "float64", ">f4", "int8", "float8", "float8_e8m0fnu", ml_dtypes.int4, None]
)
def test_other_types_are_refused(dtype):
    with pytest.raises(TypeError, match="dtype"):
        ht.cast(np.ones(3, np.float32), dtype)


def test_scalars_and_zero_dimensions():
    for x in (np.float32(1.5), ml_dtypes.bfloat16(1.5), np.array(1.5, np.float16)):
        assert_same_bits(ht.cast(x, "float16"), np.array(1.5, np.float16))
    with pytest.raises(TypeError, match="x is a NumPy scalar"):
        ht.scaled_add(np.float32(1), np.float32(1))
    with pytest.raises(TypeError, match="x has type float64"):
        ht.cast(np.float64(1), "float16")


@pytest.mark.parametrize(
    "b",
    [
        3,
        3.0,
        np.float64(3),
        np.int8(3),
        np.array([[3]]),
        np.array([3], "float8_e5m2"),
        ht.Scaled(np.float16([1.5]), 2.0),
    ],
)
def test_every_spelling_of_a_factor(b):
    assert ht.scaled_add(np.float32([1]), np.float32([2]), b=b) == 7


def swapped():
    return np.arange(6, dtype=np.dtype("float32").newbyteorder())


def field():
    records = np.zeros(6, [("tag", "u1"), ("value", "f4")])
    records["value"] = range(6)
    return records["value"]


@pytest.mark.parametrize("make", [swapped, field])
def test_arrays_that_no_view_describes_are_read_but_not_written(make):
    assert ht.cast(make(), "float16").tolist() == list(range(6))
    with pytest.raises(ValueError, match="out must be in native byte order"):
        ht.cast(np.ones(6, np.float16), out=make())


def test_swapped_integers():
    x = np.float32([[[[1], [3], [9]]]])
    lengths = np.array([2], np.dtype("int32").newbyteorder())
    assert ht.attention(0 * x, x, x, kv_lengths=lengths).ravel().tolist() == [2, 2, 2]


def test_subclasses(tmp_path):
    np.save(tmp_path / "x.npy", np.float16([1, 2]))
    result = ht.cast(np.load(tmp_path / "x.npy", mmap_mode="r"), "float32")
    assert (type(result), result.tolist()) == (np.ndarray, [1, 2])
    with pytest.raises(TypeError, match="x is a masked array"):
        ht.cast(np.ma.array(result, mask=[0, 1]), "float16")


def test_nothing_is_copied():
    x, out = np.ones((2, 512, 512), "bfloat16")
    tracemalloc.start()
    ht.linear(x[::-1], ht.Scaled(x.T, 2.0), out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4096
    assert (wide(out) == 1024).all()


def test_default_result_types():
    f32, f16, bf16, fp8 = (np.ones((2, 2), dtype) for dtype in TYPES[:4])
    scaled = ht.Scaled(f16, 1.0)
    for result, dtype in [
        (ht.linear(f16, f32, f32[0]), "float16"),
        (ht.linear(bf16, ht.Scaled(fp8, 1.0)), "bfloat16"),
        (ht.linear(f16, f16, add=bf16), "bfloat16"),
        (ht.linear(f16, f16, add=fp8), "float32"),
        (ht.linear(fp8, f16), "float32"),
        (ht.rms_norm(scaled), "float32"),
        (ht.attention(bf16, fp8, f16), "bfloat16"),
        (ht.matmul(f16, f16), "float16"),
        (ht.matmul(f16, bf16), "float32"),
        (ht.matmul(f16, scaled), "float32"),
        (ht.matmul(fp8, fp8), "float32"),
        (ht.reduce([bf16, bf16], bias=bf16[0]), "bfloat16"),
        (ht.reduce([bf16, f16]), "float32"),
        (ht.reduce([bf16], bias=f16[0]), "float32"),
    ]:
        assert result.dtype == dtype
        assert result.flags.c_contiguous and result.flags.owndata


@pytest.mark.parametrize(
    ("padding", "sides"),
    [
        (2, ((2, 2), (2, 2))),
        ((1, 2), ((1, 1), (2, 2))),
        ([[0, 1], 2], ((0, 1), (2, 2))),
        ("same", ((0, 1), (0, 1))),
        ("valid", ((0, 0), (0, 0))),
    ],
)
def test_every_spelling_of_padding(rng, padding, sides):
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(1, 5, 5, 3), (4, 2, 2, 3)])
    expected = ht.conv2d(np.pad(x, [(0, 0), *sides, (0, 0)]), w)
    np.testing.assert_allclose(ht.conv2d(x, w, padding=padding), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", TYPES)
def test_packed_weights_are_a_copy_of_the_same_width(dtype):
    w = np.ones((256, 256), dtype)
    packed = ht.pack(w)
    w[...] = 0
    assert (ht.linear(np.ones(256, np.float16), packed) == 256).all()
    assert w.nbytes <= packed.nbytes < 1.1 * w.nbytes
    assert copy.deepcopy(packed) is copy.copy(packed) is packed
    with pytest.raises(TypeError, match="pack them again"):
        pickle.dumps(packed)


@pytest.mark.parametrize("option", ["stride", "padding", "dilation"])
def test_packing_binds_only_the_options_given(option):
    x, w = np.ones((1, 9, 9, 4), np.float16), np.ones((4, 3, 3, 4), np.float16)
    expected = ht.conv2d(x, w, **{option: 2})
    for packed in (ht.pack(w), ht.pack(w, **{option: 2})):
        assert_same_bits(ht.conv2d(x, packed, **{option: 2}), expected)
    with pytest.raises(ValueError, match=option):
        ht.conv2d(x, ht.pack(w, **{option: 2}))


def test_packed_weights_serve_only_their_operation():
    x = np.ones((1, 1, 1, 4), np.float16)
    with pytest.raises(ValueError, match="ht_linear"):
        ht.linear(x, ht.pack(x))
    with pytest.raises(ValueError, match="ht_conv2d"):
        ht.conv2d(x, ht.pack(x[0, 0]))
    with pytest.raises(TypeError, match=r"b must be .* not Packed"):
        ht.matmul(x, ht.pack(x[0, 0]))
