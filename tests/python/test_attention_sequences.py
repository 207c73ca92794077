"""Attention on packed and paged sequences, and appending to its caches."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import halftile as ht
import reference as ref
from calls import contents, tensors_in
from reference import FP8, assert_same_bits, wide
from strategies import expand_scales, seeds

HQ, HKV, D = 4, 2, 40
LAYOUTS = ["padded", "packed", "paged"]
BYTES = ["int8", *FP8]


class Sequences:
    """Where each sequence's keys lie in a cache [entries, heads, rows, channels]."""

    def __init__(self, rng, layout, lengths, page=3):
        self.is_packed = layout == "packed"
        self.options = {"kv_lengths": list(lengths)}
        if layout == "padded":
            self.entries, self.rows = len(lengths), max(lengths) + 2
            self.slots = [(np.full(n, b), np.arange(n)) for b, n in enumerate(lengths)]
        elif self.is_packed:
            starts = [0, *accumulate(lengths)]
            self.entries, self.rows, self.options = 1, starts[-1], {"kv_starts": starts}
            self.slots = [(np.zeros(n, int), at + np.arange(n)) for at, n in zip(starts, lengths)]
        else:
            width = max(lengths) // page + 2
            self.entries, self.rows = len(lengths) * width, page
            table = rng.permutation(self.entries).reshape(-1, width)
            table[np.arange(width) * page >= np.array(lengths)[:, None]] = -1
            self.options["pages"] = table.tolist()
            keys = map(np.arange, lengths)
            self.slots = [(row[key // page], key % page) for row, key in zip(table, keys)]

    def cache(self, rng, dtype, block=None, channels=D):
        """With a block, a Scaled. Other slots hold NaN, in their scales if there are any."""
        unused = np.ones((self.entries, 1, self.rows, 1), bool)
        for entries, rows in self.slots:
            unused[entries, :, rows] = False
        values = rng.standard_normal((self.entries, HKV, self.rows, channels), np.float32)
        if block is None:
            return np.where(unused, np.nan, values).astype(dtype)
        cache = ht.quantize(values, dtype, block=(1, block))
        np.copyto(cache.scale, np.nan, where=unused)
        return cache

    def passed(self, cache):
        return cache[0] if self.is_packed else cache

    def gather(self, cache, number):
        """A dense copy of one sequence: [heads, keys, channels]."""
        entries, rows = self.slots[number]
        return each(cache, lambda x: np.ascontiguousarray(x[entries, :, rows].swapaxes(0, 1)))


def each(cache, change):
    if isinstance(cache, ht.Scaled):
        return ht.Scaled(change(cache.data), change(cache.scale), cache.block)
    return change(cache)


def exact(x):
    if isinstance(x, ht.Scaled):
        return wide(x.data) * expand_scales(x.scale, x.data.shape, x.block)
    return wide(x)


def to_torch(x):
    return each(x, lambda x: torch.from_numpy(ref.bits(x)).view(getattr(torch, x.dtype.name)))


def packed_tokens(rng, counts, heads, dtype="float16"):
    tokens = rng.standard_normal((heads, sum(counts), D), np.float32).astype(dtype)
    return tokens, [0, *accumulate(counts)]


def slices(starts):
    return [np.s_[:, begin:end] for begin, end in pairwise(starts)]


formats = st.tuples(st.sampled_from(ref.TYPES), st.none()) | st.tuples(
    st.sampled_from(BYTES), st.sampled_from([-1, 32])
)
steps = st.lists(
    st.tuples(st.sampled_from([1, 0, 3, 30]), st.sampled_from([17, 0, 1, 64, 130, 900])),
    min_size=1,
    max_size=4,
)
options = st.fixed_dictionaries(
    {"q_offset": st.sampled_from(["end", 0, 5])},
    optional={
        "causal": st.booleans(),
        "window": st.tuples(st.sampled_from([None, 0, 20]), st.sampled_from([None, 2])),
        "scale": st.just(-0.2),
        "softcap": st.just(2.0),
        "sinks": st.just(np.float32([3, -2, 0, -np.inf])),
    },
)


@given(st.data(), seeds, steps, st.sampled_from(LAYOUTS), options)
def test_any_step_against_float64(data, rng, step, layout, options):
    counts, lengths = zip(*step)
    keys = Sequences(rng, layout, lengths, data.draw(st.sampled_from([16, 1, 3, 64, 1000])))
    k, v = (keys.cache(rng, *data.draw(formats), channels) for channels in (D, 48))
    q, starts = packed_tokens(rng, counts, HQ, data.draw(st.sampled_from(list(ref.UNIT))))
    math = data.draw(st.sampled_from(["default", "strict", "fast"]))
    layout = {"q_starts": starts, **keys.options}

    out, lse = ht.attention(
        q, keys.passed(k), keys.passed(v), **layout, **options, math=math, return_lse=True
    )
    assert (out.shape, out.dtype) == ((HQ, sum(counts), 48), q.dtype)
    for number, rows in enumerate(slices(starts)):
        own = (exact(keys.gather(cache, number)) for cache in (k, v))
        ref.Attention(wide(q[rows]), *own, **options).check(out[rows], lse[rows], math)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_padded_queries_with_a_mask_and_offsets(rng, layout):
    lengths, offsets = [50, 0, 21], [30, 0, 4]
    keys = Sequences(rng, layout, lengths)
    k, v = keys.cache(rng, "float16"), keys.cache(rng, "int8", -1)
    q = rng.standard_normal((3, HQ, 5, D)).astype("float16")
    mask = rng.random((3, 1, 5, 50 if layout == "paged" else keys.rows)) < 0.7
    out = ht.attention(
        q, keys.passed(k), keys.passed(v), **keys.options, mask=mask, causal=True, q_offset=offsets
    )
    for number, length in enumerate(lengths):
        columns = keys.slots[number][1] if keys.is_packed else np.arange(length)
        own = (exact(keys.gather(cache, number)) for cache in (k, v))
        seen = {"mask": mask[number][..., columns], "causal": True, "q_offset": offsets[number]}
        ref.Attention(wide(q[number]), *own, **seen).check(out[number])


@pytest.mark.parametrize("queries", [1, 40], ids=["decode", "prefill"])
@pytest.mark.parametrize("cache", [("bfloat16",), ("int8", -1), ("float8_e4m3fn", -1)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_sequence_has_the_bits_of_a_dense_call(rng, layout, cache, queries):
    keys = Sequences(rng, layout, [70, 1000, 41])
    k, v = keys.cache(rng, *cache), keys.cache(rng, *cache)
    q, starts = packed_tokens(rng, [queries] * 3, HQ, "bfloat16")
    options = {"causal": True, "q_offset": "end", "out_dtype": "float32", "math": "fast"}
    out = ht.attention(
        q, keys.passed(k), keys.passed(v), q_starts=starts, **keys.options, **options
    )
    for number, rows in enumerate(slices(starts)):
        alone = ht.attention(q[rows], keys.gather(k, number), keys.gather(v, number), **options)
        assert_same_bits(out[rows], alone)


@pytest.mark.parametrize("cache", [("bfloat16",), ("float8_e4m3fn", -1), ("int8", 32)])
def test_latent_attention(rng, cache):
    keys = Sequences(rng, "paged", [100, 37], page=16)
    k = keys.cache(rng, *cache, channels=576)[:, :1]
    q = rng.standard_normal((2, 16, 1, 576), np.float32).astype("bfloat16")
    out = ht.attention(q, k, k[..., :512], **keys.options)
    for number in range(2):
        own = exact(keys.gather(k, number))
        ref.Attention(wide(q[number]), own, own[..., :512]).check(out[number])


def serve(rng, layout, cache, convert=lambda x: x, as_list=lambda x: x):
    """One step of a server. Gives the caches and the result."""
    keys = Sequences(rng, layout, [9, 30, 4])
    caches = [convert(keys.passed(keys.cache(rng, *cache))) for _ in "kv"]
    (q, starts), (k, _), (v, _) = (packed_tokens(rng, [1, 30, 0], n) for n in (HQ, HKV, HKV))
    lists = {name: as_list(x) for name, x in {"q_starts": starts, **keys.options}.items()}
    assert ht.append_kv(*caches, convert(k), convert(v), **lists) is None
    return caches, ht.attention(convert(q), *caches, **lists, causal=True, q_offset="end")


@pytest.mark.parametrize("cache", [("bfloat16",), ("int8", -1), ("float8_e5m2", 32)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_torch_gives_the_bits_of_numpy(layout, cache):
    expected = serve(np.random.default_rng(0), layout, cache)
    got = tensors_in(serve(np.random.default_rng(0), layout, cache, to_torch, torch.tensor))
    assert contents([x.view(torch.uint8).numpy() for x in got]) == contents(expected)


@pytest.mark.parametrize(
    "as_list",
    [
        tuple,
        np.int16,
        np.int32,
        lambda x: np.array(x, ">i8"),
        lambda x: np.array(x).repeat(2, -1)[..., ::2],
        lambda x: np.asfortranarray(np.int32(x)[::-1])[::-1],
        lambda x: torch.tensor(x, dtype=torch.int32),
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_integers_serve_as_lists(layout, as_list):
    expected = serve(np.random.default_rng(0), layout, ["float16"])
    got = serve(np.random.default_rng(0), layout, ["float16"], as_list=as_list)
    assert contents(got) == contents(expected)


@given(st.data(), seeds, steps, st.sampled_from(LAYOUTS), st.booleans(), st.booleans())
def test_append_writes_the_bits_of_cast_or_quantize(data, rng, step, layout, has_v, is_stochastic):
    counts = [count for count, _ in step]
    keys = Sequences(rng, layout, [count + older % 100 for count, older in step])
    streams = [ht.Stream(7) if is_stochastic else None for _ in range(2)]
    caches, tokens, expected = [None, None], [None, None], []
    for part in range(1 + has_v):
        dtype, block = data.draw(formats)
        cache = keys.cache(rng, dtype, block)
        tokens[part], starts = packed_tokens(rng, counts, HKV)
        caches[part] = keys.passed(cache)
        expected.append(each(cache, np.copy))
        if block:
            new = ht.quantize(tokens[part], dtype, block=(1, block), stochastic=streams[0])
        else:
            new = ht.cast(tokens[part], dtype, stochastic=streams[0])
        for (entries, rows), count, own in zip(keys.slots, counts, slices(starts)):
            last = slice(len(rows) - count, None)
            for to, source in zip(tensors_in(expected[part]), tensors_in(new)):
                to[entries[last], :, rows[last]] = source[own].swapaxes(0, 1)

    ht.append_kv(*caches, *tokens, q_starts=starts, **keys.options, stochastic=streams[1])
    assert contents(caches) == contents(expected)
    assert not is_stochastic or streams[0].offset == streams[1].offset


@pytest.mark.parametrize("scale", [0.5, np.float32([0.5, 0.5]).reshape(2, 1, 1)])
def test_given_scales_may_be_shared_and_read_only(scale):
    cache = ht.Scaled(np.zeros((2, 3, 2), np.int8), scale)
    new = np.float32([[[1, -2]], [[3, 100]]])
    with pytest.raises(ValueError, match="k_cache"):
        ht.append_kv(cache, None, new, None)
    if isinstance(scale, np.ndarray):
        scale.flags.writeable = False
    ht.append_kv(cache, None, new, None, kv_lengths=2, given_scales=True)
    assert cache.data.tolist() == [[[0, 0], [2, -4], [0, 0]], [[0, 0], [6, 127], [0, 0]]]


def scaled_caches():
    return [ht.quantize(np.ones((2, 3, 8), np.float32), "int8", block=(1, -1)) for _ in "kv"]


@pytest.mark.parametrize("given_scales", [False, True])
def test_only_what_append_writes_changes_version(given_scales):
    caches, new = list(map(to_torch, scaled_caches())), torch.ones(2, 1, 8)
    before = [x._version for x in tensors_in(caches)]
    with pytest.raises(ValueError, match="1 new tokens but a length of 0"):
        ht.append_kv(*caches, new, new, kv_lengths=0, given_scales=given_scales)
    ht.append_kv(*caches, new, new, given_scales=given_scales)
    changes = [x._version - old for x, old in zip(tensors_in(caches), before)]
    assert changes == [1, not given_scales] * 2


@pytest.mark.parametrize(
    ("locked", "name"), list(enumerate(["k_cache", "scale", "v_cache", "scale"]))
)
def test_append_refuses_read_only_codes_and_scales(locked, name):
    caches, new = scaled_caches(), np.full((2, 1, 8), -3, np.float32)
    tensors_in(caches)[locked].flags.writeable = False
    before = contents(caches)
    with pytest.raises(ValueError, match=f"{name} is read-only"):
        ht.append_kv(*caches, new, new)
    assert contents(caches) == before


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"pages": [[0, 1], [2]]}, (TypeError, ValueError), "pages"),
        ({"pages": [[0, 1], [2, 0.5]]}, TypeError, "pages"),
        ({"pages": [[0, 4], [2, -1]]}, ValueError, r"pages has 4 at \[0, 1\]"),
        ({"pages": [0, 1]}, ValueError, r"must be \[sequences, most pages\]"),
        ({"q_starts": [0, 1, 2]}, ValueError, "must run from 0 to the 3 tokens"),
        ({"q_starts": [0, 4, 3]}, ValueError, "q_starts falls from 4 to 3"),
        ({"q_starts": 3}, ValueError, r"must be \[sequences \+ 1\]"),
        ({"kv_starts": [0, 1, 2]}, ValueError, "kv_starts and pages are both given"),
        ({"kv_lengths": [5, 2]}, ValueError, "kv_lengths has 5 at entry 0, outside 0 to 4"),
    ],
)
def test_bad_lists_are_refused(changes, error, words):
    cache, new = np.zeros((4, 1, 2, 8), np.float32), np.ones((1, 3, 8), np.float32)
    lists = {"q_starts": [0, 1, 3], "pages": [[0, 1], [2, -1]], "kv_lengths": [4, 2]} | changes
    with pytest.raises(error, match=f"ht_attention: .*{words}"):
        ht.attention(new, cache, cache, **lists)
    with pytest.raises(error, match=f"ht_append_kv: .*{words}"):
        ht.append_kv(cache, None, new, None, **lists)
    assert not cache.any()


def test_append_takes_values_only_with_their_cache():
    cache, new = np.zeros((2, 1, 2, 8), np.float32), np.ones((1, 1, 8), np.float32)
    with pytest.raises(TypeError, match="v_cache"):
        ht.append_kv(cache[0], None, new, new)
    with pytest.raises(TypeError, match=r"\bv\b"):
        ht.append_kv(cache[0], cache[1], new, None)
    assert not cache.any()


def test_lists_without_entries():
    cache, q = np.ones((4, 1, 2, 8), np.float32), np.ones((1, 2, 8), np.float32)
    assert not ht.attention(q, cache, cache, q_starts=[0, 1, 2], pages=[[], []]).any()
    idle = {"q_starts": [0], "pages": np.zeros((0, 3), int), "kv_lengths": []}
    assert ht.attention(q[:, :0], cache, cache, **idle).shape == (1, 0, 8)
    ht.append_kv(cache, None, q[:, :0], None, **idle)


@pytest.mark.parametrize("queries", [1, 4, 50])
@pytest.mark.parametrize("cache", ["bfloat16", "float16", *BYTES, "blocks"])
def test_channels_that_lie_apart_change_no_bit(cache, queries):
    def relaid(x, lay):
        return ht.Scaled(lay(x.data), x.scale, x.block) if isinstance(x, ht.Scaled) else lay(x)

    def stored(x):
        if cache == "blocks":
            return ht.quantize(x, "int8", block=(1, 32))
        return ht.quantize(x, cache, block=(1, -1)) if cache in BYTES else ht.cast(x, cache)

    def by_columns(x):
        return x.swapaxes(-1, -2).copy().swapaxes(-1, -2)

    def spaced(x):
        return x.repeat(2, -1)[..., ::2]

    rng = np.random.default_rng(0)
    q = ht.cast(rng.standard_normal((HQ, queries, 64), np.float32), "bfloat16")
    k, v = (stored(x) for x in rng.standard_normal((2, HKV, 211, 64), np.float32))
    for lay in by_columns, spaced:
        assert_same_bits(ht.attention(*(relaid(x, lay) for x in (q, k, v))), ht.attention(q, k, v))


@pytest.mark.parametrize("tiny", [0, 1e-45, 1e-38])
def test_a_value_of_tiny_scale_keeps_its_share_of_the_weight(tiny):
    q, k = np.zeros((2, 1, 64), "bfloat16"), np.zeros((1, 700, 64), "bfloat16")
    q[..., 0], k[0, 0, 0] = 8, 6.5
    v = ht.Scaled(np.ones(k.shape, np.int8), np.full((1, 700, 1), tiny, np.float32))
    v.scale[0, 0] = 1
    np.testing.assert_allclose(wide(ht.attention(q, k, v)), 1 / (1 + 699 * np.exp(-6.5)), 2**-8)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_hidden_nan_leaves_the_sign_of_a_sum_that_underflows(dtype):
    q, k = np.zeros((2, 64), np.float32), np.zeros((3, 64), np.float32)
    q[:, 0], k[1, 0] = 8, -80
    codes = np.int8([[0], [-1], [0]]).repeat(64, 1)
    plain, spoiled = (
        ht.attention(q, k, v, causal=True, q_offset="end", out_dtype=dtype)[0]
        for v in (ht.Scaled(codes, np.float32([[1], [1e-12], [last]])) for last in (1, np.nan))
    )
    assert_same_bits(spoiled, plain)


def test_appending_looks_only_at_the_pages_that_it_writes():
    cache, new = np.zeros((2, 1, 4, 8), np.float32), np.ones((1, 1, 2, 8), np.float32)
    ht.append_kv(cache, None, new, None, pages=[[-1, -1, 1]], kv_lengths=[10])
    assert cache.any(-1).ravel().tolist() == [0, 0, 0, 0, 1, 1, 0, 0]
    with pytest.raises(ValueError, match=r"pages has -1 at \[0, 1\]"):
        ht.append_kv(cache, None, new, None, pages=[[-1, -1, 1]], kv_lengths=[9])


@pytest.mark.parametrize("queries", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("depth", [64, 96])
def test_int8_in_blocks_on_pages_with_a_spoiled_scale(depth, queries):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((1, 1, queries, depth), np.float32)
    values = rng.standard_normal((2, 20, 1, 3, depth), np.float32)
    values *= rng.uniform(0.1, 2, (*values.shape[:-1], depth // 32)).repeat(32, -1)
    k, v = (ht.quantize(x, "int8", block=(1, 32)) for x in values)
    pages, mask = rng.permutation(20)[None], np.arange(60) != 31
    keys, rows = (wide(ht.cast(x, "float32"))[pages[0]].reshape(60, depth)[mask] for x in (k, v))
    weights = np.exp(wide(q) @ keys.T / depth**0.5)
    out = ht.attention(q, k, v, pages=pages, mask=mask)
    np.testing.assert_allclose(out, weights @ rows / weights.sum(-1, keepdims=True), atol=1e-5)
    for cache in k, v:
        cache.scale[pages[0, 10], 0, 1, 1] = np.nan
    assert_same_bits(ht.attention(q, k, v, pages=pages, mask=mask), out)
    assert np.isnan(ht.attention(q, k, v, pages=pages)).all()
