"""Quantized: making one, its rows and copies, and what is refused."""

import copy
import io
import pickle
import sys

import numpy as np
import pytest
import torch

import halftile as ht
import reference as ref
from calls import make_call
from reference import assert_rounded, assert_same_bits, rms, wide

# What `quantize` takes, the bytes of a row of 256, and the most error on Gaussian weights.
RECIPES = {
    "int4": ({"dtype": "int4"}, 144, 0.083),
    "int4 by 128": ({"dtype": "int4", "block": (1, 128), "scale_dtype": "float16"}, 132, 0.102),
    "int4 with zeros": ({"dtype": "int4", "zero_point": True}, 152, 0.079),
    "int8 with zeros": ({"dtype": np.int8, "block": (1, -1), "zero_point": True}, 259, 0.0065),
    "mxfp4": ({"dtype": "mxfp4"}, 136, 0.114),
    "nvfp4": ({"dtype": "nvfp4"}, 144, 0.083),
}
EACH_RECIPE = pytest.mark.parametrize("recipe", RECIPES)
KINDS = pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])


def quantize(x, recipe):
    return ht.quantize(x, **RECIPES[recipe][0])


def values(w):
    return np.asarray(ht.cast(w, "float32"))


@EACH_RECIPE
def test_size_and_error(rng, recipe):
    _, row_bytes, error = RECIPES[recipe]
    x = rng.standard_normal((200, 256), np.float32)
    w = quantize(x, recipe)
    assert (w.shape, w.ndim, len(w)) == ((200, 256), 2, 200)
    assert w.nbytes == 200 * row_bytes + 4 * (recipe == "nvfp4")
    assert rms(values(w) - x) < error * rms(x)


@EACH_RECIPE
def test_any_input_gives_what_its_values_give(rng, recipe):
    x = ht.quantize(rng.standard_normal((256, 9), np.float32), "float8_e4m3fn", block=(16, 4))
    expected = values(quantize(values(x).T.copy(), recipe))
    assert_same_bits(values(quantize(x.swapaxes(0, 1), recipe)), expected)
    w = quantize(torch.from_numpy(values(x)).t(), recipe)
    assert isinstance(ht.cast(w, "float32"), torch.Tensor)
    assert_same_bits(values(w), expected)


@EACH_RECIPE
def test_each_matrix_of_a_stack_is_quantized_alone(rng, recipe):
    x = rng.standard_normal((3, 5, 256), np.float32) * np.float32([[[1e-9]], [[1]], [[1e4]]])
    for matrix, got in zip(x, quantize(x, recipe), strict=True):
        assert_same_bits(values(got), values(quantize(matrix, recipe)))


@KINDS
@EACH_RECIPE
@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (2, 0, 64), (0, 3, 64)])
def test_empty_weights(kind, recipe, shape):
    w = quantize(kind(np.ones(shape, np.float32)), recipe)
    assert w.shape == values(w).shape == shape
    assert w.tensor_scale is None or (w.tensor_scale == 1).all()


@KINDS
@EACH_RECIPE
def test_new_codes_under_the_same_scales(rng, kind, recipe):
    w = quantize(kind(rng.standard_normal((6, 256), np.float32)), recipe)
    before, rows = values(w), w[2:4]
    assert ht.quantize(np.zeros((2, 256), np.float16), out=rows, scale=rows.scale) is rows
    np.testing.assert_array_equal(values(w), before * [[1], [1], [0], [0], [1], [1]])
    ht.quantize(before, out=w, scale=w.scale)
    np.testing.assert_array_equal(values(w), before)


@pytest.mark.parametrize("math", ["default", "strict", "fast", "int8"])
@pytest.mark.parametrize("recipe", [*RECIPES, "int8"])
def test_linear(rng, recipe, math):
    dense = rng.standard_normal((50, 256), np.float32)
    w = ht.quantize(dense, "int8", block=(1, 32)) if recipe == "int8" else quantize(dense, recipe)
    bias = rng.standard_normal(50, np.float32)
    for rows in 1, 40:
        x = rng.standard_normal((rows, 256), np.float32)
        exact, slack = ref.matmul(wide(x), wide(values(w)).T, [wide(bias)])
        for weights in w, ht.pack(w, math=math):
            y = ht.linear(x, weights, bias, math=math)
            if math in ("default", "strict"):
                assert_rounded(y, exact, slack)
            else:
                bound = 2**-9 if math == "fast" else 2**-6
                assert (rms(y - exact, -1) <= bound * rms(exact, -1)).all()


@pytest.mark.parametrize("name", ["attention", "conv2d"])
def test_int8_math_is_fast_math_elsewhere(name):
    call = make_call(name, size=12)
    np.testing.assert_equal(call(math="int8"), call(math="fast"))


def test_a_long_group_keeps_its_outlier(rng):
    """The least squared error alone would clip it."""
    x = rng.standard_normal((50, 4096), np.float32)
    x[:, 7] = 6
    assert values(ht.quantize(x, "int4", block=(1, -1)))[:, 7].min() > 5.5


@KINDS
@EACH_RECIPE
def test_rows(rng, kind, recipe):
    x = rng.standard_normal((3, 7, 256), np.float32) * np.float32([[[1]], [[8]], [[64]]])
    stack = quantize(kind(x), recipe)
    ids = np.array([[2, 0], [-1, 2]])
    for w, more in (
        (stack[1], [ids, None, (4, slice(None)), ..., (ids, ...)]),
        (stack, [(2, 6), (ids, ids), (1, ids)]),
    ):
        for key in 1, np.int64(-1), slice(1, None, 2), slice(0), [], [2, 2, 0], ids[0, :1], *more:
            assert_same_bits(values(w[key]), values(w)[key])
    for key in ids, ids[0, :1], np.arange(7) % 2 == 0, np.uint8([6, 5, 4, 3, 2, 1, 1]):
        assert_same_bits(values(stack[0][torch.from_numpy(key)]), values(stack)[0][key])
    assert np.shares_memory(np.asarray(stack[1, 2:].codes), np.asarray(stack.codes))


@KINDS
def test_rows_keep_their_own_tensor_scales(kind):
    codes, scale = np.full((3, 8), 0x22, np.uint8), np.full((3, 1), 0x38, np.uint8)  # all are 1
    w = ht.Quantized("nvfp4", kind(codes), kind(scale), tensor_scale=kind(np.float32([5, 6, 7])))
    for key in 1, slice(1, None), [2, 0]:
        assert_same_bits(values(w[key])[..., 0], np.float32([5, 6, 7])[key])


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ((0, 0), "whole rows"),
        ((..., 0), "whole rows"),
        ((slice(None), slice(32)), "whole rows"),
        (np.zeros((1, 1, 1), int), "flatten"),
        (4, "out of bounds"),
        (0.5, "integer"),
        ([0, -5], "out of bounds"),
    ],
)
@KINDS
def test_bad_indices(kind, key, words):
    with pytest.raises(IndexError, match=words):
        ht.quantize(kind(np.ones((4, 64), np.float32)), "int4")[key]


def test_a_row_does_not_iterate_as_if_empty():
    with pytest.raises(IndexError, match="whole rows"):
        list(ht.quantize(np.ones((4, 64), np.float32), "int4")[0])


def through_torch(w):
    file = io.BytesIO()
    torch.save(w, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@EACH_RECIPE
def test_copies(rng, recipe):
    x = rng.standard_normal((4, 256), np.float32)
    w = quantize(x, recipe)[1:]
    pickles = [pickle.loads(pickle.dumps(w, protocol)) for protocol in (0, 5)]
    saved = through_torch(quantize(torch.from_numpy(x), recipe)[1:])
    for replica in copy.copy(w), copy.deepcopy(w), *pickles, saved:
        assert repr(replica) == repr(w)
        assert_same_bits(values(replica), values(w))


CODES, SCALE = np.zeros((4, 32), np.uint8), np.ones((4, 2), np.float16)


def test_parts_are_the_callers_own():
    zero = np.ones((4, 2), np.uint8)
    w = ht.Quantized("int4", CODES, SCALE, zero=zero, shape=(4, 59), block=(1, 48))
    assert w.codes is CODES and w.scale is SCALE and w.zero is zero and w.tensor_scale is None
    assert (w.format, w.shape, w.block, w.nbytes) == ("int4", (4, 59), (1, 48), 152)
    assert repr(w) == "Quantized(int4[4, 59], scale=float16[4, 2], zero=uint8[4, 2])"
    with pytest.raises(TypeError, match="cast"):
        np.asarray(w)


def test_calls_keep_no_reference():
    x, w = np.ones(64, np.float32), ht.Quantized("int4", CODES, SCALE)
    before = [sys.getrefcount(held) for held in (w, w.__getstate__(), CODES, SCALE)]
    ht.cast(w, "float32"), ht.linear(x, w), ht.pack(w), ht.Quantized("int4", CODES, SCALE)[1:]
    assert [sys.getrefcount(held) for held in (w, w.__getstate__(), CODES, SCALE)] == before
    made = ht.quantize(x[None], "nvfp4").codes
    assert sys.getrefcount(made) == sys.getrefcount(x)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"format": "int3"}, ValueError, "format must be one of"),
        ({"format": "int3", "shape": (4, 64)}, ValueError, "must be one of: int8"),
        ({"format": "Q4_0"}, ValueError, "with a shape"),
        ({"format": "int8"}, TypeError, "codes has type uint8"),
        ({"format": "int8", "codes": CODES.view(np.int32)}, TypeError, "codes has type int32"),
        ({"codes": CODES.view(np.int8)}, TypeError, "codes has type int8"),
        ({"codes": CODES.view(np.int16)}, TypeError, "codes cannot be int16"),
        ({"codes": CODES.tolist()}, TypeError, "codes must be a NumPy array"),
        ({"codes": CODES[0]}, ValueError, r"must be \[N, bytes\]"),
        ({"codes": CODES[:, ::2]}, ValueError, "side by side"),
        ({"shape": (4, 128)}, ValueError, "32 bytes in a row, but 128 columns of int4 take 64"),
        ({"shape": (64, 4)}, ValueError, r"shape is \(64, 4\)"),
        ({"shape": (4, 2**70)}, ValueError, "out of range"),
        ({"block": (1, 40)}, ValueError, "multiple of 16"),
        ({"block": (2, 32)}, ValueError, r"must be \(1, size\)"),
        ({"block": (1, 16)}, ValueError, r"must have \[4, 4\]"),
        ({"scale": None}, ValueError, "scales must be given"),
        ({"scale": SCALE[:3]}, ValueError, r"scales has shape \[3, 2\]"),
        ({"scale": np.ones((4, 3), np.float16)}, ValueError, "3 scales cannot share 64"),
        ({"scale": np.ones((4, 8), np.float16)}, ValueError, "group is 8"),
        ({"scale": wide(SCALE)}, TypeError, "scale cannot be float64"),
        ({"zero": SCALE}, TypeError, "zeros has type float16"),
        ({"zero": CODES[:, :1]}, ValueError, r"zeros has shape \[4, 1\]"),
        ({"tensor_scale": 2.0}, ValueError, "tensor_scale cannot be given for int4"),
        ({"format": "nvfp4"}, ValueError, r"must have \[4, 4\]"),
        ({"format": "nvfp4", "scale": CODES[:, :4]}, ValueError, "tensor_scale must be given"),
        ({"format": "mxfp4", "block": (1, 64)}, ValueError, "groups of 32"),
        ({"format": "mxfp4", "codes": CODES[:, :20]}, ValueError, "blocks of 32"),
    ],
)
def test_parts_that_do_not_fit(changes, error, words):
    with pytest.raises(error, match=words):
        ht.Quantized(**{"format": "int4", "codes": CODES, "scale": SCALE} | changes)


def test_parts_are_checked_at_each_use():
    w = ht.Quantized("int4", torch.zeros(4, 32, dtype=torch.uint8), SCALE)
    w.codes.resize_(4, 8)
    with pytest.raises(ValueError, match="8 bytes in a row"):
        ht.cast(w, "float32")
    w.__setstate__(("int4", 64))
    with pytest.raises(TypeError, match="state is not whole"):
        ht.pack(w)


X = np.ones((4, 64), np.float32)
OUT = ht.quantize(X, "int4")
INTO = {"dtype": None, "out": OUT, "scale": OUT.scale}


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"x": X[0]}, ValueError, r"for weights \[N, K\]"),
        ({"x": X[None, None]}, ValueError, r"for weights \[N, K\]"),
        ({"x": X * np.float32(np.nan)}, ValueError, "NaN or infinity"),
        ({"x": X * np.float32(np.inf), **INTO}, ValueError, "NaN or infinity"),
        ({"x": X * 1e6, "scale_dtype": "float16"}, ValueError, "float16 the most is 458528"),
        ({"x": X[:, :48], "dtype": "mxfp4"}, ValueError, "no whole number of mxfp4's blocks"),
        ({"dtype": "Q4_0"}, TypeError, "dtype must be int8, 'int4'"),
        ({"block": (1, 24)}, ValueError, "multiple of 16"),
        ({"block": (32, 1)}, ValueError, "within one row"),
        ({"dtype": "nvfp4", "block": (1, 32)}, ValueError, "groups of 16"),
        ({"dtype": "nvfp4", "scale_dtype": "float16"}, TypeError, "scales has type float16"),
        ({"scale_dtype": "float8_e8m0fnu"}, TypeError, "scales has type float8_e8m0fnu"),
        ({"dtype": "mxfp4", "zero_point": True}, ValueError, "zero_point is for"),
        ({"dtype": "float8_e5m2", "zero_point": True}, ValueError, "zero_point is for"),
        ({"power_of_two": True}, ValueError, "power_of_two does not apply"),
        ({"stochastic": True}, ValueError, "stochastic does not apply"),
        ({"saturate": False}, ValueError, "saturate does not apply"),
        ({"scale": 1.0}, ValueError, "out=w, scale=w.scale"),
        (INTO | {"scale": None}, ValueError, "needs scale=out.scale"),
        (INTO | {"dtype": "mxfp4"}, ValueError, "dtype does not apply"),
        (INTO | {"block": (1, 64)}, ValueError, "block does not apply"),
        (INTO | {"x": X[:3]}, ValueError, r"must have \[4, 64\]"),
    ],
)
def test_what_quantize_refuses(changes, error, words):
    with pytest.raises(error, match=words):
        ht.quantize(**{"x": X, "dtype": "int4"} | changes)
    assert (values(OUT) == 1).all()


def test_other_operations_refuse_it():
    for call in (
        lambda: ht.linear(OUT, X),
        lambda: ht.matmul(X[:, :4], OUT),
        lambda: ht.conv2d(X[None, None], OUT),
        lambda: ht.quantize(OUT, "int4"),
    ):
        with pytest.raises(TypeError, match="cannot be a Quantized"):
            call()
    with pytest.raises(ValueError, match="x has 32 columns but w has 64"):
        ht.linear(X[:, :32], OUT)


def zero_words(*shape):
    return np.zeros(shape, np.int32)


SCATTERED = np.arange(64, dtype=np.int32) % 2
# Each is 8 rows and 64 columns, in two groups.
LAYERS = {
    "gguf": {"data": np.zeros(8 * 36, np.uint8), "format": "Q4_0", "shape": (8, 64)},
    "gptq": {"qweight": zero_words(8, 8), "qzeros": zero_words(2, 1), "scales": X[:2, :8]},
    "awq": {"qweight": zero_words(64, 1), "qzeros": zero_words(2, 1), "scales": X[:2, :8]},
    "compressed_tensors": {
        "weight_packed": zero_words(8, 8),
        "weight_scale": X.T[:8, :2],
        "weight_shape": [8, 64],
    },
}


@pytest.mark.parametrize(
    ("maker", "changes", "error", "words"),
    [
        ("gguf", {"format": "Q2_K"}, ValueError, "must be one of .*Q6_K.* not 'Q2_K'"),
        ("gguf", {"format": "mxfp4"}, ValueError, "must be one of"),
        ("gguf", {"format": "Q5_0"}, ValueError, "36 bytes in a row, but 64 columns of Q5_0"),
        ("gguf", {"shape": (64, 8)}, ValueError, "288 bytes are not 64 equal rows"),
        ("gguf", {"shape": (16, 48)}, ValueError, "no whole number of Q4_0's blocks"),
        ("gguf", {"data": np.zeros(288, np.float16)}, TypeError, "float16"),
        ("gptq", {"g_idx": SCATTERED}, ValueError, "g_idx scatters.*desc_act"),
        ("gptq", {"g_idx": SCATTERED[:9]}, ValueError, r"g_idx has shape \(9,\)"),
        ("gptq", {"g_idx": np.sort(SCATTERED), "group_size": 48}, ValueError, "groups of 32"),
        ("gptq", {"group_size": -1}, ValueError, r"must have \[8, 1\]"),
        ("gptq", {"qzeros": zero_words(2, 1) + 0xF0}, ValueError, "zero point of 0"),
        ("gptq", {"qweight": zero_words(6, 32), "qzeros": zero_words(2, 3), "scales": X[:2, :32]},
            ValueError, "have 3 bits"),
        ("gptq", {"qweight": zero_words(24, 8)}, ValueError, "give g_idx or group_size"),
        ("gptq", {"qweight": CODES}, TypeError, "qweight is uint8"),
        ("gptq", {"checkpoint_format": "marlin"}, ValueError, "marlin"),
        ("gptq", LAYERS["awq"], ValueError, "scales has shape"),
        ("awq", LAYERS["gptq"], ValueError, "scales has shape"),
        ("awq", {"qzeros": zero_words(1, 1)}, ValueError, "qzeros has shape"),
        ("compressed_tensors", {"num_bits": 3}, ValueError, "have 3 bits"),
        ("compressed_tensors", {"num_bits": 8}, ValueError, "64 columns of uint8 take 64"),
        ("compressed_tensors", {"weight_packed": np.zeros((8, 32), np.int8), "weight_shape": None},
            TypeError, "int-quantized is a Scaled"),
        ("compressed_tensors", {"weight_packed": np.zeros((8, 32), np.uint8),
            "weight_scale": np.ones((8, 4), "float8_e4m3fn")}, TypeError, "weight_global_scale"),
        ("compressed_tensors", {"weight_shape": None}, TypeError, "need weight_shape"),
        ("compressed_tensors", {"weight_g_idx": SCATTERED}, ValueError, "g_idx scatters.*actorder"),
        ("compressed_tensors", {"weight_zero_point": zero_words(2, 2)}, ValueError, "zero_point"),
    ],
)  # fmt: skip
def test_layers_that_are_refused(maker, changes, error, words):
    read = getattr(ht.Quantized, f"from_{maker}")
    assert read(**LAYERS[maker]).shape == (8, 64)
    with pytest.raises(error, match=words):
        read(**LAYERS[maker] | changes)
