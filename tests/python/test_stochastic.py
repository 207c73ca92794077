"""Stochastic rounding: no bias, no correlation, and bits that replay.

The seeds are fixed. A bound of Z standard deviations leaves a fair generator less than one chance
in a thousand of failing any comparison in this file.
"""

import copy
import pickle
import zlib

import ml_dtypes
import numpy as np
import pytest

import halftile as ht
from reference import NARROW, assert_same_bits, bits, largest, step_at, wide

Z = 6.5
N = 2**16


def assert_share(went_up, chance):
    deviation = np.sqrt(went_up.size * chance * (1 - chance))
    assert abs(np.count_nonzero(went_up) - went_up.size * chance) < Z * deviation


def lower_neighbours(dtype):
    info, top = ml_dtypes.finfo(dtype), largest(dtype)
    tiny, normal = float(info.smallest_subnormal), float(info.smallest_normal)
    return [0, tiny, normal - tiny, normal, 1, 2 - float(info.eps), top - step_at(top, dtype)]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("dtype", NARROW)
def test_unbiased_in_every_range(dtype, sign):
    stream = ht.Stream(1)
    for below in lower_neighbours(dtype):
        step = step_at(below, dtype)
        for chance in (1 / 256, 1 / 4, 91 / 128):
            x = np.full(N, sign * (below + chance * step), np.float32)
            result = sign * wide(ht.cast(x, dtype, stochastic=stream))
            assert ((result == below) | (result == below + step)).all()
            assert_share(result > below, chance)


@pytest.mark.parametrize("dtype", NARROW)
def test_sixteen_bits_decide(dtype):
    tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    for chance in (2**-16, 1 - 2**-16):
        x = np.broadcast_to(np.float32(chance * tiny), 2**23)
        assert_share(bits(ht.cast(x, dtype, stochastic=ht.Stream(2))), chance)


@pytest.mark.parametrize("dtype", NARROW)
def test_exact_values_never_move(dtype):
    width = np.dtype(dtype).itemsize
    codes = np.arange(N).astype(f"uint{8 * width}").view(dtype)
    rounded = ht.cast(ht.cast(codes, "float32"), dtype, stochastic=ht.Stream(3))
    assert_same_bits(rounded, codes)


def coins(stream, count=N):
    """Fair tosses, as 1 or -1."""
    x = np.full(count, 1.0625, np.float32)
    return 16 * wide(ht.cast(x, "float8_e4m3fn", stochastic=stream)) - 17


def correlations(a, b):
    """At every shift, in standard deviations."""
    return np.fft.irfft(np.fft.rfft(a) * np.fft.rfft(b).conj()) / np.sqrt(len(a))


@pytest.mark.parametrize("seed", [0, 1, 2**64 - 1])
def test_elements_are_uncorrelated(seed):
    tosses = coins(ht.Stream(seed), 2**18)
    assert abs(correlations(tosses, tosses)[1:]).max() < Z


@pytest.mark.parametrize("other", [1, 2, 3, 2**16, 2**31, 2**32, 2**63, 2**64 - 1])
def test_seeds_are_uncorrelated(other):
    assert abs(correlations(coins(ht.Stream(0)), coins(ht.Stream(other)))).max() < Z


@pytest.mark.parametrize("power", [16, 17, 20, 24, 28, 30, 31, 32, 33, 48, 63])
def test_offsets_are_uncorrelated(power):
    assert abs(correlations(coins(ht.Stream(5)), coins(ht.Stream(5, 2**power)))).max() < Z


def test_one_element_is_fair_across_seeds():
    tosses = np.array([coins(ht.Stream(seed), 4) for seed in range(4096)])
    for column in tosses.T:
        assert_share(column > 0, 0.5)
        assert abs(correlations(column, column)[1:]).max() < Z


def test_true_is_freshly_seeded_and_false_is_nearest():
    assert (coins(True, 256) != coins(True, 256)).any()
    assert (coins(False, 256) == -1).all()
    assert ht.Stream().seed != ht.Stream().seed


PINNED = {
    "float16": 0xECF65021,
    "bfloat16": 0xBB165BD6,
    "float8_e4m3fn": 0xB5FD0D74,
    "float8_e5m2": 0x469208C5,
    "float8_e4m3fnuz": 0x596287F5,
    "float8_e5m2fnuz": 0xAF366FF3,
}


def test_pinned_bits():
    first = "".join("01"[int(toss > 0)] for toss in coins(ht.Stream(42), 64))
    assert first == "1010101111000010011001010100111011011001111001100001010100010101"
    x = np.float32(np.arange(-5000, 5000) ** 3 * 2.0**-30)
    for dtype, checksum in PINNED.items():
        stream = ht.Stream(0x0123456789ABCDEF, offset=2**32 - 4321)
        assert zlib.crc32(bits(ht.cast(x, dtype, stochastic=stream))) == checksum, dtype


@pytest.mark.parametrize("offset", [0, 2**32 - 1000, 2**64 - 1000])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e5m2"])
def test_only_the_row_major_index_matters(rng, dtype, offset):
    def rounded(x, stream=None, **options):
        return ht.cast(x, dtype, stochastic=stream or ht.Stream(9, offset), **options)

    x = rng.standard_normal((301, 777), np.float32)
    ht.set_num_threads(1)
    whole = rounded(x)
    ht.set_num_threads(3)
    assert_same_bits(rounded(x), whole)
    assert_same_bits(rounded(np.asfortranarray(x), out=np.empty(x.shape, dtype, "F")), whole)
    assert_same_bits(rounded(x, out=np.empty(x.shape, dtype)[::-1, ::-1]), whole)

    stream = ht.Stream(9, offset)
    pieces = [rounded(piece, stream) for piece in np.split(x.ravel(), [1, 18, 5000])]
    assert_same_bits(np.concatenate(pieces), whole.ravel())
    assert stream.offset == (offset + x.size) % 2**64


def operations():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 2, 37, 40), np.float32)
    filters = w[:, :34].reshape(17, 2, 2, 40)
    strict = {"math": "strict"}
    return {
        "reduce": lambda **o: ht.reduce([x, w], activation="relu", **o),
        "layer_norm": lambda **o: ht.layer_norm(x, **o),
        "rms_norm": lambda **o: ht.rms_norm(x, **o),
        "rms_norm of a residual": lambda **o: ht.rms_norm(x, residual=w.astype("float16"), **o),
        "rope": lambda **o: ht.rope(x, w[0, :, :16], w[1, :, :16], **o),
        "rope of neighbours": lambda **o: ht.rope(x, *w[..., :20], interleaved=True, **o),
        "linear": lambda **o: ht.linear(x, w[0], **strict, **o),
        "linear of one row": lambda **o: ht.linear(x[0, 0], w[0], **strict, **o),
        "matmul": lambda **o: ht.matmul(x, w.mT, **strict, **o),
        "conv2d": lambda **o: ht.conv2d(x[None], filters, **strict, **o),
        "attention": lambda **o: ht.attention(x, w, w, **strict, **o),
        "attention of one row": lambda **o: ht.attention(x[:, :1], w[:1], w[:1], **strict, **o),
        "softmax_block": lambda **o: ht.softmax_block(x, scale=0.5, **o)[0],
        "merge_attention": lambda **o: ht.merge_attention([x, w], [w[..., 0], x[..., 0]], **o)[0],
    }


@pytest.mark.parametrize("name", operations())
def test_every_operation_rounds_as_cast_does(name):
    operation, stream = operations()[name], ht.Stream(4, 100)
    expected = ht.cast(operation(), "bfloat16", stochastic=copy.copy(stream))
    assert_same_bits(operation(out_dtype="bfloat16", stochastic=stream), expected)
    assert stream.offset == 100 + expected.size
    transposed = np.empty(expected.shape, "bfloat16", "F")
    assert_same_bits(operation(out=transposed, stochastic=ht.Stream(4, 100)), expected)


def test_scaled_add_and_quantize_round_as_cast_does(rng):
    y = rng.standard_normal((37, 40), np.float32)
    expected = ht.cast(2 * y, "float8_e5m2", stochastic=ht.Stream(4))
    x = np.zeros(y.shape, "float8_e5m2", "F")
    assert_same_bits(ht.scaled_add(x, y, b=2, stochastic=ht.Stream(4)), expected)
    codes = ht.quantize(y, "float8_e5m2", scale=0.5, stochastic=ht.Stream(4)).data
    assert_same_bits(codes, expected)


def test_small_updates_add_up():
    x, stream = np.ones(4096, "bfloat16"), ht.Stream(6)
    for _ in range(1024):
        ht.scaled_add(x, np.float32(2**-12), stochastic=stream)
    deviation = 2**-7 * np.sqrt(1024 * (1 / 32) * (31 / 32) / x.size)
    assert abs(wide(x).mean() - 1.25) < Z * deviation


def test_a_stream_replays_from_a_copy_or_a_pickle():
    stream = ht.Stream(2**64 - 1, 5)
    replicas = [copy.copy(stream), copy.deepcopy(stream), pickle.loads(pickle.dumps(stream))]
    expected = coins(stream, 256)
    stream.offset = 5
    for replica in [*replicas, stream]:
        assert (coins(replica, 256) == expected).all()
        assert (replica.seed, replica.offset) == (2**64 - 1, 261)


@pytest.mark.parametrize("name", ["seed", "offset"])
def test_bad_streams(name):
    for value, error in [(-1, ValueError), (2**64, ValueError), (1.0, TypeError), ("1", TypeError)]:
        with pytest.raises(error, match=name):
            ht.Stream(**{name: value})
