"""A write to a quantized weight gives what it would give to a plain one."""

import copy
import pickle
import socket

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import halftile.torch as htt
from checkpoints import FAMILIES, FP8, fp8_elements, write
from models import assert_same_model, mlp, quantized_pair
from processes import run_python

TYPES = [torch.float32, torch.bfloat16, torch.float16]


def layers(dtype=torch.float32, weights=FP8):
    return quantized_pair(nn.Linear(200, 140, dtype=dtype), weights)


def is_fp8(model):
    return fp8_elements(model.state_dict()) > 0


def through_an_earlier_view(w):
    rows, steps = w[:5], w.view(-1)[::3]
    w.data.add_(1)
    rows.mul_(3)
    steps.sub_(rows.sum())


def add_to_data(w):
    w.data += 1e-3


WRITES = {
    "scaled": lambda w: w.mul_(3),
    "scaled to subnormals": lambda w: w.mul_(2.0**-140),
    "rows scaled": lambda w: w[:128].mul_(2),
    "zeroed": lambda w: w.data.zero_(),
    "copied to": lambda w: w.data.copy_(w * 1.01),
    "rows copied to": lambda w: w[:3].copy_(torch.ones(200)),
    "rows from rows": lambda w: w[:3].copy_(w[130:133]),
    "a column": lambda w: w.t()[7].fill_(2),
    "steps": lambda w: w.view(-1)[::2].zero_(),
    "a diagonal": lambda w: w.diagonal(3).add_(1),
    "a row of the transpose": lambda w: w[3:].transpose(-2, -1)[7].fill_(2),
    "a chunk": lambda w: w.chunk(2, 1)[1].neg_(),
    "indexed": lambda w: w.__setitem__(([0, 9], [4, 4]), 1),
    "out": lambda w: torch.add(w, 1, out=w),
    "foreach": lambda w: torch._foreach_mul_([w], 3),
    "a product": lambda w: w.addmm_(torch.ones(140, 1).to(w), torch.ones(1, 200).to(w), alpha=1e-3),
    "data added to": add_to_data,
    "data replaced": lambda w: setattr(w, "data", w + 1e-3),
    "data transposed": lambda w: setattr(w, "data", (w.t() * 3).t()),
    "an earlier view": through_an_earlier_view,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", TYPES[:2])
@pytest.mark.parametrize("weights", [FP8, "int4"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_never_rounded(name, weights, dtype, mode):
    (ours, stock), x = layers(dtype, weights), torch.randn(2, 200, dtype=dtype, requires_grad=True)
    weight = ours.weight
    ours(x)
    with mode():
        WRITES[name](ours.weight)
    with torch.no_grad():
        WRITES[name](stock.weight)
    assert ours.weight is weight
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    results = ([out := layer(x), *torch.autograd.grad(out.sum(), x)] for layer in (ours, stock))
    for got, expected in zip(*results):
        assert (got - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm()


KEEPS = {
    "own values": lambda w: w.detach().copy_(w.dequantize()),
    "own values in float64": lambda w: w.copy_(w.dequantize().double()),
    "own values as data": lambda w: setattr(w, "data", w.dequantize()),
    "own rows": lambda w: w[5:9].copy_(w.dequantize()[5:9]),
    "own values, flat": lambda w: w.view(-1).copy_(w.flatten() + 0),
    "itself": lambda w: w.copy_(w),
    "zero added": lambda w: w.data.add_(0),
    "to a clone": lambda w: w.clone().zero_(),
    "to a contiguous copy": lambda w: w.t().contiguous().zero_(),
    "to a reshaped copy": lambda w: w[:, :8].reshape(-1).zero_(),
    "to a concatenation": lambda w: torch.cat([w, w]).mul_(2),
    "to a conversion": lambda w: w.double().mul_(2),
}


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("weights", [FP8, "int8"])
@pytest.mark.parametrize("name", KEEPS)
def test_a_write_that_changes_nothing_keeps_the_codes(name, weights, dtype):
    ours, _ = layers(dtype, weights)
    before = safetensors.torch.save(ours.state_dict())
    KEEPS[name](ours.weight)
    assert safetensors.torch.save(ours.state_dict()) == before


@pytest.mark.parametrize("name", ["oblong blocks", "ue8m0", "mxfp8", "fbgemm"])
def test_a_checkpoints_codes_outlive_their_own_values(tiny, tmp_path, name):
    stock = write(tiny("mixtral", num_hidden_layers=1), tmp_path, FAMILIES[name])
    ours = htt.from_pretrained(tmp_path, dtype=torch.bfloat16)
    before = {key: t.float() for key, t in ours.state_dict().items()}
    ours.load_state_dict(stock.state_dict())
    for weight in ours.parameters():
        weight.detach().copy_(weight.detach() + 0)
    assert_close({key: t.float() for key, t in ours.state_dict().items()}, before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer, dtype: layer.type(dtype),
        lambda layer, dtype: [setattr(p, "data", p.data.to(dtype)) for p in layer.parameters()],
        lambda layer, dtype: [setattr(p, "data", (p + 0).to(dtype)) for p in layer.parameters()],
        lambda layer, dtype: layer.load_state_dict(
            copy.deepcopy(layer).to(dtype).state_dict(), assign=True
        ),
    ],
)
@torch.no_grad()
def test_a_change_of_type_is_followed(change, dtype):
    (ours, _), x = layers(), torch.randn(200, dtype=dtype)
    expected = copy.deepcopy(ours).to(dtype)(x)
    change(ours, dtype)
    assert ours.weight.dtype is dtype and is_fp8(ours)
    assert torch.equal(ours(x), expected)


@torch.no_grad()
def test_a_change_of_shape_is_followed():
    (ours, stock), x = layers(), torch.randn(200)
    for layer in ours, stock:
        layer.weight.data, layer.bias.data = layer.weight.data[3:50], layer.bias.data[3:50]
    assert ours.weight.shape == (47, 200) and is_fp8(ours)
    assert_close(ours(x), stock(x))
    with pytest.raises(RuntimeError, match="cannot reshape a quantized weight in place"):
        ours.weight.t_()


@torch.no_grad()
def test_pruning():
    (ours, stock), x = layers(), torch.randn(200)
    for layer in ours, stock:
        prune.remove(prune.l1_unstructured(layer, "weight", 0.3), "weight")
    assert_close(ours(x), stock(x))


@pytest.fixture
def widened():
    """A model of which one weight has been written to, and a plain one with the same values."""
    models = quantized_pair(mlp())
    for model in models:
        model[0].weight.data.add_(1e-3)
    return models


@pytest.mark.parametrize(
    "use",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.cpu().double().float().share_memory(),
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    ],
)
@torch.no_grad()
def test_a_widened_weight_serves_as_a_plain_one(widened, use):
    (ours, stock), x = widened, torch.randn(12)
    assert_close(use(ours)(x), stock(x))


@pytest.mark.parametrize("weights", [FP8, "int4"])
@torch.no_grad()
def test_a_compiled_model_sees_a_write(weights):
    torch.compiler.reset()
    (ours, stock), x = layers(weights=weights), torch.randn(200)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for change in lambda w: w, lambda w: w.mul_(2), lambda w: w.add_(1):
        change(ours.weight.data), change(stock.weight.data)
        assert_close(compiled(x), stock(x))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, htt.optim.AdamW])
def test_a_widened_weight_trains(widened, kind):
    x = torch.randn(3, 12)
    for model in widened:
        optimizer = kind(model[0].requires_grad_().parameters(), lr=0.1)
        for _ in range(2):
            model(x).square().sum().backward()
            optimizer.step()
    assert_close(*(model[0].weight + 0 for model in widened))


def test_a_widened_weight_is_quantized_again_on_request(widened):
    ours, stock = (htt.accelerate(model, weights=FP8) for model in widened)
    assert htt.report(ours).replaced["0"] == "linear, float8_e4m3fn"
    assert ours[0].weight.equal(stock[0].weight)


def test_the_state_of_a_partly_widened_model_loads_exactly(widened):
    (ours, stock), fresh = widened, htt.accelerate(mlp(), weights=FP8)
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(ours.state_dict())))
    assert all(a.equal(b) for a, b in zip(fresh.parameters(), stock.parameters()))


def test_widened_experts_take_their_codes_back(tiny, prompts, tmp_path):
    stock = write(tiny("mixtral", num_hidden_layers=1), tmp_path, FAMILIES["blocks"])
    ours, changed = htt.from_pretrained(tmp_path), copy.deepcopy(stock)
    state = ours.state_dict()
    for model in ours, changed:
        model.model.layers[0].mlp.experts.gate_up_proj.data[1] *= 1.5
    assert_same_model(ours, changed, prompts)
    ours.load_state_dict(state)
    assert_same_model(ours, stock, prompts)
    assert fp8_elements(ours.state_dict()) == fp8_elements(state)


RANKS = """
import os, sys, torch, torch.distributed as dist, halftile.torch as htt
from torch import nn

def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(200, 140), nn.Linear(140, 3)).bfloat16()
    return htt.accelerate(model, weights="float8_e4m3fn")

rank = int(os.fork() == 0)
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
ours, first, x = build(0), build(0), torch.ones(200).bfloat16()
parallel = nn.parallel.DistributedDataParallel(ours)
assert ours.state_dict()["0.weight_codes"].equal(first.state_dict()["0.weight_codes"])
assert parallel(x).equal(first(x))
parallel(x).sum().mul(rank).backward()
assert ours[1].bias.grad.eq(0.5).all()

differing = build(rank)
nn.parallel.DistributedDataParallel(differing)
assert differing[0].weight.equal(first[0].weight)

asking = build(0)[0].requires_grad_()
dist.broadcast(asking.weight, 0)
assert asking.state_dict()["weight_codes"].equal(first[0].state_dict()["weight_codes"])

summed = build(rank)[0].weight
dist.all_reduce(summed.data)
assert summed.equal(first[0].weight + build(1)[0].weight)
dist.destroy_process_group()
sys.exit(0 if rank else os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_data_parallel_ranks(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    run_python("-c", RANKS, tmp_path / "meeting", GLOO_SOCKET_IFNAME=loopback)
