import copy
import re
import runpy
import sys

import pytest
import torch
from torch.testing import assert_close

import halftile.torch as htt
from models import saved_and_loaded
from processes import ROOT, run_python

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
@pytest.mark.parametrize("seed", [None, 5])
def test_resuming_repeats_the_same_bits(name, options, dtype, seed):
    def make(found, seed):
        return getattr(htt.optim, name)(
            [{"params": found[:2]}, {"params": found[2:]}], seed=seed, **options
        )

    first = make(found := parameters(dtype), seed)
    train(first, range(3), size=1e-3)  # float16 could not hold the squares
    resumed, copied = make(copy.deepcopy(found), seed=6), copy.deepcopy(first)
    resumed.load_state_dict(saved_and_loaded(first.state_dict()))
    expected = train(first, range(3, 6), size=1e-3)
    assert torch.equal(train(resumed, range(3, 6), size=1e-3), expected)
    assert torch.equal(train(copied, range(3, 6), size=1e-3), expected)
    kept = [t for state in resumed.state.values() for key, t in state.items() if key != "step"]
    assert all(t.dtype is torch.bfloat16 for t in kept)


def test_the_bits_do_not_follow_pytorchs_generator():
    def run(torch_seed, **options):
        torch.manual_seed(torch_seed)
        return train(htt.optim.AdamW(parameters(torch.bfloat16), **options), range(2))

    assert torch.equal(run(0), run(1))
    assert torch.equal(run(0, seed=1), run(1, seed=1))
    assert not torch.equal(run(0, seed=0), run(0, seed=1))


@pytest.mark.parametrize(("size", "copies"), [(20_000, False), (20_000, True), (1, False)])
def test_each_new_optimizer_has_new_noise(size, copies):
    """As in federated averaging. With the same noise in every round, 94% would never move."""
    p, rounds, chance = torch.full((size,), 1.5, dtype=torch.bfloat16), 400, 1 / 16
    for _ in range(rounds):
        p = p.clone() if copies else p
        p.grad = torch.ones_like(p)
        htt.optim.SGD([p], lr=chance * 2**-7).step()
    moves = (1.5 - p.double()) * 2**7
    deviation = (rounds * chance * (1 - chance)) ** 0.5
    assert abs(moves.mean() - rounds * chance) < 4 * deviation / size**0.5
    assert size == 1 or abs(moves.std() - deviation) < 0.03 * deviation


def test_a_stepped_parameter_can_still_be_swapped():
    """As `Module.to` does with FSDP2's parameters, and on request with all."""
    p = torch.ones(4, dtype=torch.bfloat16)
    p.grad = torch.ones_like(p)
    htt.optim.SGD([p]).step()
    torch.utils.swap_tensors(p, torch.zeros(2))
    assert p.tolist() == [0, 0]


def test_ranks_agree_on_what_they_share_whatever_else_they_do():
    def run(rank):
        torch.manual_seed(rank)
        own, shared = torch.randn(100, dtype=torch.bfloat16), parameters(torch.bfloat16)[1]
        start = shared.detach().clone()
        for _ in range(rank):  # a search for the learning rate, on gradients of its own
            train(htt.optim.AdamW([shared]), [99])
            shared.data.copy_(start)
        for _ in range(3):
            train(htt.optim.AdamW([own, shared]), range(2))
        return shared

    assert torch.equal(run(0), run(1))


def test_a_parameter_that_joins_in_later_resumes_too():
    first = htt.optim.SGD(found := parameters(torch.bfloat16), lr=0.01)
    found[1].grad = torch.ones_like(found[1])
    first.step()
    resumed = htt.optim.SGD(copy.deepcopy(found))
    resumed.load_state_dict(saved_and_loaded(first.state_dict()))
    assert torch.equal(train(first, range(2)), train(resumed, range(2)))


OTHER_VALUES = {
    "AdamW": dict(lr=0.3, betas=(0.1, 0.2), eps=0.5, weight_decay=0, amsgrad=True, maximize=True)
    | dict(decoupled_weight_decay=False),
    "SGD": dict(lr=0.3, momentum=0, dampening=0.5, weight_decay=0, nesterov=True, maximize=True),
}
USUAL = {"AdamW": dict(betas=(0.9, 0.5)), "SGD": dict(momentum=0.5)}


@pytest.mark.parametrize("name", OTHER_VALUES)
def test_every_option_of_a_group_is_honoured(name):
    def make(module, found, changes):
        groups = [{"params": found, **changes}]
        return getattr(module, name)(groups, lr=0.1, weight_decay=0.5, **USUAL[name])

    usual = make(torch.optim, parameters(torch.float32), {})
    choose_no_value = {"foreach", "fused", "capturable", "differentiable"}
    assert usual.defaults.keys() - choose_no_value == OTHER_VALUES[name].keys()
    unchanged = train(usual, range(4))
    for changes in *({key: value} for key, value in OTHER_VALUES[name].items()), OTHER_VALUES[name]:
        expected = train(make(torch.optim, parameters(torch.float32), changes), range(4))
        assert not torch.allclose(expected, unchanged), changes
        first = make(htt.optim, found := parameters(torch.float32), changes)
        train(first, range(2))
        resumed = make(htt.optim, found, {})
        resumed.load_state_dict(copy.deepcopy(first).state_dict())
        assert_close(train(resumed, range(2, 4)), expected)


def test_coupled_decay_opposes_a_maximized_gradient():
    def run(module):
        group = dict(params=parameters(torch.float32), decoupled_weight_decay=False)
        return train(module.AdamW([group], lr=0.1, weight_decay=0.5, maximize=True), range(3))

    assert_close(run(htt.optim), run(torch.optim))


def test_adams_state_is_read_as_pytorchs_adamw_reads_it():
    optimizer = htt.optim.AdamW(found := parameters(torch.float32))
    optimizer.load_state_dict(torch.optim.Adam(found).state_dict())
    assert optimizer.param_groups[0]["decoupled_weight_decay"]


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


def sparse_gradient(p, step, axes):
    """A few rows, each of them many times, or none at all."""
    generator, count = torch.Generator().manual_seed(step), 3 * (step % 4)
    indices = torch.stack([torch.randint(n, [count], generator=generator) for n in p.shape[:axes]])
    values = torch.randn(12 * count, *p.shape[axes:], generator=generator).div(4).to(p.dtype)
    return torch.sparse_coo_tensor(indices.repeat(1, 12), values, p.shape, check_invariants=True)


def table(dtype):
    return (
        torch.randn(3, 37, 200, generator=torch.Generator().manual_seed(0))
        .to(dtype)
        .permute(2, 0, 1)
    )


def train_sparsely(optimizer, steps, axes=1, convert=lambda gradient: gradient):
    (p,) = optimizer.param_groups[0]["params"]
    for step in steps:
        p.grad = convert(sparse_gradient(p, step, axes))
        optimizer.step()
    return p


@recipes
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_sparse_gradients_step_as_their_values_do(name, options, axes):
    ours = getattr(htt.optim, name)([table(torch.float32)], **options)
    stock = getattr(torch.optim, name)([table(torch.float32)], **options | dict(fused=None))
    expected = train_sparsely(stock, range(1, 14), axes, torch.Tensor.to_dense)
    assert_close(train_sparsely(ours, range(1, 14), axes), expected)


@narrow_types
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_sparse_step_has_the_bits_of_a_dense_one(dtype, axes):
    sparse, dense = (htt.optim.SGD([table(dtype)], lr=0.1, seed=3) for _ in range(2))
    expected = train_sparsely(dense, range(6), axes, torch.Tensor.to_dense)
    assert torch.equal(train_sparsely(sparse, range(6), axes), expected)
    assert sparse.state_dict() == dense.state_dict()


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_a_sparse_step_touches_only_its_rows(momentum, tmp_path):
    """The table is a file of 64 GB with no contents."""
    p = torch.from_file(str(tmp_path / "table"), True, 2**35, dtype=torch.bfloat16).view(-1, 8)
    (tmp_path / "table").unlink()
    optimizer = htt.optim.SGD([p], lr=0.5, momentum=momentum, seed=0)
    for row in 5, 2**32 - 1:
        ones = torch.ones(1, 8, dtype=p.dtype)
        p.grad = torch.sparse_coo_tensor([[row]], ones, p.shape, check_invariants=True)
        optimizer.step()
    assert p[[4, 5, -1]].tolist() == [[0] * 8, [-0.5 - momentum / 2] * 8, [-0.5] * 8]


@narrow_types
@pytest.mark.filterwarnings("ignore:Validating sparse tensor")
def test_a_sparse_velocity_resumes_and_turns_dense(dtype):
    first = htt.optim.SGD([table(dtype)], lr=1e-3, momentum=0.9)
    p = train_sparsely(first, range(3))
    resumed = htt.optim.SGD([p.clone()])
    resumed.load_state_dict(saved_and_loaded(first.state_dict()))
    assert first.state[p]["momentum_buffer"].is_sparse
    assert torch.equal(train_sparsely(resumed, range(3, 14)), train_sparsely(first, range(3, 14)))
    assert not first.state[p]["momentum_buffer"].is_sparse


def test_it_takes_over_pytorchs_sparse_velocity():
    stock = torch.optim.SGD([table(torch.float32)], lr=0.1, momentum=0.9)
    ours = htt.optim.SGD([train_sparsely(stock, [1]).clone()])
    ours.load_state_dict(stock.state_dict())
    assert_close(train_sparsely(ours, range(3, 6)), train_sparsely(stock, range(3, 6)))


@pytest.mark.parametrize("row", [-1, 3])
def test_a_row_outside_the_parameter_is_refused(row):
    p = torch.ones(3, 2)
    p.grad = torch.sparse_coo_tensor([[0, row]], torch.ones(2, 2), p.shape, check_invariants=False)
    with pytest.raises(ValueError, match="indices do not fit"):
        htt.optim.SGD([p]).step()
    assert (p == 1).all()


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")
def test_ddp_and_fsdp2(tmp_path):
    run_python(str(ROOT / "tests/python/torch/ranks.py"), str(tmp_path))


def test_a_compiled_step_is_the_same_step():
    plain, compiled = (htt.optim.AdamW(parameters(torch.bfloat16)) for _ in range(2))
    step = compiled.step
    compiled.step = torch.compile(lambda: step(), backend="eager")
    assert torch.equal(train(compiled, range(2)), train(plain, range(2)))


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
    with pytest.raises(ValueError, match="differentiable"):
        htt.optim.SGD([{"params": found, "differentiable": True}])
    with pytest.raises(ValueError, match="seed is -1"):
        htt.optim.AdamW(found, seed=-1)


def test_the_digits_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["digits.py", str(tmp_path / "losses.png")])
    runpy.run_path(str(ROOT / "examples/digits.py"), run_name="__main__")
    wide, nearest, stochastic = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert abs(stochastic - wide) < 0.05 * wide
    assert nearest > 2 * wide
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")
