"""Each operation against float64, over shapes, strides, types and scales."""

from functools import partial

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

import halftile as ht
import reference as ref
from reference import U, assert_activated, assert_rounded, wide
from strategies import (
    activations,
    assert_surroundings_intact,
    batches,
    blocks,
    blocks_of,
    broadcastable,
    dtypes,
    expand_scales,
    lengths,
    operands,
    optional,
    run,
    seeds,
    squeezed,
    targets,
)
from strategies import arrays as plain

shapes = st.builds(lambda batch, width: (*batch, width), batches, lengths)
factors = st.sampled_from([1.0, 0.0, -1.0, 0.375, -(2.0**-20), 3.0])


def shared_type(*inputs):
    types = {x.result_type for x in inputs if x.given is not None}
    return types.pop() if len(types) == 1 else np.float32


@given(st.data(), shapes | batches, dtypes)
def test_cast(data, shape, dtype):
    x = data.draw(operands(shape))
    result = run(data, partial(ht.cast, x.given, dtype), shape, dtype, st.just(dtype))
    assert_rounded(result, x.exact, U * abs(x.exact) * isinstance(x.given, ht.Scaled))


@given(st.data(), shapes, dtypes, st.none() | blocks, st.booleans())
def test_quantize(data, shape, dtype, block, power_of_two):
    assume(len(shape) >= 2 or block is None)
    x = data.draw(plain(shape))
    result = ht.quantize(x.given, dtype, block=block, power_of_two=power_of_two)

    scale_shape = (*shape[:-2], *blocks_of(shape, block)) if block else (1,) * len(shape)
    owners = expand_scales(np.arange(np.prod(scale_shape)).reshape(scale_shape), shape, block)
    peaks = np.zeros(scale_shape, np.float32)
    np.maximum.at(peaks.reshape(-1), owners.astype(int).ravel(), abs(x.exact).ravel())
    scales = np.maximum(peaks / np.float32(ref.largest(dtype)), np.float32(2.0**-126))
    if power_of_two:
        scales = np.exp2(np.ceil(np.log2(wide(scales)))).astype(np.float32)
    ref.assert_same_bits(result.scale, scales)
    assert (result.block, result.data.dtype) == (block, dtype)
    with np.errstate(over="ignore"):
        quotient = np.float32(x.exact) / np.float32(expand_scales(scales, shape, block))
    assume(np.isfinite(quotient).all())
    assert_rounded(result.data, np.clip(wide(quotient), -ref.largest(dtype), ref.largest(dtype)))


@given(st.data(), shapes | batches, factors, factors)
def test_scaled_add(data, shape, a, b):
    x, y = data.draw(targets(shape)), data.draw(operands(broadcastable(data.draw, shape)))
    old = data.draw(seeds).standard_normal(shape).astype(x.dtype)
    x[...] = old if a else np.nan
    assert ht.scaled_add(x, y.given, a=a, b=b) is x
    assert_rounded(x, *ref.total([a * wide(old), b * y.exact]))
    assert_surroundings_intact(x)


@given(st.data(), shapes, st.integers(1, 5), activations)
def test_reduce(data, shape, count, activation):
    parts = [data.draw(operands(shape)) for _ in range(count)]
    bias = data.draw(optional(shape[-1:]))
    call = partial(ht.reduce, [p.given for p in parts], bias=bias.given, activation=activation)
    result = run(data, call, shape, shared_type(*parts, bias))
    assert_activated(result, activation, *ref.total([x.exact for x in [*parts, bias]]))


@given(st.data(), lengths, lengths, st.integers(1, 3), activations)
def test_reduce_in_panels(data, rows, columns, count, activation):
    parts = [data.draw(plain((rows, columns))) for _ in range(count)]
    bias = data.draw(operands((columns,)))
    panels = [ref.to_panels(part.given, np.nan) for part in parts]
    call = partial(ht.reduce, panels, bias=bias.given, activation=activation, layout="panels")
    result = run(data, call, panels[0].shape, shared_type(*parts, bias))
    matrix = result.swapaxes(0, 1).reshape(rows, 16 * len(result))
    assert_activated(matrix[:, :columns], activation, *ref.total([x.exact for x in [*parts, bias]]))
    assert not wide(matrix[:, columns:]).any()


@given(st.data(), shapes, st.booleans(), st.sampled_from([None, 0.5, 1e-3]))
def test_norms(data, shape, centres, eps):
    x, weight, bias = map(data.draw, [operands(shape), optional(shape[-1:]), optional(shape[-1:])])
    options = {} if eps is None else {"eps": eps}
    if centres:
        call = partial(ht.layer_norm, x.given, weight.given, bias.given, **options)
    else:
        call = partial(ht.rms_norm, x.given, weight.given, **options)
    gain = 1 if weight.given is None else weight.exact
    eps = eps or (1e-5 if centres else 1e-6)
    expected = ref.norm(x.exact, gain, bias.exact * centres, eps, centres)
    assert_rounded(run(data, call, shape, x.result_type), *expected)


@given(st.data(), shapes, st.sampled_from([ht.layer_norm, ht.rms_norm]))
def test_a_residual_gives_the_bits_of_two_calls(data, shape, norm):
    x, residual = data.draw(operands(shape)), data.draw(plain(shape)).given.copy()
    total = ht.scaled_add(residual.copy(), x.given)
    result = norm(x.given, residual=residual)
    ref.assert_same_bits(residual, total)
    ref.assert_same_bits(result, norm(total, out_dtype=x.result_type))


@given(st.data(), shapes, st.booleans())
def test_rope(data, shape, interleaved):
    pairs = data.draw(st.integers(0, shape[-1] // 2))
    table = operands((*shape[-2:-1], pairs))
    x, cos, sin = map(data.draw, [operands(shape), table, table])
    call = partial(ht.rope, x.given, cos.given, sin.given, interleaved=interleaved)
    expected = ref.rope(x.exact, cos.exact, sin.exact, interleaved)
    assert_rounded(run(data, call, shape, x.result_type), *expected)


@given(st.data(), batches | st.tuples(lengths), lengths, lengths, activations, st.booleans())
def test_linear(data, batch, depth, width, activation, packs):
    x, w = data.draw(operands((*batch, depth))), data.draw(operands((width, depth)))
    shape = (*batch, width)
    bias, add = data.draw(optional((width,))), data.draw(optional(broadcastable(data.draw, shape)))
    weights = ht.pack(w.given) if packs else w.given
    call = partial(ht.linear, x.given, weights, bias.given, add=add.given, activation=activation)
    result = run(data, call, shape, (x if add.given is None else add).result_type)
    assert_activated(result, activation, *ref.matmul(x.exact, w.exact.T, [bias.exact, add.exact]))


@given(st.data(), batches, st.none() | lengths, lengths, st.none() | lengths)
def test_matmul(data, batch, rows, depth, columns):
    a_shape = (depth,) if rows is None else (*broadcastable(data.draw, batch), rows, depth)
    b_shape = (depth,) if columns is None else (*broadcastable(data.draw, batch), depth, columns)
    a, b = data.draw(operands(a_shape)), data.draw(operands(b_shape))
    exact, slack = ref.matmul(a.exact, b.exact)
    result = run(data, partial(ht.matmul, a.given, b.given), exact.shape, shared_type(a, b))
    assert_rounded(result, exact, slack)


def pairs(*choices):
    return st.tuples(st.sampled_from(choices), st.sampled_from(choices))


geometries = st.fixed_dictionaries(
    {
        "stride": pairs(1, 1, 1, 2, 3),
        "dilation": pairs(1, 1, 1, 2),
        "padding": st.just("same") | st.tuples(pairs(0, 1, 3), pairs(0, 1, 3)),
        "groups": st.sampled_from([1, 1, 2, 17]),
    }
)


@given(st.data(), geometries, st.just((3, 3)) | pairs(1, 2, 3), pairs(5, 6, 9), activations)
def test_conv2d(data, geometry, kernel, image, activation):
    groups = geometry["groups"]
    depth, width = data.draw(pairs(1, 2) if groups > 2 else pairs(3, 1, 16, 33))
    x = data.draw(operands((data.draw(st.sampled_from([1, 2, 3, 0])), *image, depth * groups)))
    w = data.draw(operands((width * groups, *kernel, depth)))
    shape = ref.correlate(x.exact, w.exact, **geometry).shape
    bias = data.draw(optional(shape[-1:]))
    add = data.draw(optional(broadcastable(data.draw, shape)))
    packing = data.draw(st.sampled_from([None, {"groups": groups}, geometry]))
    weights = ht.pack(w.given, **packing) if packing else w.given
    math = data.draw(st.sampled_from(["default", "strict"]))

    options = dict(geometry, add=add.given, activation=activation, math=math)
    call = partial(ht.conv2d, x.given, weights, bias.given, **options)
    result = run(data, call, shape, (x if add.given is None else add).result_type)
    strict = math == "strict" or result.dtype == np.float32
    extra = [bias.exact, add.exact]
    assert_activated(result, activation, *ref.conv2d(x.exact, w.exact, extra, strict, **geometry))


@st.composite
def attention_options(draw, batch, heads, queries, keys):
    rng = draw(seeds)
    sides = st.sampled_from([None, 0, 1, 7, 40])
    per_entry = st.just(rng.integers(-5, keys + 5, broadcastable(draw, batch)))
    mask_shape = broadcastable(draw, (*batch, heads, queries, keys))
    bias = rng.standard_normal(mask_shape)
    hidden = rng.random(mask_shape) < 0.3
    masks = [np.asarray(~hidden), np.where(hidden, -np.inf, bias).astype(np.float16)]
    choices = {
        "scale": st.sampled_from([0.0, -0.5, 0.125]),
        "mask": st.sampled_from([0, 1]).map(masks.__getitem__),
        "causal": st.just(True),
        "kv_lengths": st.just(rng.integers(0, keys + 1, broadcastable(draw, batch))),
        "window": st.tuples(sides, sides),
        "softcap": st.sampled_from([0.5, 30.0]),
        "sinks": st.just(rng.standard_normal(heads).astype(np.float32)),
    }
    offsets = st.just("end") | st.integers(-5, 40) | per_entry
    return draw(st.fixed_dictionaries({"q_offset": offsets}, optional=choices))


@given(st.data(), batches, pairs(1, 2, 3), lengths, lengths, pairs(8, 1, 3, 32, 40, 64))
def test_attention(data, batch, heads, queries, keys, depths):
    batch, heads, key_heads = batch[:2], heads[0] * heads[1], heads[0]
    q = data.draw(operands((*batch, heads, queries, depths[0])))
    k, v = (data.draw(operands((*squeezed(data.draw, batch), key_heads, keys, d))) for d in depths)
    options = data.draw(attention_options(batch, heads, queries, keys))
    math = data.draw(st.sampled_from(["default", "strict", "fast"]))

    expected = ref.Attention(q.exact, k.exact, v.exact, **options)
    call = partial(ht.attention, q.given, k.given, v.given, return_lse=True, math=math, **options)
    types = dtypes if math == "strict" else st.sampled_from(list(ref.UNIT))
    expected.check(*run(data, call, expected.out.shape, q.result_type, types), math)


@given(st.data(), lengths, lengths, factors, st.sampled_from(["rows", "panels"]))
def test_softmax_block(data, rows, columns, scale, layout):
    scores = data.draw((operands if layout == "rows" else plain)((rows, columns)))
    keys = data.draw(st.integers(0, columns))
    weights, top, total = ref.softmax(scale * scores.exact[:, :keys])
    weights = np.pad(weights, [(0, 0), (0, columns - keys)])
    given = scores.given
    if layout == "panels":
        given, weights = ref.to_panels(given, np.nan), ref.to_panels(weights)

    call = partial(ht.softmax_block, given, scale=scale, keys=keys, layout=layout)
    results = run(data, call, weights.shape, scores.result_type)
    error = U * (8 + 6 * abs(scale * scores.exact).max(initial=0))
    assert_rounded(results[0], weights, error * weights)
    assert_rounded(results[1], top, error)
    assert_rounded(results[2], total, (error + keys * U) * total)


@given(st.data(), lengths, lengths, st.integers(1, 3), st.sampled_from(["rows", "panels"]))
def test_merge_block(data, rows, width, count, layout):
    rng, f32 = data.draw(seeds), st.just("float32")
    state = [data.draw(targets(shape, f32)) for shape in [(rows, width), (rows,), (rows,)]]
    for tensor in state:
        tensor[...] = np.nan
    values = [data.draw(plain((rows, width))) for _ in range(count)]
    tops, sums = np.float32(rng.uniform(1, 4, (2, count, rows)))
    for i, (block, _) in enumerate(values):
        block = ref.to_panels(block, np.nan) if layout == "panels" else block
        ht.merge_block(
            *state, block, tops[i], sums[i], first=i == 0, last=i == count - 1, layout=layout
        )

    shares = np.exp(wide(tops) - tops.max(0))
    total = (shares * sums).sum(0)
    terms = (shares / total)[..., None] * np.array([block.exact for block in values])
    assert_rounded(state[0], terms.sum(0), 32 * U * abs(terms).sum(0))
    assert_rounded(state[1], wide(tops).max(0))
    assert_rounded(state[2], total, 32 * U * total)
    for tensor in state:
        assert_surroundings_intact(tensor)


@given(st.data(), shapes, st.integers(1, 4))
def test_merge_attention(data, shape, count):
    rng = data.draw(seeds)
    outs = [data.draw(operands(shape)) for _ in range(count)]
    lses = np.float32(rng.uniform(-2, 2, (*shape[:-1], count)))
    lses[rng.random(lses.shape) < 0.3] = -np.inf
    parts = [out.given for out in outs], [lses[..., i] for i in range(count)]
    out, lse = run(data, partial(ht.merge_attention, *parts), shape, outs[0].result_type)

    weights, top, total = ref.softmax(wide(lses))
    total = np.maximum(total, 1)
    terms = np.stack([x.exact for x in outs], -1) * (weights / total[..., None])[..., None, :]
    assert_rounded(out, terms.sum(-1), 32 * U * abs(terms).sum(-1))
    assert_rounded(lse, top + np.log(total), 32 * U)
