"""Bad arguments give a right answer or a clean exception, and a refused call writes nothing."""

import gc
import inspect
import re
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import halftile as ht
import reference as ref
from calls import NAMES, TAKE_OUT, WRITTEN, Call, contents, make_call, tensors_in
from reference import assert_rounded, wide

HALF = np.ones((3, 32), np.float16)
JUNK = [
    *(None, True, -1, 0, 2, 2**31, 2**63 - 1, -(2**63), 2**70, 0.5, 1e300, np.nan, 1j, 10**400),
    *("", "end", "panels", "float16\0", "\ud800", b"rows", ..., object(), int, {}, ht.Stream(1)),
    *([], [[]], (None, None), (0, 0), (-1, -1), (2**62, 2**62), (1, 2, 3), [HALF, None], [[1], 2]),
    *(np.float16(1), np.ones((), np.float32), HALF[:0], HALF[:, :0], HALF[0], HALF.T, HALF[None]),
    *(HALF.astype(dtype) for dtype in ("f8", "i4", "?", "O", "c8", "U1", "float8_e8m0fnu")),
    np.ones((1,) * 8, np.float16),
    np.ones((1,) * 9, np.float16),
    ht.Scaled(HALF, 2.0),
    *(ht.quantize(HALF, "int8"), ht.quantize(HALF, "int4"), ht.quantize(HALF, "nvfp4")[0], "int4"),
]


def with_out(name):
    """The call, writing where a test can see it."""
    call = make_call(name)
    if "out" in call.arguments:
        result = call()
        call.arguments["out"] = result[0] if isinstance(result, tuple) else result
        for tensor in tensors_in(call.arguments["out"]):
            tensor[...] = 3
    if "stochastic" in call.arguments:
        call.arguments["stochastic"] = ht.Stream(0)
    return call


@pytest.mark.parametrize("name", NAMES)
def test_calls_name_every_argument(name):
    call = make_call(name)
    assert set(call.arguments) == set(inspect.signature(call.operation).parameters)


def outcome(call, changes):
    """The exception's message, or None."""
    arguments = call.arguments | changes
    stream = call.arguments.get("stochastic") or ht.Stream(0)
    before = contents(list(arguments.values())), stream.offset
    try:
        call(**changes)
    except (TypeError, ValueError, MemoryError) as error:
        assert (contents(list(arguments.values())), stream.offset) == before, changes
        return str(error)
    return None


@pytest.mark.parametrize("build", [make_call, with_out])
@pytest.mark.parametrize("name", NAMES)
def test_junk_in_each_place(name, build):
    call = build(name)
    for argument in call.arguments:
        messages = [outcome(call, {argument: junk}) for junk in JUNK]
        assert any(messages), argument
        for junk, message in zip(JUNK, messages):
            assert message is None or message.startswith(f"ht_{name}"), (argument, junk, message)


def test_junk_for_pack():
    arguments = {"w": HALF[:, None, None], "math": "fast", "groups": 1}
    call = Call(ht.pack, arguments | dict.fromkeys(["stride", "padding", "dilation"]))
    for argument in call.arguments:
        messages = [message for junk in JUNK if (message := outcome(call, {argument: junk}))]
        assert messages and all(message.startswith("ht_pack") for message in messages)


@given(st.data(), st.sampled_from(NAMES), st.booleans())
def test_junk_in_several_places(data, name, has_out):
    call = (with_out if has_out else make_call)(name)
    places = st.sampled_from(list(call.arguments))
    changes = data.draw(st.dictionaries(places, st.sampled_from(JUNK), min_size=2, max_size=4))
    message = outcome(call, changes)
    assert message is None or message.startswith("ht_")


@pytest.mark.parametrize("dtype", ["float64", "int32", "int64", "int8", "uint8", "float8_e8m0fnu"])
@pytest.mark.parametrize("name", NAMES)
def test_other_types_name_the_argument(name, dtype):
    call = with_out(name)
    for argument, value in call.arguments.items():
        lists = ("kv_lengths", "q_starts", "pages", "experts")
        takes_integers = argument in (*lists, "b" * (name == "scaled_add"))
        if takes_integers or isinstance(value, ht.Scaled):
            continue
        if tensors := [np.ones(tensor.shape, dtype) for tensor in tensors_in(value)]:
            with pytest.raises(TypeError, match=rf"ht_{name}: .*\b{argument.rstrip('s')}.*{dtype}"):
                call(**{argument: tensors if isinstance(value, list) else tensors[0]})


@pytest.mark.parametrize("name", TAKE_OUT)
def test_bad_outs(name):
    call = with_out(name)
    out = call.arguments["out"]
    read_only = out.view()
    read_only.flags.writeable = False
    for bad, words in [
        (read_only, "out is read-only"),
        (np.lib.stride_tricks.as_strided(out, strides=[2] * out.ndim), "overlap"),
        (out[..., 1:], "shape"),
        (out[None], "shape|rank"),
        (ht.Scaled(out, 1.0), "only quantize writes"),
    ]:
        assert re.search(words, outcome(call, {"out": bad}))
    assert "float8_e5m2 was asked for" in outcome(call, {"out_dtype": "float8_e5m2"})


@pytest.mark.parametrize(("name", "argument"), [(n, a) for n in WRITTEN for a in WRITTEN[n]])
def test_state_must_be_writable(name, argument):
    call = make_call(name)
    call.arguments[argument].flags.writeable = False
    assert f"{argument} is read-only" in outcome(call, {})


def test_a_bare_tensor_is_not_a_list():
    with pytest.raises(TypeError, match="partials must be a list or a tuple"):
        ht.reduce(HALF)
    with pytest.raises(ValueError, match="outs has 2 parts but lses has 1"):
        ht.merge_attention([HALF, HALF], [np.ones(3, np.float32)])


def test_huge_shapes_are_refused_at_once():
    tall = np.broadcast_to(np.float16(1), (2**40, 1))
    with pytest.raises(ValueError, match="overflows"):
        ht.linear(tall, tall)
    with pytest.raises(MemoryError):
        ht.linear(tall, tall[: 2**20])
    with pytest.raises(ValueError, match="padding"):
        ht.conv2d(HALF[None, None], HALF[:, None, None], padding=2**62)


@pytest.mark.parametrize("name", NAMES)
def test_no_reference_leaks(name):
    def run():
        for _ in range(20):
            for call in calls:
                call()
                for argument in call.arguments:
                    outcome(call, {argument: JUNK[-1]})
        sys._clear_type_cache()
        gc.collect()  # also empties the interpreter's free lists

    calls = [make_call(name), with_out(name)]
    watched = [*tensors_in([*calls[0].arguments.values(), *calls[1].arguments.values()]), HALF]
    run()
    before, blocks = list(map(sys.getrefcount, watched)), sys.getallocatedblocks()
    run()
    assert list(map(sys.getrefcount, watched)) == before
    assert sys.getallocatedblocks() - blocks < 20


small_tensors = st.lists(st.sampled_from([2, 2, 2, 1, 3, 0]), max_size=4).map(
    lambda shape: np.random.default_rng(shape).standard_normal(shape, np.float32)
)


@given(small_tensors, small_tensors)
def test_matmul_takes_the_shapes_that_numpy_takes(a, b):
    try:
        expected = ref.matmul(wide(a), wide(b))
    except (ValueError, TypeError):
        with pytest.raises(ValueError, match="ht_matmul"):
            ht.matmul(a, b)
    else:
        assert_rounded(ht.matmul(a, b), *expected)


@given(small_tensors, small_tensors, st.none() | small_tensors)
def test_linear_takes_only_shapes_that_fit(x, w, bias):
    fits = w.ndim == 2 and x.shape[-1:] == w.shape[1:]
    if fits and (bias is None or bias.shape == w.shape[:1]):
        extra = [] if bias is None else [wide(bias)]
        assert_rounded(ht.linear(x, w, bias), *ref.matmul(wide(x), wide(w).T, extra))
    else:
        with pytest.raises(ValueError, match="ht_linear"):
            ht.linear(x, w, bias)


@given(st.data(), st.sampled_from(NAMES))
def test_tensors_of_any_shape(data, name):
    call = make_call(name)
    places = [argument for argument, value in call.arguments.items() if tensors_in(value)]
    changes = {
        argument: data.draw(
            st.lists(small_tensors, max_size=2) if argument.endswith("s") else small_tensors
        )
        for argument in data.draw(st.lists(st.sampled_from(places), min_size=1, unique=True))
    }
    message = outcome(call, changes)
    assert message is None or message.startswith(f"ht_{name}")
