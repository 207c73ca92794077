"""Weights that accelerate has quantized."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import halftile.torch as htt

FP8 = "float8_e4m3fn"


@pytest.fixture
def layer():
    """With partial blocks, whose scales differ."""
    layer = nn.Linear(200, 300)
    layer.weight.data[128:] *= 3
    layer.weight.data[:, 128:] *= 5
    return htt.accelerate(layer, weights=FP8)


def values(layer):
    state = layer.state_dict()
    scale = state["weight_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    return state["weight"].float() * scale[:300, :200]


def test_it_holds_one_byte_a_weight():
    layer = nn.Linear(256, 128, dtype=torch.bfloat16)
    before = layer.weight.detach().float()
    htt.accelerate(layer, weights=FP8)
    assert (layer.weight.dtype, layer.weight.requires_grad) == (torch.bfloat16, False)
    assert layer.weight.nbytes == 256 * 128 + 2 * 4
    assert layer.state_dict()["weight"].dtype is torch.float8_e4m3fn
    assert 0 < (layer.weight - before).norm() < 2**-5 * before.norm()


def test_results_and_gradients_are_those_of_its_values(layer, calls):
    x, grad = torch.randn(3, 200, requires_grad=True), torch.randn(3, 300)
    outs = layer(x), x.double() @ values(layer).double().T + layer.bias
    results = ([out, *torch.autograd.grad(out, [x, layer.bias], grad)] for out in outs)
    for got, exact in zip(*results):
        assert (got - exact).norm() < 1e-6 * exact.norm()
    assert calls["linear"] == 2


USES = {
    "sum": lambda w: w.sum(0),
    "rows": lambda w: w[100:290],
    "inside a block": lambda w: w[130:140, 5:7],
    "steps": lambda w: w[::3, -1],
    "nothing": lambda w: w[5:5],
    "element": lambda w: w[299][150],
    "reshape": lambda w: w.t().reshape(-1, 50)[7],
    "chunks": lambda w: torch.cat(w.chunk(3)[::-1], 1),
    "stack": lambda w: torch.stack([w[:50], w[150:200]], 1).transpose(0, 1)[1, 10:],
    "mixed": lambda w: torch.cat([w, torch.ones(1, 200)]),
    "product": lambda w: torch.ones(2, 3, 300) @ w,
    "linear": lambda w: nn.functional.linear(torch.ones(2, 200), w[50:], torch.ones(250)),
    "joined rows": lambda w: torch.ones(2, 200) @ torch.cat([w[200:], w[:70]]).t(),
    "joined columns": lambda w: torch.ones(2, 170) @ torch.cat([w[200:], w[:70]]),
    "lookup": lambda w: nn.functional.embedding(torch.tensor([7, 200]), w),
    "numpy": lambda w: torch.tensor(w.detach().double().numpy()),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES)
def test_code_that_reads_the_weight_sees_its_values(layer, use, mode):
    with mode():
        assert_close(USES[use](layer.weight) + 0, USES[use](values(layer)), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.mul_(2),
        lambda w: w.data.zero_(),
        lambda w: w[:3].copy_(torch.ones(200)),
        lambda w: w.view(-1)[::2].zero_(),
        lambda w: w.__setitem__(0, 1),
        lambda w: torch.add(w, 1, out=w),
        lambda w: torch._foreach_mul_([w], 2),
    ],
)
def test_a_write_is_refused_and_never_lost(layer, write):
    before = values(layer)
    with pytest.raises(RuntimeError, match="frozen in FP8"):
        write(layer.weight)
    assert torch.equal(values(layer), before)


@pytest.mark.parametrize(
    "replace",
    [
        lambda layer, new: layer.load_state_dict(new.state_dict()),
        lambda layer, new: layer.weight.data.copy_(new.weight),
        lambda layer, new: setattr(layer.weight, "data", new.weight),
    ],
)
@torch.no_grad()
def test_new_values_are_quantized(layer, replace):
    new, x = nn.Linear(200, 300), torch.randn(200)
    new.bias = layer.bias
    layer(x)
    replace(layer, new)
    assert torch.equal(layer(x), htt.accelerate(new, weights=FP8)(x))


def test_an_earlier_data_can_be_put_back(layer):
    x = torch.randn(200)
    expected, old = layer(x), layer.weight.data
    layer.weight.data = torch.zeros(300, 200)
    assert torch.equal(layer(x), layer.bias)
    layer.weight.data = old
    assert torch.equal(layer(x), expected)


def test_other_libraries_get_no_memory_to_write_to(layer):
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.numpy().fill(0)
    with pytest.raises(BufferError, match="dequantize"):
        torch.from_dlpack(layer.weight)


def test_it_moves_to_shared_memory(layer):
    x = torch.randn(200)
    expected = layer(x)
    assert not layer.weight.is_shared()
    layer.share_memory()
    assert layer.weight.is_shared()
    assert all(tensor.is_shared() for tensor in layer.state_dict().values())
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_dict_restores_the_same_bits(layer, assign):
    state = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    other, x = htt.accelerate(nn.Linear(200, 300), weights=FP8), torch.randn(200)
    other.load_state_dict(state, assign=assign)
    assert torch.equal(other(x), layer(x))


def test_codes_need_their_scales(layer):
    state = layer.state_dict()
    scale = state.pop("weight_scale_inv")
    with pytest.raises(RuntimeError, match="must come together"):
        layer.load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match=r"with scales \[2, 3\]"):
        layer.load_state_dict(state | {"weight_scale_inv": scale.T})


@torch.no_grad()
def test_changing_the_type_keeps_the_codes_and_scales(layer, calls):
    before, x = copy.deepcopy(layer), torch.randn(200)
    for dtype in torch.bfloat16, torch.float16, torch.float64, torch.float32:
        assert layer.to(dtype)(x.to(dtype)).dtype is dtype
        assert torch.equal(values(layer), values(before))
    assert calls["linear"] == 3
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x), before.bfloat16()(x.bfloat16()))
    assert layer.to("meta")(x.to("meta")).is_meta


def test_heads_and_tied_weights_stay(tiny):
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("a", "b", "c", "d", "lm_head")})
    model.b.weight = model.a.weight
    model.c.weight.data = model.a.weight.data
    kinds = htt.report(htt.accelerate(model, weights=FP8)).replaced
    assert [name for name, kind in kinds.items() if FP8 in kind] == ["d"]
    for tied in False, True:
        model = htt.accelerate(tiny("llama", tie_word_embeddings=tied), weights=FP8)
        kinds = htt.report(model).replaced
        assert [name for name, kind in kinds.items() if kind == "linear"] == ["lm_head"]
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
