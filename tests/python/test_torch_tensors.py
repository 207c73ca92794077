"""Calls on torch tensors: the same bits as on arrays, and nothing hidden from autograd."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import halftile as ht
from calls import NAMES, TAKE_OUT, WRITTEN, contents, make_call, tensors_in
from reference import TYPES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*torch.jit.script")


def bytes_of(value):
    flat = [x.detach().contiguous().reshape(-1) for x in tensors_in(value)]
    return [x.view(torch.uint8).numpy().tobytes() for x in flat]


def torch_call(name, size=1):
    return make_call(name, size, torch.from_numpy)


@pytest.mark.parametrize("size", [1, 700])
@pytest.mark.parametrize("name", NAMES)
def test_the_same_bits_as_numpy(name, size):
    result = torch_call(name, size)()
    assert {type(tensor) for tensor in tensors_in(result)} == {torch.Tensor}
    assert bytes_of(result) == contents(make_call(name, size)())


@pytest.mark.parametrize("name", TYPES)
def test_every_type(rng, name):
    x = rng.standard_normal((5, 7), np.float32)
    dtype = getattr(torch, name)
    for spelling in (name, dtype, np.dtype(name)):
        result = ht.cast(torch.from_numpy(x), spelling)
        assert result.dtype == dtype
        assert bytes_of(result) == contents(ht.cast(x, dtype))
    assert torch.equal(ht.cast(result.T[1:, ::2], "float32"), result.float().T[1:, ::2])


def test_scales_masks_and_integers():
    scale = torch.tensor([[4.0], [0.5]]).to(torch.float8_e8m0fnu)
    v = ht.Scaled(torch.ones(1).expand(2, 3), scale)
    q, k = torch.zeros(1, 3), torch.zeros(2, 3)
    assert ht.attention(q, k, v, mask=torch.tensor([False, True])).tolist() == [[0.5] * 3]
    for dtype in (torch.int64, torch.int32, torch.uint8):
        assert ht.attention(q, k, v, kv_lengths=torch.ones((), dtype=dtype)).tolist() == [[4] * 3]
    b = torch.tensor(3, dtype=torch.float64)
    assert ht.scaled_add(torch.ones(()), torch.ones(()), b=b) == 4


def test_scaled_views_and_copies():
    whole = ht.quantize(torch.arange(48.0).reshape(6, 8), torch.float8_e4m3fnuz, block=(4, 3))
    part = whole[1:, 2:].swapaxes(0, 1)[None, 3:]
    expected = ht.cast(whole, "float32")[1:, 2:].T[None, 3:]
    for replica in (part, copy.deepcopy(part)):
        assert torch.equal(ht.cast(replica, "float32"), expected)
    codes, byte = ht.Scaled.from_ipu(torch.tensor([0x40], dtype=torch.uint8), 0x83).to_ipu()
    assert (codes.dtype, codes.item(), byte) == (torch.uint8, 0x40, 0x83)
    assert pickle.loads(pickle.dumps(ht.Scaled(torch.ones(2), 3))).scale == torch.tensor(3.0)


def test_the_first_input_sets_the_kind():
    array, tensor = np.ones((2, 2), np.float32), torch.ones(2, 2)
    assert type(ht.linear(array, tensor)) is np.ndarray
    assert type(ht.linear(tensor, array)) is torch.Tensor
    assert ht.linear(array, array, out=tensor) is tensor


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (2, 1, 3), (1 << 21,)])
def test_results_are_ordinary_tensors(shape):
    result = ht.cast(torch.ones(shape), torch.float32)
    assert torch.equal(result, torch.ones(shape))
    assert (result.stride(), result._base) == (torch.empty(shape).stride(), None)
    assert result.resize_(result.numel() + 1).share_memory_().requires_grad_().is_leaf


def test_results_ignore_the_default_device():
    x = torch.ones(3)
    with torch.device("meta"):
        result = ht.cast(x, "float16")
    assert result.tolist() == [1, 1, 1]


def test_no_memory():
    tall = torch.ones(1).expand(2**29, 1)
    with pytest.raises(MemoryError, match="ht_linear"):
        ht.linear(tall, tall)


@pytest.mark.parametrize("name", NAMES)
def test_a_gradient_is_never_dropped(name):
    call = torch_call(name)
    for argument, value in call.arguments.items():
        for tensor in filter(torch.is_floating_point, tensors_in(value)):
            tensor.requires_grad_()
            with pytest.raises(ValueError, match=f"{argument} requires a gradient"):
                call()
            with torch.no_grad():
                call()
            tensor.requires_grad_(False)


def test_gradients_of_scales_and_outs():
    weight, x = torch.nn.Parameter(torch.ones(1)), torch.ones(1)
    for scaled in (ht.Scaled(weight, x), ht.Scaled(x, weight)):
        with pytest.raises(ValueError, match="requires a gradient"):
            ht.cast(scaled, "float32")
    with pytest.raises(ValueError, match="out requires a gradient"):
        ht.cast(x, out=weight)


def test_a_forward_gradient_is_never_dropped():
    x = torch.ones(3)
    with forward_ad.dual_level():
        assert torch.equal(ht.cast(x, "float32"), x)
        with pytest.raises(ValueError, match="x has a forward gradient"):
            ht.cast(forward_ad.make_dual(x, x), "float32")


@pytest.mark.parametrize("name", NAMES)
def test_only_written_tensors_change_version(name):
    call = torch_call(name)
    if "out" in call.arguments:
        result = call()
        call.arguments["out"] = result[0] if isinstance(result, tuple) else result
    before = {key: [x._version for x in tensors_in(value)] for key, value in call.arguments.items()}
    call()
    for key, value in call.arguments.items():
        written = key in ["out", *WRITTEN.get(name, [])]
        assert [x._version - written for x in tensors_in(value)] == before[key], key


def test_autograd_sees_a_write():
    x, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (x * saved).sum()
    with pytest.raises(ValueError):
        ht.scaled_add(saved, torch.ones(2))
    loss.backward(retain_graph=True)
    ht.scaled_add(saved[1:], torch.ones(2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", TAKE_OUT)
def test_inference_mode(name):
    with torch.inference_mode():
        call = make_call(name, convert=torch.tensor)
        out = tensors_in(call())[0]
        assert out.is_inference()
        expected = bytes_of(out)
        make_call(name, convert=torch.tensor)(out=out.zero_())
        call = make_call(name, convert=torch.tensor)
    changes = {key: call.arguments[key].clone() for key in WRITTEN.get(name, [])}
    assert bytes_of(out) == expected == bytes_of(tensors_in(call(**changes))[0])


class Tagged(torch.Tensor):
    """It goes through DLPack, as every tensor does before torch 2.16."""


@pytest.mark.parametrize("name", TYPES)
def test_a_plain_subclass_is_read_and_written(name):
    x, out = torch.arange(8.0).view(2, 4).T[1:], torch.zeros(3, 2, dtype=getattr(torch, name))
    ht.cast(x.as_subclass(Tagged), out=out.as_subclass(Tagged))
    assert (out.float().tolist(), out._version) == (x.tolist(), 1)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="needs torch's stable C calls")
def test_ordinary_tensors_are_read_without_their_python_methods():
    """Else small calls would still be right, but take twice as long."""
    called = []

    class Listener(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args, kwargs=None):
            called.append(function.__name__)
            return function(*args, **kwargs or {})

    x, tagged = torch.ones(2), torch.ones(2).as_subclass(Tagged)
    with torch.no_grad(), Listener():
        ht.cast(x, out=x)
        assert not called
        ht.cast(tagged, out=x)
    assert "is_neg" in called


def test_many_partials():
    assert ht.reduce([torch.ones(2).as_subclass(Tagged)] * 20).tolist() == [20, 20]


def test_a_tensor_that_has_lost_its_version_counter():
    with torch.inference_mode():
        x = torch.zeros(2)
    x.data = torch.zeros(2)
    with pytest.raises(RuntimeError, match="nference"):
        ht.cast(torch.ones(2), out=x)


def test_a_lazy_copy_is_not_written_through():
    original = torch.ones(3)
    ht.scaled_add(torch._lazy_clone(original), torch.ones(3))
    assert original.tolist() == [1, 1, 1]


class Dispatching(torch.Tensor):
    """As fake and distributed tensors are."""

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError


def freed(start):
    x = torch.ones(4)[start:]
    x.untyped_storage().resize_(0)
    return x


UNREADABLE = {
    "functional": (torch._to_functional_tensor, TypeError, "strided"),
    "mkldnn": (lambda x: x.to_mkldnn(), TypeError, "strided"),
    "compressed": (lambda x: x[None].to_sparse_csr(), TypeError, "strided"),
    "meta": (lambda x: x.to("meta"), ValueError, "x is on device meta"),
    "negated": (lambda x: torch.complex(x, x).conj().imag, ValueError, "resolve_neg"),
    "conjugated": (lambda x: torch.complex(x, x).conj(), TypeError, "complex64"),
    "float64": (lambda x: x.double(), TypeError, "x has type torch.float64"),
    "rank 9": (lambda x: x.reshape([4] + [1] * 8), ValueError, "rank 9"),
    "sparse": (lambda x: x.to_sparse(), TypeError, "strided"),
    "nested": (lambda x: torch.nested.nested_tensor([x, x[1:]]), TypeError, "strided"),
    "masked": (lambda x: torch.masked.masked_tensor(x, x > 0), TypeError, "MaskedTensor"),
    "dispatching": (
        lambda x: Dispatching._make_wrapper_subclass(Dispatching, [4]),
        TypeError,
        "Dispatching",
    ),
    "zero": (lambda x: torch._efficientzerotensor(4), TypeError, "strided"),
    "freed": (lambda x: freed(0), TypeError, "freed"),
    "freed view": (lambda x: freed(1), TypeError, "freed"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_tensors_that_are_not_their_memory(name):
    make, error, words = UNREADABLE[name]
    x = make(torch.ones(4))
    with pytest.raises(error, match=words):
        ht.cast(x, "float16")


def test_transforms_are_refused():
    with pytest.raises(TypeError, match="transform"):
        torch.vmap(ht.rms_norm)(torch.ones(2, 3))


def test_an_expanded_out_is_refused():
    with pytest.raises(ValueError, match="overlap"):
        ht.cast(torch.ones(2, 3), out=torch.ones(3).expand(2, 3))
    with pytest.raises(ValueError, match="overlap"):
        scale = torch.ones(1, 1).expand(2, 1)
        ht.quantize(torch.ones(2, 3), out=ht.Scaled(torch.ones(2, 3), scale))


@pytest.mark.parametrize("flushes", [True, False])
@pytest.mark.parametrize("count", [1, 65, 1 << 20])
def test_the_callers_flush_to_zero(flushes, count):
    x, tiny = torch.full((count,), 2.0**-130), np.float32(2.0**-130)
    assert torch.set_flush_denormal(flushes)
    try:
        result = ht.cast(x, "bfloat16")
        still_flushes = (tiny + tiny).view(np.uint32) == 0
    finally:
        torch.set_flush_denormal(False)
    assert (result.view(torch.int16) == 0x0008).all()
    assert still_flushes == flushes
