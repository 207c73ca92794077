"""A frozen model's calls give what its Python would, whatever that does."""

import collections
import copy
import dataclasses
import functools
import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import einops
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import halftile as ht
import halftile.torch as htt
from models import CLOSE, Computes, frozen_pair, mlp, programs

SHAPES = (2, 3), (2, 4), (1, 1), (4, 4), (3, 9), (0, 2), (2, 3)
SETTINGS = {"factor": 2.0}


def with_layer(function, **parts):
    return Computes(function, layer=nn.Linear(4, 4), **parts)


def slice_written(m, x):
    y = m.layer(x)
    before = y.sum()
    y[:, 0] += 1
    y[..., 2:].copy_(x[..., :2])
    y[y > 0.5] = 7
    return y, before


def view_written(m, x):
    y = m.layer(x)
    y.view(-1).mul_(2)
    return y


def caught(m, x):
    try:
        return m.layer(x) + torch.ones(3, 1)
    except RuntimeError:
        return m.layer(x)


def data_set(m, x):
    x.data = x + 1
    return m.layer(x)


def written_by_halftile(m, x):
    y = m.layer(x)
    ht.rms_norm(y, out=y)
    return y


def written_copy(m, x):
    y = m.layer(x).transpose(0, 1)
    z = y.contiguous()
    z += 1
    return y + z


Pair = collections.namedtuple("Pair", "first second")
TRACED = {
    "branch on a size": lambda m, x: m.layer(x) if x.shape[1] > 3 else -x,
    "branch on a value": lambda m, x: m.layer(x) if (x[..., 0] > -1).all() else -x,
    "arithmetic on sizes": lambda m, x: m.layer(x)[:, : (x.size(1) + 1) // 2] / x.size(1) ** 0.5,
    "a number from a tensor": lambda m, x: m.layer(x)[:, : (x > 1).sum().item() % 3],
    "a shape from values": lambda m, x: m.layer(x[x[..., 0] > 0]),
    "squeeze": lambda m, x: m.layer(x).squeeze(),
    "broadcast": lambda m, x: m.layer(x) + x[:1, :1].expand(x.shape[0], -1, -1),
    "several results": lambda m, x: Pair(m.layer(x).max(-1), {"shape": x.shape, "x": x}),
    "chunks": lambda m, x: m.layer(x).chunk(3, 1),
    "formatted size": lambda m, x: m.layer(x) * len(f"{x.shape[1] * 3}"),
    "slice written": slice_written,
    "a loop over a size": lambda m, x: sum(m.layer(x[:, i]) for i in range(x.shape[1])),
}
UNTRACED = {
    "random": lambda m, x: m.layer(x) + torch.randn(4),
    "Python's random": lambda m, x: m.layer(x) + random.random(),
    "NumPy": lambda m, x: torch.from_numpy(m.layer(x).numpy() * 2),
    "strides": lambda m, x: m.layer(x) * x.stride(0),
    "view written": view_written,
    "threads": lambda m, x: ThreadPoolExecutor(1).submit(m.layer, x).result(),
    "NumPy's random": lambda m, x: m.layer(x) + np.random.rand(),
    "type": lambda m, x: m.layer(x) if type(x.shape[0]) is int else -x,
    "data set": data_set,
    "list written": lambda m, x: (torch._foreach_add_([x], 1), m.layer(x))[1],
    "written by halftile": written_by_halftile,
    "argument written": lambda m, x: m.layer(x.mul_(2)),
}


@pytest.mark.parametrize("name", TRACED | UNTRACED)
@torch.no_grad()
def test_any_python(name):
    ours, stock = frozen_pair(with_layer((TRACED | UNTRACED)[name]))
    for seed, shape in enumerate(SHAPES):
        results = []
        for model in ours, stock:
            torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
            x = torch.randn(*shape, 4)
            results.append((model(x), x, torch.rand(1)))
        assert type(results[0][0]) is type(results[1][0])
        assert_close(*results, **CLOSE)
    assert bool(programs(ours)) == (name in TRACED)
    assert ("" in htt.report(ours).left) == (name in UNTRACED)
    assert htt.report(ours).replaced["layer"].startswith("linear, packed")


def test_a_tensor_that_is_its_own_contiguous_copy_only_at_first():
    ours, stock = frozen_pair(with_layer(written_copy))
    for x in torch.ones(1, 3, 4), torch.ones(2, 3, 4):
        assert_close(ours(x), stock(x))


def test_an_error_that_the_model_catches():
    ours, stock = frozen_pair(with_layer(caught))
    for rows in 2, 3, 2:
        assert_close(ours(torch.ones(rows, 4)), stock(torch.ones(rows, 4)))


def test_numbers_and_tensors_as_arguments():
    def forward(m, a, b, axis):
        return (a if a is b else m.layer(a) - m.mean + b).flatten(axis).softmax(-1)

    ours, stock = frozen_pair(with_layer(forward, mean=nn.Buffer(torch.randn(2, 3, 4))))
    x, y = torch.randn(2, 2, 3, 4)
    assert_close(ours(ours.mean, y, 1), stock(stock.mean, y, 1))
    for arguments in (x, y, 1), (x, x, 1), (x, y, 2):
        assert_close(ours(*arguments), stock(*arguments))


def test_results_follow_the_layout_of_their_arguments():
    ours, stock = frozen_pair(with_layer(lambda m, x: (x.relu(), m.layer(x).t())))
    for x in torch.ones(1, 4), torch.ones(4, 3).t(), torch.ones(3, 4):
        assert_close(ours(x), stock(x), check_stride=True)


def test_a_shallow_copy_has_its_own_attributes():
    model, x = htt.freeze(with_layer(lambda m, x: m.layer(x) * m.gain, gain=1)), torch.ones(4)
    once, twin = model(x), copy.copy(model)
    twin.gain = 5
    assert_close(twin(x), 5 * once)


@pytest.mark.parametrize("place", ["list", "deque", "callback", "cache"])
def test_what_a_model_keeps(place):
    def build():
        kept = {"deque": collections.deque(), "list": [0] * 300}.get(place, [])
        cached = functools.cache(lambda m: m.layer(torch.ones(4)))

        def forward(m, x, callback):
            if place == "cache":
                return cached(m) + x
            (callback if place == "callback" else m.kept.append)(m.layer(x))
            return x

        torch.manual_seed(0)
        return with_layer(forward, kept=[] if place == "callback" else kept), kept

    seen = []
    for change in htt.freeze, nn.Module.eval:
        model, kept = build()
        change(model)
        seen.append(
            [model(torch.ones(4), lambda y, to=kept: to.append(y)) for _ in range(5)] + [*kept]
        )
    assert_close(*seen)


def test_a_model_with_a_lock_of_its_own():
    def forward(m, x):
        with m.lock:
            return m.layer(x)

    model = htt.freeze(with_layer(forward, lock=threading.Lock()))
    with ThreadPoolExecutor(4) as pool:
        assert_close(*pool.map(model, torch.ones(2, 4), timeout=60))
    assert "lock" in htt.report(model).left[""]


def test_a_branch_on_activations():
    ours, stock = frozen_pair(with_layer(lambda m, x: x if m.layer(x).sum() > 0 else -x))
    for x in torch.randn(20, 4):
        assert_close(ours(x), stock(x))


def test_new_sizes_need_no_new_trace_and_the_first_call_has_the_bits_of_the_rest():
    model, x = htt.freeze(mlp().bfloat16()), torch.randn(3, 5, 12).bfloat16()
    first, (program,) = model(x), programs(model)
    for batch, length in (1, 1), (7, 12), (2, 300):
        model(x.new_ones(batch, length, 12))
    assert programs(model) == (program,) and model(x).equal(first)


@pytest.mark.parametrize("name", ["arithmetic on sizes", "broadcast", "several results"])
def test_a_model_may_read_its_sizes(name):
    model = htt.freeze(with_layer(TRACED[name]))
    for batch in range(2, 6):
        model(torch.ones(batch, batch + 3, 4))
    assert len(programs(model)) == 1


def test_sizes_that_python_consumes_soon_stop_causing_traces():
    ours, stock = frozen_pair(with_layer(lambda m, x: m.layer(x) * len(range(x.shape[0]))))
    for rows in range(1, 60):
        assert_close(ours(torch.ones(rows, 4)), stock(torch.ones(rows, 4)))
    assert len(programs(ours)) <= 7


def test_side_effects_happen_once_and_on_real_values(capsys):
    seen, kept = [], []

    def count(m, x):
        m.calls += 1
        return m.layer(x)

    def keep(m, x):
        kept.append(m.layer(x))
        return x

    def show(m, x):
        print("called")
        return m.layer(x)

    parts = with_layer(count, calls=0), with_layer(keep), with_layer(show), nn.Linear(4, 4)
    ours, stock = frozen_pair(nn.Sequential(*parts))
    for model in ours, stock:
        model[3].register_forward_hook(lambda module, args, result: seen.append(result))
    for x in torch.randn(6, 2, 4):
        assert_close(ours(x), stock(x))
    assert ours[0].calls == 6 and len(kept) == len(seen) == 12
    assert_close(kept[::2] + seen[::2], kept[1::2] + seen[1::2])
    assert capsys.readouterr().out == "called\n" * 12


def test_changes_to_arguments():
    @dataclasses.dataclass
    class State:
        steps: int
        history: list

    def step(m, x, state, features):
        state.steps += x.shape[0]
        state.history.append(m.layer(x))
        features.update(result=state.history.pop(0) * state.steps)
        del features["used"]
        return features

    ours, stock = frozen_pair(with_layer(step))
    states = [State(0, [torch.ones(1, 4)]) for _ in "ab"]
    for rows in 2, 3, 1:
        x, features = torch.randn(rows, 4), [{"used": None} for _ in "ab"]
        for model, state, own in zip((ours, stock), states, features):
            assert model(x, state, own) is own
        assert_close(*features), assert_close(*map(vars, states))
    assert len(programs(ours)) == 1 and type(states[0].steps) is int


def scaled(m, x):
    gain = m.gain * m.options.get("gain", 9) * m.slots.gain * min(m.gains) * m.inherited
    return m.layer(x) * gain * m.config.gain * SETTINGS["factor"] + m.shift


@dataclasses.dataclass(slots=True)
class Slots:
    gain: int = 1


class Config:
    gain = 1


class Negated(nn.Linear):
    def forward(self, x):
        return -x


CHANGES = {
    "attribute": lambda m, patch: setattr(m, "gain", 3),
    "item": lambda m, patch: m.options.update(gain=5),
    "key": lambda m, patch: m.options.update(other=m.options.pop("gain")),
    "class as config": lambda m, patch: patch.setattr(Config, "gain", 2),
    "code": lambda m, patch: patch.setattr(scaled, "__code__", (lambda m, x: -x).__code__),
    "slot": lambda m, patch: setattr(m.slots, "gain", 2),
    "set": lambda m, patch: m.gains.symmetric_difference_update({1, 2}),
    "inherited": lambda m, patch: patch.setattr(nn.Module, "inherited", 4),
    "other class": lambda m, patch: setattr(m.layer, "__class__", Negated),
    "global": lambda m, patch: patch.setitem(SETTINGS, "factor", 7.0),
    "buffer written": lambda m, patch: m.shift.add_(1),
    "buffer replaced": lambda m, patch: setattr(m, "shift", torch.ones(4)),
    "module replaced": lambda m, patch: setattr(m, "layer", nn.Tanh()),
    "weight replaced": lambda m, patch: setattr(m.layer, "weight", nn.Parameter(torch.eye(4))),
    "hook": lambda m, patch: m.layer.register_forward_hook(lambda module, args, y: y + 1),
    "own hook": lambda m, patch: m.register_forward_pre_hook(lambda module, args: args[0] * 2),
    "forward": lambda m, patch: setattr(m.layer, "forward", torch.sin),
    "class": lambda m, patch: patch.setattr(nn.Linear, "forward", lambda self, x: x * 3),
}


@pytest.mark.parametrize("name", CHANGES)
def test_no_result_is_stale(name, monkeypatch):
    model = with_layer(scaled, gain=1, options={"gain": 1}, shift=nn.Buffer(torch.zeros(4)))
    model.slots, model.gains, model.config = Slots(), {1}, Config
    monkeypatch.setattr(nn.Module, "inherited", 1, raising=False)
    (ours, stock), x = frozen_pair(model), torch.randn(2, 4)
    before = ours(x)
    assert programs(ours)
    for each in ours, stock:
        CHANGES[name](each, monkeypatch)
    assert_close(ours(x), stock(x))
    assert not ours(x).equal(before)


def test_results_are_the_callers_own_and_have_pytorchs_layout():
    def forward(m, x):
        y = m.layer(x)
        return (
            y,
            y.clone(),
            x.clone(),
            m.start.clone(),
            torch.ones(3),
            m.layer.bias * 2,
            m.conv(y[None]),
        )

    (ours, stock), x = (
        frozen_pair(with_layer(forward, conv=nn.Conv1d(2, 3, 1), start=nn.Buffer(torch.ones(2)))),
        torch.ones(2, 4),
    )
    first = ours(x)
    for result in first:
        result += 1
    assert_close(ours(x), stock(torch.ones(2, 4)), check_stride=True)
    ours(-x)
    assert_close([result - 1 for result in first], stock(x))


def test_errors_are_pytorchs_and_cost_nothing_later():
    model = htt.freeze(nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 2)))
    for _ in range(8):
        with pytest.raises(IndexError, match="out of range"):
            model(torch.tensor([5]))
    model(torch.tensor([4]))
    with pytest.raises(IndexError, match="out of range"):
        model(torch.tensor([5]))
    assert len(programs(model)) == 1
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model[1](torch.ones(2, 3))


def test_modes():
    (ours, stock), x = frozen_pair(mlp()), torch.randn(3, 12)
    with torch.inference_mode():
        assert_close(ours(x), stock(x))
    assert not ours(x).is_inference()
    with torch.autocast("cpu"):
        assert_close(ours(x), stock(x), atol=0.02, rtol=0.02)
    with FlopCounterMode(display=False) as counter:
        ours(x)
    assert counter.get_total_flops() == 2 * 3 * (12 * 20 + 20 * 5)
    assert_close(torch.vmap(ours)(x), stock(x))
    assert_close(torch.compile(ours, backend="eager")(x), stock(x))
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(model(x).sum(), x) for model in (ours, stock)))


def test_skipped_modules_keep_their_bits_and_can_be_trained():
    (ours, stock), x = frozen_pair(mlp(), skip="0"), torch.randn(3, 12)
    with torch.no_grad():
        assert_close(ours(x), stock(x))
        assert ours[0](x).equal(stock[0](x))
    assert programs(ours[2]) and htt.report(ours).left["0"] == "it was skipped"
    ours, stock = frozen_pair(stock, skip="2")
    for model in ours, stock:
        model(x).sum().backward()
    assert_close(ours[2].weight.grad, stock[2].weight.grad)


def test_threads_share_a_model(tiny):
    ours, stock = frozen_pair(tiny("llama"))
    prompts = [torch.randint(3, 96, (1 + n % 3, 2 + n)) for n in range(12)]

    def generate(model):
        return lambda ids: model.generate(ids, max_new_tokens=5, do_sample=False).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(generate(ours), prompts)] == [*map(generate(stock), prompts)]


def test_a_model_and_its_arguments_are_freed():
    model, x = htt.freeze(mlp()), torch.ones(2, 12)
    model(x)
    references = weakref.ref(x), weakref.ref(model[0].weight)
    del x
    gc.collect()
    assert references[0]() is None
    del model
    gc.collect()
    assert references[1]() is None


@torch.no_grad()
def test_the_back_end_of_torch_compile(tiny, prompts):
    model = tiny("llama")
    compiled = torch.compile(model, backend="halftile")
    assert_close(compiled(**prompts).logits, model(**prompts).logits, **CLOSE)
    model.lm_head.weight.mul_(2)
    assert_close(compiled(**prompts).logits, model(**prompts).logits, **CLOSE)


def test_sizes_that_a_cache_keeps():
    @functools.cache
    def plan(rows):
        return rows * 2, rows / 4

    def forward(m, x):
        count, factor = plan(x.shape[0])
        y = m.layer(x).reshape(count, 2)[:count]
        return (y * factor + torch.arange(count)[:, None]).view((count, -1)) + torch.ones(count, 2)

    ours, stock = frozen_pair(with_layer(forward))
    for x in torch.randn(3, 5, 4):
        assert_close(ours(x), stock(x))


def test_a_global_with_an_attributes_name_is_not_watched(monkeypatch):
    model = htt.freeze(with_layer(lambda m, x: m.layer(x).mean(0)))
    seen = set()
    for rows in 2, 3, 4:
        monkeypatch.setitem(globals(), "mean", model(torch.ones(rows, 4)))
        seen.add(programs(model)[0].run)
    assert len(seen) == 1


def test_an_argument_that_cannot_be_traced_may_be_passed_on_but_not_read():
    passed, stock = frozen_pair(with_layer(lambda m, x, extra: (m.layer(x), extra)))
    read = htt.freeze(with_layer(lambda m, x, extra: x * len(extra)))
    for count in 1, 2, 3:
        x, extra = torch.ones(4), [np.ones(2)] * count
        assert passed(x, extra)[1] is extra and read(x, extra).equal(x * count)
        assert_close(passed(x, extra)[0], stock(x, extra)[0])
    assert len(programs(passed)) == 1 and not programs(read)


def test_einops_needs_one_program():
    def forward(m, x):
        return einops.rearrange(m.layer(x), "b n (h d) -> (b h) n d", h=2)

    ours, stock = frozen_pair(with_layer(forward))
    for length in range(2, 6):
        x = torch.randn(length + 1, length, 4)
        assert_close(ours(x), stock(x))
    assert len(programs(ours)) == 1


def test_what_the_garbage_collector_runs_is_no_part_of_a_call():
    model = htt.freeze(with_layer(lambda m, x: m.layer(x) * len([[] for _ in range(5000)])))
    gc.callbacks.append(lambda phase, _: print(phase))
    try:
        model(torch.ones(4))
    finally:
        gc.callbacks.pop()
    assert programs(model) and gc.isenabled()
