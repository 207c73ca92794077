"""linear with a gate, and grouped_linear, against float64."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import halftile as ht
import reference as ref
from reference import assert_activated, assert_rounded, assert_same_bits, wide
from strategies import activations, batches, lengths, operands, optional, run, seeds


def by_expert(x, w, experts, bias=0):
    """As ref.matmul, for x [..., K] or [..., top, K]."""
    rows = (x[..., None, :] if x.ndim == experts.ndim else x)[..., None]
    biases = np.broadcast_to(bias, w.shape[:2])[experts][..., None]
    return [part[..., 0] for part in ref.matmul(w[experts], rows, [biases])]


def perhaps_packed(data, w):
    return ht.pack(w.given) if data.draw(st.booleans()) else w.given


@given(st.data(), batches | st.tuples(lengths), lengths, lengths, activations)
def test_gated_linear(data, batch, depth, width, activation):
    x = data.draw(operands((*batch, depth)))
    w, gate = (data.draw(operands((width, depth))) for _ in range(2))
    bias, gate_bias, add = (data.draw(optional((width,))) for _ in range(3))
    call = partial(ht.linear, x.given, perhaps_packed(data, w), bias.given, add=add.given)
    call = partial(
        call, gate=perhaps_packed(data, gate), gate_bias=gate_bias.given, activation=activation
    )
    result = run(data, call, (*batch, width), (x if add.given is None else add).result_type)
    gates = ref.matmul(x.exact, gate.exact.T, [gate_bias.exact])
    sums = ref.matmul(x.exact, w.exact.T, [bias.exact, add.exact])
    assert_rounded(result, *ref.gated(activation, gates, sums))


@given(st.data(), batches | st.tuples(lengths), lengths, lengths, activations, st.booleans())
def test_grouped_linear(data, tokens, depth, width, activation, has_gate):
    count, top = data.draw(st.integers(1, 5)), data.draw(st.integers(0, 3))
    experts = data.draw(seeds).integers(0, count, (*tokens, top))
    x = data.draw(operands((*data.draw(st.sampled_from([tokens, experts.shape])), depth)))
    w, gate = (data.draw(operands((count, width, depth))) for _ in range(2))
    bias, gate_bias = (data.draw(optional((count, width))) for _ in range(2))
    options = {"gate": perhaps_packed(data, gate), "gate_bias": gate_bias.given} if has_gate else {}
    call = partial(ht.grouped_linear, x.given, perhaps_packed(data, w), experts, bias.given)
    call = partial(call, activation=activation, **options)
    result = run(data, call, (*experts.shape, width), x.result_type)
    sums = by_expert(x.exact, w.exact, experts, bias.exact)
    if has_gate:
        gates = by_expert(x.exact, gate.exact, experts, gate_bias.exact)
        assert_rounded(result, *ref.gated(activation, gates, sums))
    else:
        assert_activated(result, activation, *sums)


def q8_0(w):
    codes = ht.quantize(w, "int8", block=(1, 32), scale_dtype="float16")
    parts = codes.scale[..., None], codes.data.reshape(*codes.scale.shape, 32)
    blocks = np.concatenate([part.view(np.uint8) for part in parts], axis=-1)
    return ht.Quantized.from_gguf(blocks.ravel(), "Q8_0", w.shape)


STORED = {
    "bfloat16": lambda w: ht.cast(w, "bfloat16"),
    "fp8": lambda w: ht.quantize(w, "float8_e4m3fn", block=(16, 64)),
    "int8": lambda w: ht.quantize(w, "int8", block=(1, 32)),
    "int4": lambda w: ht.quantize(w, "int4", block=(1, 64)),
    "mxfp4": lambda w: ht.quantize(w, "mxfp4"),
    "nvfp4": lambda w: ht.quantize(w, "nvfp4"),
    "Q8_0": q8_0,
}


@pytest.mark.parametrize("prepare", [copy.copy, ht.pack])
@pytest.mark.parametrize("tokens", [1, 7, 70])
@pytest.mark.parametrize("kind", STORED)
def test_a_mixture_of_experts_on_stored_weights(rng, kind, tokens, prepare):
    shapes = (6, 64, 128), (6, 64, 128), (6, 128, 64)
    stacks = [STORED[kind](rng.standard_normal(shape, np.float32) / 8) for shape in shapes]
    up, gate, down = (wide(ht.cast(stack, "float32")) for stack in stacks)
    stacks = [prepare(stack) for stack in stacks]
    x, experts = rng.standard_normal((tokens, 128), np.float32), rng.integers(0, 6, (tokens, 2))

    hidden = ht.grouped_linear(x, stacks[0], experts, gate=stacks[1], activation="silu")
    gates, sums = (by_expert(wide(x), w, experts) for w in (gate, up))
    assert_rounded(hidden, *ref.gated("silu", gates, sums))
    exact, slack = by_expert(wide(hidden), down, experts)
    assert_rounded(ht.grouped_linear(hidden, stacks[2], experts), exact, slack)
    for math, bound in ("fast", 2**-9), ("int8", 2**-6):
        result = ht.grouped_linear(hidden, stacks[2], experts, math=math)
        assert (ref.rms(result - exact, -1) <= bound * ref.rms(exact, -1)).all()


@pytest.mark.parametrize("kind", STORED)
def test_a_gate_of_another_type(rng, kind):
    x, w, gate = (rng.standard_normal((rows, 128), np.float32) for rows in (5, 48, 48))
    gate = STORED[kind](gate)
    gates = ref.matmul(wide(x), wide(ht.cast(gate, "float32")).T)
    expected = ref.gated("gelu", gates, ref.matmul(wide(x), wide(w).T))
    assert_rounded(ht.linear(x, w, gate=gate, activation="gelu"), *expected)


def test_experts_may_be_any_integers(rng):
    x, w = rng.standard_normal((2, 8), np.float32), rng.standard_normal((3, 5, 8), np.float32)
    chosen = [[2, 0], [1, 2]]
    expected = ht.grouped_linear(x, w, np.array(chosen))
    forms = chosen, np.uint8(chosen), np.int16(chosen), np.int32(chosen), torch.tensor(chosen)
    for experts in forms:
        assert_same_bits(ht.grouped_linear(x, w, experts), expected)


@pytest.mark.parametrize(
    ("experts", "error", "words"),
    [
        ([[0], [3]], ValueError, r"experts has 3 at \[1, 0\], but w has 3 experts"),
        ([[-1], [0]], ValueError, r"experts has -1 at \[0, 0\]"),
        ([[0], [0], [0]], ValueError, r"experts has shape \[3, 1\]"),
        (0, ValueError, "experts has 0 axes"),
        (np.zeros((2, 1), np.float32), TypeError, "experts.*float32"),
        (None, TypeError, "experts must be an array of integers"),
    ],
)
def test_bad_experts_write_nothing(experts, error, words):
    x, w = np.ones((2, 8), np.float16), np.ones((3, 5, 8), np.float16)
    out = np.full((2, 1, 5), 7, np.float16)
    with pytest.raises(error, match=words):
        ht.grouped_linear(x, w, experts, out=out)
    assert (out == 7).all()


def test_weights_of_the_wrong_rank_are_named():
    x, w = np.ones((2, 8), np.float16), np.ones((3, 5, 8), np.float16)
    for call, words in [
        (lambda: ht.grouped_linear(x, w[0], [[0], [0]]), r"w has shape \[5, 8\] .* \[E, N, K\]"),
        (lambda: ht.grouped_linear(x, ht.pack(w[0]), [[0], [0]]), "w was packed for linear"),
        (lambda: ht.linear(x, w[0], gate=ht.pack(w)), "gate was packed for grouped_linear"),
        (lambda: ht.linear(x, w[0], gate_bias=w[0, :, 0]), "gate_bias but no gate"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
