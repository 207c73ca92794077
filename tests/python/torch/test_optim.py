import copy
import re
import runpy

import pytest
import torch
from torch.testing import assert_close

import halftile.torch as htt
from models import saved_and_loaded
from processes import ROOT

RECIPES = [
    ("AdamW", {}),
    ("AdamW", dict(lr=torch.tensor(0.01), betas=(0.5, 0.9), eps=0.01, weight_decay=0.5)),
    ("AdamW", dict(amsgrad=True, maximize=True, betas=(0.9, 0.5), fused=True)),
    ("SGD", dict(lr=0.01)),
    ("SGD", dict(lr=0.01, momentum=0.9, dampening=0.5, weight_decay=0.1, maximize=True)),
    ("SGD", dict(lr=0.01, momentum=0.9, nesterov=True)),
]
recipes = pytest.mark.parametrize(("name", "options"), RECIPES)
narrow_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def parameters(dtype):
    generator = torch.Generator().manual_seed(0)
    image, vector = (torch.randn(shape, generator=generator) for shape in [(40, 5, 3, 3), (700,)])
    image = image.contiguous(memory_format=torch.channels_last)
    return [p.to(dtype).requires_grad_() for p in (image, vector, torch.tensor(1.0))]


def train(optimizer, steps, size=1.0):
    """The gradients depend on nothing but the step, and bfloat16 holds them."""
    found = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in found:
            p.grad = (size * torch.randn(p.shape, generator=generator)).bfloat16().to(p.dtype)
        optimizer.step()
    return torch.cat([p.detach().flatten() for p in found])


@recipes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wide_parameters_follow_pytorch(name, options, dtype, calls):
    ours = getattr(htt.optim, name)(parameters(dtype), **options)
    stock = getattr(torch.optim, name)(parameters(dtype), **options | dict(fused=None))
    assert_close(train(ours, range(5)), train(stock, range(5)))
    assert calls.total() == (15 if dtype is torch.float32 else 0)


@recipes
@narrow_types
def test_narrow_parameters_follow_pytorch_on_average(name, options, dtype):
    start = torch.ones(20_000)
    results = []
    for module, p in (htt.optim, start.to(dtype)), (torch.optim, start.double()):
        optimizer = getattr(module, name)([p], **options)
        for step in range(20):
            p.grad = torch.full_like(p, 2**-8 * (1 + step % 3))
            optimizer.step()
        results.append(p.double() - 1)
    moved, exact = results
    assert abs(moved.mean() - exact[0]) < 5 * moved.std() / len(moved) ** 0.5 + 1e-4 * abs(exact[0])
    assert abs(moved.mean() - exact[0]) < 0.1 * abs(exact[0])


@recipes
@narrow_types
def test_resuming_repeats_the_same_bits(name, options, dtype):
    def make(found, seed):
        return getattr(htt.optim, name)(
            [{"params": found[:2]}, {"params": found[2:]}], seed=seed, **options
        )

    first = make(found := parameters(dtype), seed=5)
    train(first, range(3), size=1e-3)  # float16 could not hold the squares
    resumed, copied = make(copy.deepcopy(found), seed=6), copy.deepcopy(first)
    resumed.load_state_dict(saved_and_loaded(first.state_dict()))
    expected = train(first, range(3, 6), size=1e-3)
    assert torch.equal(train(resumed, range(3, 6), size=1e-3), expected)
    assert torch.equal(train(copied, range(3, 6), size=1e-3), expected)
    kept = [t for state in resumed.state.values() for key, t in state.items() if key != "step"]
    assert all(t.dtype is torch.bfloat16 for t in kept)


def test_the_seed_alone_chooses_the_bits():
    def run(torch_seed, **options):
        torch.manual_seed(torch_seed)
        return train(htt.optim.AdamW(parameters(torch.bfloat16), **options), range(2))

    assert torch.equal(run(0), run(1))
    assert not torch.equal(run(0), run(0, seed=1))


def test_equal_tensors_get_different_bits():
    found = [torch.ones(4000, dtype=torch.bfloat16) for _ in range(3)]
    for p in found:
        p.grad = torch.ones_like(p)
    htt.optim.SGD([{"params": found[:2]}, {"params": found[2:]}], lr=2**-9).step()
    for other in found[1:]:
        assert 0.45 < (found[0] == other).float().mean() < 0.55


def codes(*values):
    return torch.tensor(values, dtype=torch.uint16).view(torch.bfloat16)


def test_a_stored_state_of_version_1_still_gives_the_same_bits():
    group = dict(lr=0.014, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, amsgrad=False)
    group |= dict(maximize=False, params=[0], halftile_version=1, seed=7, offset=2**32 - 10)
    state = dict(
        step=torch.tensor(3.0), exp_avg=codes(*[0x3E00] * 8), exp_avg_sq=codes(*[0x3C00] * 8)
    )
    p = codes(*[0x3F80] * 8)
    p.grad = codes(*[0x3F30] * 8)
    optimizer = htt.optim.AdamW([p])
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [group]})
    optimizer.step()
    saved = optimizer.state_dict()
    assert saved["param_groups"][0].items() >= (group | dict(offset=2**32 + 14)).items()
    got = p, saved["state"][0]["exp_avg"], saved["state"][0]["exp_avg_sq"]
    assert [t.view(torch.uint16).tolist() for t in got] == [
        [0x3F7E, 0x3F7E, 0x3F7E, 0x3F7F, 0x3F7F, 0x3F7E, 0x3F7F, 0x3F7F],
        [0x3E39, 0x3E39, 0x3E3A, 0x3E3A, 0x3E39, 0x3E3A, 0x3E3A, 0x3E39],
        [0x3C08, 0x3C08, 0x3C07, 0x3C07, 0x3C08, 0x3C08, 0x3C08, 0x3C08],
    ]
    assert saved["state"][0]["step"] == 4

    with pytest.raises(ValueError, match="has version 2"):
        optimizer.load_state_dict(saved | {"param_groups": [group | dict(halftile_version=2)]})


@recipes
def test_it_takes_over_from_pytorchs_optimizer(name, options):
    stock = getattr(torch.optim, name)(
        found := parameters(torch.float32), **options | dict(fused=None)
    )
    train(stock, range(3))
    ours = getattr(htt.optim, name)(copy.deepcopy(found))
    ours.load_state_dict(stock.state_dict())
    assert_close(train(ours, range(3, 5)), train(stock, range(3, 5)))


@pytest.mark.parametrize("fused", [None, True])
def test_closures_schedulers_and_loss_scaling(fused):
    def run(kind):
        model = torch.nn.ParameterDict(dict(used=torch.ones(3), unused=torch.ones(3)))
        optimizer = kind(model.parameters(), lr=0.1, momentum=0.5, fused=fused)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=10)
        scaler = torch.amp.GradScaler("cpu")
        for factor in 1, torch.inf, 1:
            optimizer.zero_grad()
            scaler.scale(factor * model.used.square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
        return optimizer.step(lambda: (model.used.sum().backward(), 7)[1]), model.state_dict()

    assert_close(run(htt.optim.SGD), run(torch.optim.SGD))


def test_a_sparse_gradient():
    p = torch.ones(3, dtype=torch.bfloat16)
    p.grad = torch.tensor([0, 1, 0], dtype=torch.bfloat16).to_sparse()
    htt.optim.SGD([p], lr=0.5).step()
    assert p.tolist() == [1, 0.5, 1]


def test_autograd_notices_a_step():
    p = torch.ones(3, requires_grad=True)
    p.grad, loss = torch.ones(3), p.square().sum()
    htt.optim.AdamW([p]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_what_cannot_be_rounded_stochastically_is_refused_before_any_step():
    found = [torch.ones(2, dtype=torch.bfloat16, device=device) for device in ("cpu", "meta")]
    for p in found:
        p.grad = torch.ones_like(p)
    with pytest.raises(TypeError, match="on meta"):
        htt.optim.SGD([{"params": [p]} for p in found], lr=0.5).step()
    assert found[0].tolist() == [1, 1]
    with pytest.raises(ValueError, match="differentiable"):
        htt.optim.AdamW(found, differentiable=True)
    with pytest.raises(ValueError, match="seed is -1"):
        htt.optim.AdamW(found, seed=-1)


def test_the_digits_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["digits.py", str(tmp_path / "losses.png")])
    runpy.run_path(str(ROOT / "examples/digits.py"), run_name="__main__")
    wide, nearest, stochastic = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert abs(stochastic - wide) < 0.05 * wide
    assert nearest > 2 * wide
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")
