"""Each option of attention, at sizes with several blocks of queries and keys."""

import ctypes
import itertools
import mmap

import numpy as np
import pytest

import halftile as ht
import reference as ref
from reference import assert_same_bits, rms, wide

B, HQ, HKV, S, D, DV = 2, 4, 2, 333, 64, 48


def inputs(queries, dtype, deviation=1, value_depth=DV):
    rng = np.random.default_rng(queries)
    shapes = [(B, HQ, queries, D), (B, HKV, S, D), (B, HKV, S, value_depth)]
    return [(deviation * rng.standard_normal(shape, np.float32)).astype(dtype) for shape in shapes]


def option_sets(queries):
    rng = np.random.default_rng(1)
    bias = rng.standard_normal((HQ, queries, S), np.float32)
    sinks = np.float32([3, -2, 8, -np.inf])
    return {
        "plain": {},
        "zero scale": {"scale": 0},
        "negative scale": {"scale": -0.3},
        "boolean mask": {"mask": bias > 0},
        "padding mask": {"mask": np.arange(S) >= np.array([5, 200])[:, None, None, None]},
        "mask of rows": {"mask": np.arange(queries)[:, None] % 3 > 0},
        "added mask": {"mask": np.where(bias > -1, bias, -np.inf).astype("bfloat16")},
        "top-left": {"causal": True, "q_offset": 0},
        "end": {"causal": True, "q_offset": "end"},
        "negative offset": {"causal": True, "q_offset": -70},
        "offset past the keys": {"window": (9, 9), "q_offset": S},
        "offsets": {"causal": True, "q_offset": [100, -3]},
        "lengths": {"kv_lengths": [0, 257]},
        "lengths and end": {"kv_lengths": np.int32([65, S]), "causal": True, "q_offset": "end"},
        "sliding window": {"window": (99, 0), "q_offset": "end"},
        "window ahead": {"window": (0, None), "q_offset": 30},
        "window behind": {"window": (None, 5), "q_offset": 30},
        "softcap": {"softcap": 1.5},
        "sinks": {"sinks": sinks},
        "sinks alone": {"sinks": sinks, "kv_lengths": 0},
        "everything": {
            "scale": 0.2,
            "mask": bias,
            "causal": True,
            "q_offset": np.array([180, 90]),
            "kv_lengths": [S, 150],
            "window": (130, 4),
            "softcap": 5,
            "sinks": sinks,
        },
    }


@pytest.mark.parametrize("queries", [1, 5, 150])
@pytest.mark.parametrize("name", option_sets(1))
def test_option(name, queries):
    options = option_sets(queries)[name]
    q, k, v = inputs(queries, "float16")
    expected = ref.Attention(wide(q), wide(k), wide(v), **options)
    for dtype, math in [
        ("float32", "default"),
        ("float32", "fast"),
        ("float16", "default"),
        ("float16", "strict"),
        ("bfloat16", "default"),
    ]:
        results = ht.attention(q, k, v, **options, return_lse=True, out_dtype=dtype, math=math)
        expected.check(*results, math)


@pytest.mark.parametrize("queries", [1, 5, 70])
@pytest.mark.parametrize("name", option_sets(1))
def test_option_on_pairs_of_bfloat16(name, queries):
    options = option_sets(queries)[name]
    q, k, v = inputs(queries, "bfloat16", value_depth=D)
    expected = ref.Attention(wide(q), wide(k), wide(v), **options)
    expected.check(*ht.attention(q, k, v, **options, return_lse=True))


@pytest.mark.parametrize("queries", [1, 8, 70, 150])
@pytest.mark.parametrize("deviation", [1, 2, 4])
@pytest.mark.parametrize(("dtype", "width"), [("float16", DV), ("bfloat16", DV), ("bfloat16", D)])
def test_gaussian_heads_are_within_twice_the_floor(dtype, width, deviation, queries):
    q, k, v = inputs(queries, dtype, deviation, width)
    exact = ref.Attention(wide(q), wide(k), wide(v)).out
    floor = rms(ref.nearest(exact, dtype) - exact, (-2, -1))
    assert (rms(wide(ht.attention(q, k, v)) - exact, (-2, -1)) <= 2 * floor).all()


def outlier_channel(q, k, v):
    k[..., 3] += 200
    q[..., 5] *= 30


def uneven_values(q, k, v):
    v[..., 7] *= 1e-3
    v[..., 11, :] *= 1e3


def one_dominant_key(q, k, v):
    k[..., 0, :] = q[:, ::2].mean(-2) + 1.5
    q += 1
    v[..., 0, :] = 0


@pytest.mark.parametrize("spoil", [outlier_channel, uneven_values, one_dominant_key])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_hostile_data(dtype, spoil):
    tensors = inputs(150, "float32")
    spoil(*tensors)
    q, k, v = (x.astype(dtype) for x in tensors)
    ref.Attention(wide(q), wide(k), wide(v)).check(*ht.attention(q, k, v, return_lse=True))


@pytest.mark.parametrize("queries", [1, 150])
@pytest.mark.parametrize("block", [None, (1, -1), (16, 32)])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2fnuz"])
def test_fp8_cache(dtype, block, queries):
    q, k, v = inputs(queries, "float16")
    k, v = (ht.quantize(x, dtype, block=block)[:, :, 7:] for x in (k, v))
    expected = ref.Attention(wide(q), *(wide(ht.cast(x, "float32")) for x in (k, v)))
    expected.check(*ht.attention(q, k, v, return_lse=True))


@pytest.mark.parametrize("depth", [1, 7, 80, 1024])
def test_head_sizes(rng, depth):
    q, k, v = (rng.standard_normal((1, n, depth)).astype("float16") for n in (70, 90, 90))
    ref.Attention(wide(q), wide(k), wide(v)).check(ht.attention(q, k, v))


def before_a_guard_page(x, valid):
    """A copy of `x` whose rows from `valid` on cannot be read."""
    readable = x[:valid].nbytes
    start = -readable % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, start + x.nbytes), np.uint8)
    copy = np.ndarray(x.shape, x.dtype, memory, start)
    copy[...] = x
    guard = ctypes.c_void_p(copy.ctypes.data + readable)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(x.nbytes - readable), 0) == 0
    return copy


@pytest.mark.parametrize("queries", [1, 150])
@pytest.mark.parametrize("valid", [0, 1, 77, 256])
def test_nothing_past_the_lengths_is_read(queries, valid):
    q, k, v = (x[0, 0] for x in inputs(queries, "float16"))
    k = ht.quantize(k, "float8_e4m3fn", block=(1, -1))
    guarded = ht.Scaled(before_a_guard_page(k.data, valid), before_a_guard_page(k.scale, valid))
    out = ht.attention(q, guarded, before_a_guard_page(v, valid), kv_lengths=valid)
    exact = [wide(ht.cast(x, "float32"))[None] for x in (q, k[:valid], v[:valid])]
    ref.Attention(*exact).check(out[None])


@pytest.mark.parametrize("queries", [1, 150])
def test_strict_bits_ignore_hidden_keys_and_other_entries(rng, queries):
    q, k, v = inputs(queries, "float16")
    mask = rng.random(S) < 0.7
    before = ht.attention(q, k, v, mask=mask, math="strict", out_dtype="float32")
    k[:, :, ~mask], v[:, :, ~mask], q[1], k[1] = 6e4, np.nan, np.inf, 1e3
    after = ht.attention(q, k, v, mask=mask, math="strict", out_dtype="float32")
    assert_same_bits(after[0], before[0])
    alone = ht.attention(q[:1], k[:1], v[:1], mask=mask, math="strict", out_dtype="float32")
    assert_same_bits(alone[0], before[0])


def test_parts_merge_into_the_whole():
    q, k, v = inputs(150, "float32")
    sinks, cuts = np.float32([1, 2, 3, 4]), [0, 100, 101, S]
    parts = [
        ht.attention(
            *(q, k[:, :, begin:end], v[:, :, begin:end]),
            causal=True,
            q_offset=20 - begin,
            sinks=None if begin else sinks,
            return_lse=True,
        )
        for begin, end in itertools.pairwise(cuts)
    ]
    whole = ref.Attention(wide(q), wide(k), wide(v), causal=True, q_offset=20, sinks=sinks)
    whole.check(*ht.merge_attention(*zip(*parts)))


def test_the_two_stages_make_attention():
    q, k, v = (x[0, 0] for x in inputs(37, "float32"))
    state = [np.empty(shape, np.float32) for shape in [(37, DV), 37, 37]]
    for begin in range(0, S, 128):
        keys = slice(begin, begin + 128)
        weights, *row = ht.softmax_block(ht.linear(q, k[keys]), scale=D**-0.5)
        values = ht.matmul(weights, v[keys])
        ht.merge_block(*state, values, *row, first=begin == 0, last=begin + 128 >= S)
    ref.Attention(*(wide(x)[None] for x in (q, k, v))).check(state[0][None])


def test_the_report_counts_the_work():
    q, k, v = inputs(150, "float16")
    report, work = ht.AttentionReport(), B * HQ * 150 * S * (D + DV)
    ht.attention(q, k, v, math="strict", report=report)
    once = report.f32_products
    assert (report.int16_products, report.bf16_products, report.fast_share) == (0, 0, 0)
    assert work <= once < 2 * work
    ht.attention(q, k, v, report=report)
    assert report.int16_products + report.f32_products >= once + work


@pytest.mark.parametrize("queries", [5, 70], ids=["decode", "prefill"])
def test_the_report_counts_pairs_of_bfloat16(queries):
    if ht.isa() != "avx512_bf16":
        pytest.skip("only avx512_bf16 multiplies them")
    q, k, v = inputs(queries, "bfloat16", value_depth=D)
    report, work = ht.AttentionReport(), B * HQ * queries * S * 2 * D
    ht.attention(q, k, v, report=report)
    once = report.bf16_products
    assert work <= once < 2 * work
    assert (report.int16_products, report.f32_products, report.fast_share) == (0, 0, 1)
    ht.attention(q, k, v, report=report)
    ht.attention(q, k, v, math="strict", report=report)
    assert report.bf16_products == 2 * once
    assert report.fast_share == 2 * once / (2 * once + report.f32_products) < 1


@pytest.mark.parametrize(
    "integers",
    [[7, 300], (7, 300), np.uint16([7, 300]), np.uint64([7, 300]), np.int32([300, 7])[::-1]],
)
def test_every_spelling_of_integers(integers):
    q, k, v = inputs(2, "float16")
    for name in ("kv_lengths", "q_offset"):
        options = {"causal": name == "q_offset"}
        expected = ht.attention(q, k, v, **options, **{name: np.int64([7, 300])})
        assert_same_bits(ht.attention(q, k, v, **options, **{name: integers}), expected)


@pytest.mark.parametrize("far", [2**31, 2**62, 2**63 - 1])
def test_far_positions_do_not_wrap(far):
    q, k, v = inputs(5, "float32")
    everything = ref.Attention(wide(q), wide(k), wide(v))
    everything.check(ht.attention(q, k, v, causal=True, q_offset=far))
    everything.check(ht.attention(q, k, v, window=(far, far), q_offset=3))
    assert not ht.attention(q, k, v, causal=True, q_offset=[1 - far] * 2).any()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"scale": np.nan}, ValueError, "scale"),
        ({"scale": np.inf}, ValueError, "scale"),
        ({"softcap": 0}, ValueError, "softcap"),
        ({"softcap": np.nan}, ValueError, "softcap"),
        ({"causal": True}, ValueError, "(?i)q_offset.*end"),
        ({"window": (3, 3)}, ValueError, "(?i)q_offset.*end"),
        ({"q_offset": "start"}, ValueError, "q_offset.*'end'"),
        ({"q_offset": -(2**63)}, ValueError, "q_offset"),
        ({"q_offset": 1.5}, TypeError, "q_offset"),
        ({"q_offset": [1, 2, 3]}, ValueError, "q_offset"),
        ({"window": 3}, TypeError, "window"),
        ({"window": (-1, 0), "q_offset": 0}, ValueError, "window"),
        ({"kv_lengths": [1, S + 1]}, ValueError, "kv_lengths"),
        ({"kv_lengths": [-1, 1]}, ValueError, "kv_lengths"),
        ({"kv_lengths": np.float32([1, 1])}, TypeError, "kv_lengths"),
        ({"kv_lengths": np.uint64([2**64 - 1])}, TypeError, "kv_lengths"),
        ({"mask": np.ones(S + 1, bool)}, ValueError, "mask"),
        ({"mask": np.ones(S, np.int64)}, TypeError, "mask"),
        ({"mask": np.ones(S)}, TypeError, "mask"),
        ({"sinks": np.ones(HKV, np.float32)}, ValueError, "sinks"),
        ({"math": "quick"}, ValueError, "math.*'strict'"),
        ({"report": {}}, TypeError, "report"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        ht.attention(*inputs(2, "float16"), **options)
