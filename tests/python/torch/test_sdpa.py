"""scaled_dot_product_attention against PyTorch's in float64."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as stock

from halftile.torch import scaled_dot_product_attention as ours

ROUNDOFF = {torch.float32: 2**-21, torch.float16: 2**-11, torch.bfloat16: 2**-8}


def widened(value):
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


def check(*args, **kwargs):
    got = ours(*args, **kwargs)
    exact = stock(*map(widened, args), **{key: widened(value) for key, value in kwargs.items()})
    assert (got.dtype, got.shape) == (args[0].dtype, exact.shape)
    assert (got.double() - exact).norm() <= 8 * ROUNDOFF[got.dtype] * exact.norm()


def qkv(dtype=torch.float32, **options):
    return [torch.randn(2, 4, tokens, 8, dtype=dtype, **options) for tokens in (5, 7, 7)]


@pytest.fixture(scope="module")
def opinfo():
    from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")


@pytest.mark.parametrize("dtype", ROUNDOFF)
def test_opinfo_samples(opinfo, dtype, calls):
    for sample in opinfo.sample_inputs("cpu", dtype):
        args = sample.input, *sample.args
        if sample.kwargs.get("dropout_p"):
            results = [(torch.manual_seed(1), f(*args, **sample.kwargs))[1] for f in (ours, stock)]
            assert torch.equal(*results)
        check(*args, **sample.kwargs | {"dropout_p": 0.0})
    assert calls["attention"] >= 10


@pytest.mark.parametrize("dtype", ROUNDOFF)
@pytest.mark.parametrize("shape", [(5, 7), (1, 7), (4, 5, 1), (2, 1, 5, 7), (2, 4, 1, 7)])
def test_masks_broadcast(dtype, shape, calls):
    check(*qkv(dtype), torch.rand(shape) < 0.7)
    check(*qkv(dtype), torch.randn(shape, dtype=dtype), scale=-0.5)
    check(*qkv(dtype), torch.randn(shape))
    assert calls["attention"] == 3


def test_causal_is_top_left_and_heads_are_grouped(calls):
    q, k, v = qkv()
    check(q, k, v, is_causal=True)
    check(k, q, q, is_causal=True)
    check(q, k[:, :2], v[:, :2, :, :3], enable_gqa=True)
    assert calls["attention"] == 3


@pytest.mark.parametrize("transposed", [False, True])
def test_the_result_lies_as_pytorchs_does(transposed):
    q = torch.randn(2, 5, 4, 8).transpose(1, 2) if transposed else torch.randn(2, 4, 5, 8)
    assert ours(q, q, q).stride() == stock(q, q, q).stride()


def test_gradients_are_pytorchs():
    inputs = [*qkv(), torch.randn(5, 7)]
    for tensor in inputs:
        tensor.requires_grad_()
        assert torch.equal(
            *(torch.autograd.grad(f(*inputs).sum(), tensor)[0] for f in (ours, stock))
        )
        tensor.requires_grad_(False)


def nested(attend, q, k, v):
    x = torch.nested.nested_tensor([q[0], k[0]])
    return attend(x, x, x).unbind()[1]


def autocast(attend, *inputs):
    with torch.autocast("cpu", torch.bfloat16):
        return attend(*inputs)


def forward_gradient(attend, q, k, v):
    dual = torch.autograd.forward_ad
    with dual.dual_level(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return dual.unpack_dual(attend(dual.make_dual(q, q), k, v)).tangent


class Tagged(torch.Tensor):
    pass


ELSEWHERE = {
    "float64": lambda attend, *inputs: attend(*(x.double() for x in inputs)),
    "meta": lambda attend, *inputs: attend(*(x.to("meta") for x in inputs)),
    "subclass": lambda attend, q, k, v: attend(q, k.as_subclass(Tagged), v),
    "negated": lambda attend, q, k, v: attend(q, k, torch._neg_view(v)),
    "bias class": lambda attend, *inputs: attend(*inputs, causal_lower_right(5, 7)),
    "shared keys": lambda attend, q, k, v: attend(q, k[0], v[0]),
    "no keys": lambda attend, q, k, v: attend(q, k[:, :, :0], v[:, :, :0]),
    "wide": lambda attend, *inputs: attend(*(x.repeat(1, 1, 1, 129) for x in inputs)),
    "vmap": lambda attend, *inputs: torch.vmap(attend)(*inputs),
    "nested": nested,
    "autocast": autocast,
    "forward gradient": forward_gradient,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ELSEWHERE)
def test_what_has_no_kernel_goes_to_pytorch(case, calls):
    inputs = qkv()
    got, expected = (ELSEWHERE[case](attend, *inputs) for attend in (ours, stock))
    assert type(got) is type(expected)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert not calls


def test_bad_calls_get_pytorchs_errors():
    q, k, v = qkv()
    for args in [
        (q, k.half(), v),
        (q, k[:, :2], v[:, :2]),
        (q, k[..., :4], v),
        (q, k, v, torch.ones(5, 6, dtype=torch.bool)),
        (q, k, v, torch.ones(5, 7, dtype=torch.int32)),
    ]:
        with pytest.raises(RuntimeError):
            ours(*args)


def test_it_may_replace_pytorchs_function(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", ours)
    assert ours(*qkv(torch.float64)).dtype is torch.float64
