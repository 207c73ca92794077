"""A result may be exactly an elementwise input, or share no byte with it. All else is refused."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import halftile as ht
from calls import NAMES, TAKE_OUT, WRITTEN, contents, make_call, tensors_in
from reference import assert_same_bits

ELEMENTWISE = {
    "cast": lambda x, out: ht.cast(x, out=out),
    "scaled_add": lambda x, out: ht.scaled_add(out, x, a=0.5),
    "reduce": lambda x, out: ht.reduce([np.ones(x.shape, np.float16), x, x], out=out),
    "rms_norm": lambda x, out: ht.rms_norm(x, out=out),
    "rope": lambda x, out: ht.rope(x, *np.full((2, x.shape[1] // 2), 0.5, np.float32), out=out),
    "linear's add": lambda x, out: ht.linear(
        np.ones((len(x), 2), np.float16), np.ones((x.shape[1], 2), np.float16), add=x, out=out
    ),
}


@st.composite
def views(draw, shape):
    """A function of the memory."""
    dtype = np.dtype(draw(st.sampled_from(["float16", "float16", "float32", "float8_e5m2"])))
    strides = [dtype.itemsize * draw(st.integers(-12, 12)) for _ in shape]
    offset = 1024 + draw(st.integers(0, 16))
    return lambda memory: np.ndarray(shape, dtype, memory, offset, strides)


def addresses(view):
    return view.ctypes.data + np.tensordot(view.strides, np.indices(view.shape), 1)


def bytes_of(view):
    return (addresses(view)[..., None] + np.arange(view.itemsize)).ravel().tolist()


@settings(max_examples=4 * settings.default.max_examples)
@given(st.data(), st.tuples(st.integers(1, 4), st.integers(1, 5)), st.sampled_from([*ELEMENTWISE]))
def test_two_views_of_one_buffer(data, shape, name):
    memory = np.random.default_rng(0).integers(0x30, 0x40, 2048, np.uint8)
    make_out = data.draw(views(shape))
    out, x = make_out(memory), data.draw(views(shape) | st.just(make_out))(memory)
    written, expected = bytes_of(out), memory.copy()
    same = x.dtype == out.dtype and (addresses(x) == addresses(out)).all()

    if len(set(written)) == len(written) and (same or set(written).isdisjoint(bytes_of(x))):
        make_out(expected)[...] = ELEMENTWISE[name](x.copy(), out.copy())
        ELEMENTWISE[name](x, out)
    else:
        with pytest.raises(ValueError, match=r"overlap|share"):
            ELEMENTWISE[name](x, out)
    assert memory.tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", TAKE_OUT)
def test_out_may_not_overlap_any_input(name):
    call = make_call(name)
    result = tensors_in(call())[0]
    for argument, value in call.arguments.items():
        for index, tensor in enumerate(tensors_in(value)):
            memory = np.zeros(result.nbytes + tensor.nbytes, np.uint8)
            out = np.ndarray(result.shape, result.dtype, memory)
            shared = np.ndarray(tensor.shape, tensor.dtype, memory, result.nbytes - 1)
            shared[...] = tensor
            if isinstance(value, list):
                shared = [*value[:index], shared, *value[index + 1 :]]
            with pytest.raises(ValueError, match=r"overlap|share"):
                call(out=out, **{argument: shared})


def test_out_may_not_overlap_scales():
    out = np.ones((4, 4), np.float32)
    with pytest.raises(ValueError, match=r"overlap|share"):
        ht.cast(ht.Scaled(np.ones((4, 4), np.float16), out[:, :1]), out=out)
    with pytest.raises(ValueError, match=r"overlap|share"):
        ht.quantize(out, out=ht.Scaled(np.ones((4, 4), "float8_e5m2"), out[:, :1]))


def test_products_do_not_work_in_place():
    x, other = np.ones((2, 16, 16), np.float16)
    for call in [
        lambda: ht.linear(x, other, out=x),
        lambda: ht.matmul(other, x, out=x),
        lambda: ht.attention(x, other, other, out=x),
    ]:
        with pytest.raises(ValueError, match=r"overlap|share"):
            call()


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("layer_norm", "x"),
        ("layer_norm", "residual"),
        ("rms_norm", "x"),
        ("rope", "x"),
        ("reduce", "partials"),
        ("softmax_block", "scores"),
        ("merge_attention", "outs"),
        ("linear", "add"),
    ],
)
def test_in_place_gives_the_same_bits(name, argument):
    call = make_call(name, size=500)
    expected = tensors_in(make_call(name, size=500)())[0]
    out = tensors_in(call.arguments[argument])[-1]
    call(out=out)
    assert_same_bits(out, expected)


def test_interleaved_columns_of_a_large_matrix(rng):
    both = rng.standard_normal((3000, 64, 2), np.float32)
    expected = ht.layer_norm(both[..., 0])
    assert_same_bits(ht.layer_norm(both[..., 0], out=both[..., 1]), expected)


@pytest.mark.parametrize("name", [name for name in NAMES if "out" in make_call(name).arguments])
def test_inputs_are_left_alone(name):
    call = make_call(name, size=50)
    inputs = tensors_in(
        [x for key, x in call.arguments.items() if key not in WRITTEN.get(name, [])]
    )
    before = contents(inputs)
    for tensor in inputs:
        tensor.flags.writeable = False
    call()
    assert contents(inputs) == before
