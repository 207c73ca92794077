"""What a program can see of an accelerated model, besides speed and last bits, is stock's."""

import copy
import gc
import inspect
import itertools
import pickle
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations import sdpa_attention
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

import halftile.torch as htt
from models import CLOSE, mlp, pair

pytestmark = pytest.mark.filterwarnings("ignore")

# Each has a direct call, which passes its forward by.
LAYERS = {
    "linear": lambda: nn.Linear(8, 8),
    "transposed": lambda: Conv1D(8, 8),
    "convolution": lambda: nn.Conv2d(8, 8, 3),
    "norm": lambda: LlamaRMSNorm(8),
    "activation": transformers.activations.NewGELUActivation,
}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def patch_class(layer, patcher):
    stock = type(layer).forward
    patcher.setattr(type(layer), "forward", lambda self, x: stock(self, x) + 1)


def patch_instance(layer, patcher):
    stock = layer.forward
    layer.forward = lambda x: stock(x) + 1


def swap_class(layer, patcher):
    stock = type(layer)
    layer.__class__ = type("Own", (stock,), {"forward": lambda self, x: stock.forward(self, x) + 1})


def hook(layer, patcher):
    layer.register_forward_hook(lambda module, args, out: out + 1)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("change", [patch_class, patch_instance, swap_class, hook])
@pytest.mark.parametrize("kind", LAYERS)
@torch.no_grad()
def test_a_patch_is_kept(kind, change, first, monkeypatch):
    layer, x = LAYERS[kind](), torch.randn(2, 8, 4, 8)
    expected = layer(x) + 1
    if not first:
        htt.accelerate(layer)(x)
    change(layer, monkeypatch)
    assert_close((htt.accelerate(layer) if first else layer)(x), expected)


@pytest.mark.parametrize(
    ("kind", "home", "name"),
    [
        ("linear", functional, "linear"),
        ("transposed", torch, "addmm"),
        ("convolution", functional, "conv2d"),
        ("convolution", nn.Conv2d, "_conv_forward"),
    ],
)
@torch.no_grad()
def test_a_patched_function_is_called(kind, home, name, monkeypatch, calls):
    layer, x, stock = htt.accelerate(LAYERS[kind]()), torch.randn(2, 8, 4, 8), getattr(home, name)
    expected = layer(x) + 1
    monkeypatch.setattr(home, name, lambda *args: stock(*args) + 1)
    assert_close(layer(x), expected)
    assert calls.total() == 2


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("kind", "home", "name"),
    [("norm", torch, "rsqrt"), ("norm", torch.Tensor, "mean"), ("activation", torch, "tanh")],
)
@pytest.mark.parametrize("gain", [1, 2])
@torch.no_grad()
def test_a_function_in_a_formula_may_be_patched(kind, home, name, first, gain, monkeypatch):
    def patch(*args, **kwargs):
        seen.append(args[0].shape)
        return gain * function(*args, **kwargs)

    (ours, stock), x, seen = pair(LAYERS[kind]()), torch.randn(3, 8), []
    if not first:
        ours(x)
    function = getattr(home, name)
    monkeypatch.setattr(home, name, patch)
    for _ in range(2):
        assert_close(ours(x), stock(x))
    assert seen == seen[:1] * 4


# As if a library had written it: only those are given formulas.
LIBRARY_NORM = """
def epsilon():
    return 1e-6

class Base(torch.nn.Module):
    gain = 1.0

    def forward(self, x):
        x = x * torch.rsqrt(x.square().mean(self.axis, True) + (self.eps or epsilon()))
        return self.gain * x + getattr(self, "shift", 0)

class Norm(Base):
    def __init__(self, axis=-1):
        super().__init__()
        self.axis, self.eps, self.other = axis, None, 1e-6

    def forward(self, x):
        return super().forward(x)
"""


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("transformers_modules.norms")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    module.torch = torch
    exec(LIBRARY_NORM, vars(module))
    return module


LATER = {
    "parameter": lambda norm, _: setattr(norm, "shift", nn.Parameter(torch.ones(8))),
    "buffer": lambda norm, _: norm.register_buffer("shift", torch.ones(8)),
    "class attribute": lambda _, library: setattr(library.Base, "gain", 2.0),
    "base's method": lambda _, library: setattr(library.Base, "forward", lambda self, x: -x),
    "global function": lambda _, library: setattr(library, "epsilon", lambda: 1.0),
}


@pytest.mark.parametrize("change", LATER)
@torch.no_grad()
def test_what_a_formula_reads_may_change(library, change):
    norms, x = pair(library.Norm()), torch.randn(3, 8)
    before = norms[0](x)
    assert htt.report(norms[0]).replaced == {"": "norm"}
    for norm in norms:
        LATER[change](norm, library)
    assert not torch.allclose(norms[1](x), before)
    for _ in range(2):
        assert_close(*(norm(x) for norm in norms))


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("name", ["axis", "stride", "padding", "dilation", "groups"])
@torch.no_grad()
def test_a_float_does_not_pass_for_an_equal_integer(library, name, first):
    x = torch.randn(2, 8, 5 + first, 4 + len(name))  # a shape that no cache has seen
    good, stock = pair(library.Norm() if name == "axis" else nn.Conv2d(8, 8, 3))
    bad, value = copy.deepcopy(good), getattr(good, name)
    if not first:
        bad(x)
    setattr(bad, name, tuple(map(float, value)) if type(value) is tuple else float(value))
    for _ in range(2):
        with pytest.raises(TypeError, match=r"(mean|conv2d)\(\)"):
            bad(x)
        assert_close(good(x), stock(x))


@pytest.mark.parametrize("kind", ["linear", "transposed", "convolution", "norm"])
@torch.no_grad()
def test_an_attribute_that_hides_a_parameter(kind):
    layers, x = pair(LAYERS[kind]()), torch.randn(2, 8, 4, 8)
    for layer in layers:
        layer(x)
        vars(layer)["weight"] = -layer.weight
    assert_close(*(layer(x) for layer in layers))


@torch.no_grad()
def test_a_global_hook_sees_every_module():
    model, seen = htt.accelerate(mlp()), []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        model(torch.ones(12))
    assert seen == [*model, model]


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("norm", "variance_epsilon", 4.0),
        ("norm", "variance_epsilon", torch.arange(8.0)),
        ("norm", "weight", nn.Parameter(torch.randn(4, 8))),
        ("convolution", "stride", 2),
        ("convolution", "padding", (1, 2)),
        ("convolution", "padding_mode", "reflect"),
    ],
)
@torch.no_grad()
def test_an_attribute_that_is_set_later(kind, name, value):
    layers, x = pair(LAYERS[kind]()), torch.randn(2, 8, 4, 8)
    for layer in layers:
        layer(x)
        setattr(layer, name, value)
    for _ in range(2):
        assert_close(*(layer(x) for layer in layers))


@torch.no_grad()
def test_a_shallow_copy_is_a_module_of_its_own():
    layer, x = htt.accelerate(nn.Conv2d(2, 2, 1)), torch.ones(1, 2, 4, 4)
    other = copy.copy(layer)
    other.stride = 2, 2
    assert (layer(x).shape[-1], other(x).shape[-1]) == (4, 2)


@torch.no_grad()
def test_a_model_goes_with_its_last_reference():
    model = htt.accelerate(nn.Sequential(LlamaRMSNorm(12), mlp()))
    model(torch.ones(2, 12))
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def layouts(*shape):
    """Of each order of axes; with gaps; and with the second axis repeated."""
    for order in itertools.permutations(range(len(shape))):
        yield torch.empty_permuted(shape, order).normal_()
    yield torch.randn(*shape, 2)[..., 0]
    yield torch.randn(shape[0], 1, *shape[2:]).expand(shape)
    yield torch.randn(shape[0], *shape[2:], 2 * shape[1]).movedim(-1, 1)[:, ::2]


def assert_same_layout(got, expected):
    """An axis of one element has no stride to speak of."""
    assert_close(got, expected, **CLOSE)
    ours, stock = ([s for s, n in zip(t.stride(), t.shape) if n > 1] for t in (got, expected))
    assert ours == stock


@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((2, 3, 5, 4), (4, 3, 2, 2)),
        ((1, 1, 5, 4), (4, 1, 2, 2)),
        ((2, 3, 5, 4), (4, 3, 1, 1)),
        ((2, 3, 1, 1), (4, 3, 1, 1)),
        ((2, 3, 5, 4), (3, 1, 2, 2)),
        ((2, 3, 5), (4, 3, 2)),
        ((2, 3, 5), (4, 3, 1)),
        ((2, 1, 5), (4, 1, 1)),
        ((2, 3, 1), (4, 3, 1)),
    ],
)
def test_the_strides_of_a_convolution(x_shape, w_shape, calls):
    function = functional.conv2d if len(x_shape) == 4 else functional.conv1d
    ours, groups = htt.accelerate(Calls(function)), x_shape[1] // w_shape[1]
    cases = list(itertools.product(layouts(*x_shape), layouts(*w_shape)))
    for x, w in cases:
        assert_same_layout(*(f(x, w, None, 1, 1, 1, groups) for f in (ours, function)))
    assert calls["conv2d"] == len(cases)


@pytest.mark.parametrize("mask_shape", [None, (5, 5), (3, 5, 5), (2, 1, 5, 5)])
@pytest.mark.parametrize("value_size", [4, 6])
def test_the_strides_of_attention(mask_shape, value_size, calls):
    function, mask = functional.scaled_dot_product_attention, mask_shape and torch.randn(mask_shape)
    ours, v = htt.accelerate(Calls(function)), torch.randn(2, 3, 5, value_size)
    for q in layouts(2, 3, 5, 4):
        assert_same_layout(*(f(q, q, v, mask) for f in (ours, function)))
    assert calls["attention"] == 27


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (functional.linear, (6, 4)),
        (torch.matmul, (4, 6)),
        (torch.matmul, (2, 4, 6)),
        (lambda x, w: functional.gelu(x), (1,)),
        (lambda x, w: functional.rms_norm(x, (4,), w), (4,)),
    ],
)
def test_the_strides_of_other_operators(function, shape):
    ours, w = htt.accelerate(Calls(function)), torch.randn(shape)
    for x in layouts(2, 3, 4):
        assert_same_layout(ours(x, w), function(x, w))


@pytest.mark.parametrize("kind", [nn.Linear, nn.Conv1d, nn.Conv2d])
def test_a_result_without_gradients_may_be_added_to_with_them(kind):
    layer, term = kind(2, 2, 1), torch.zeros((), requires_grad=True)
    with torch.no_grad():
        result = htt.accelerate(layer)(torch.ones((2,) * layer.weight.ndim))
    assert result.add_(term).requires_grad


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval().requires_grad_(False)


@pytest.mark.parametrize(("home", "name"), [(functional, "layer_norm"), (torch, "relu_")])
def test_a_patch_stays_out_of_a_fused_layer(home, name, monkeypatch):
    layers, x = pair(encoder_layer()), torch.randn(2, 5, 8)
    monkeypatch.setattr(home, name, lambda x, *args: -x)
    assert_close(*(layer(x) for layer in layers), **CLOSE)


def test_errors_are_stocks_to_the_word():
    x, encoder = torch.ones(2, 4, 3, 3), encoder_layer()
    for function, *args in [
        (encoder, torch.ones(2, 5, 8).half()),
        (encoder, torch.ones(2, 5, 8), None, torch.zeros(1, 5)),
        (encoder, torch.ones(2, 5, 8), None, torch.zeros(2, 1)),
        (functional.linear, x, torch.ones(2, 4)),
        (functional.linear, x, torch.ones(2, 3), torch.ones(3)),
        (functional.conv2d, x, x[:, :3]),
        (functional.conv2d, x, x, torch.ones(3)),
        (functional.conv2d, x, x, None, 0),
        (functional.conv2d, x, x, None, 1, -1),
        (torch.bmm, x[0], x[0, :1]),
        (torch.mm, x[0, 0], x[0, 0].half()),
        (functional.scaled_dot_product_attention, x, x[:, :2], x[:, :2]),
    ]:
        with pytest.raises(RuntimeError) as stock:
            function(*args)
        with pytest.raises(RuntimeError) as ours:
            htt.accelerate(Calls(function))(*args)
        assert str(ours.value) == str(stock.value)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_nothing_outside_the_model_is_accelerated(error, calls):
    def fail():
        raise error

    model, x = htt.accelerate(mlp()), torch.randn(3, 12)
    model(x).sum().backward()
    with pytest.raises(error):
        htt.accelerate(Calls(fail))()
    calls.clear()
    mlp()(x).sum().backward()
    assert not calls


@torch.no_grad()
def test_threads_keep_their_own_ways(calls):
    barrier, x = threading.Barrier(3), torch.randn(4, 4)

    def meet_and_multiply():
        barrier.wait()
        result = x @ x
        barrier.wait()
        return result

    ours = htt.accelerate(Calls(meet_and_multiply))
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda call: call(), (ours, meet_and_multiply, ours)):
            assert_close(result, x @ x)
    assert calls == {"linear": 2}


def test_autograd_and_modes_see_pytorchs_operators():
    def observe(model):
        with FlopCounterMode(display=False) as counter:
            model(x)
        return counter.get_total_flops(), model(x).grad_fn.name()

    x = torch.randn(3, 12)
    assert len(set(map(observe, pair(mlp())))) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_a_function_inside_the_model(reentrant):
    def gradient(model):
        x = start.clone().requires_grad_()
        model(x).sum().backward()
        return x.grad

    def attend(x):
        return functional.scaled_dot_product_attention(x, x, functional.linear(x, x[0, 0]))

    start = torch.randn(1, 2, 4, 4)
    model = Calls(lambda x: checkpoint(attend, x, use_reentrant=reentrant))
    assert_close(*map(gradient, pair(model)), **CLOSE)


def test_gradients_of_attention_with_a_row_that_sees_nothing(calls):
    function, mask = functional.scaled_dot_product_attention, torch.ones(5, 5).tril(-1).bool()
    inputs = [torch.randn(2, 3, 5, 4, requires_grad=True) for _ in range(3)]
    outputs = [f(*inputs, mask).sin().sum() for f in (htt.accelerate(Calls(function)), function)]
    assert_close(*(torch.autograd.grad(out, inputs) for out in outputs), **CLOSE)
    assert calls["attention"] == 1


@torch.no_grad()
def test_control_flow_and_scripts():
    def branch(x):
        return torch.ops.higher_order.cond(x.sum() > 0, lambda x: x @ x, lambda x: -x, (x,))

    x = torch.rand(12, 12)
    assert_close(htt.accelerate(Calls(branch))(x), x @ x)
    ours, stock = pair(mlp())
    for converted in torch.jit._script.script(ours), torch.jit._trace.trace(ours, -x):
        assert_close(converted(x), stock(x))


def test_tools_that_match_a_class_find_it():
    model = htt.accelerate(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval())
    x = torch.randn(1, 3, 8, 8)
    assert_close(torch.ao.quantization.fuse_modules(model, ["0", "1"])(x), model(x))


@pytest.mark.parametrize("product", [torch.bmm, torch.matmul, lambda a, b: a[0] @ b[0]])
def test_fast_math_leaves_positions_exact(product):
    frequencies, positions = torch.rand(1, 256, 64), torch.rand(1, 64, 256) * 4096
    fast, default = (htt.accelerate(Calls(product), math=math) for math in ("fast", "default"))
    assert fast(frequencies, positions).equal(default(frequencies, positions))


@torch.no_grad()
def test_eager_attention_keeps_its_maps(tiny, prompts):
    def observe(model):
        seen = []
        attention = model.model.layers[0].self_attn
        attention.register_forward_hook(lambda module, args, out: seen.append(out[1]))
        model(**prompts)
        model.config.output_attentions = True
        return seen, model(**prompts).attentions

    model = tiny("llama")
    model.set_attn_implementation("eager")
    assert_close(*map(observe, pair(model)), **CLOSE)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("name", ["sdpa", "scaled_dot_product_attention"])
@torch.no_grad()
def test_a_programs_own_attention_is_called(tiny, prompts, monkeypatch, name, first):
    def own(*args, **kwargs):
        seen.append(name)
        return stock(*args, **kwargs)

    model, seen = tiny("llama"), []
    home = transformers.AttentionInterface._global_mapping if name == "sdpa" else vars(functional)
    if not first:
        htt.accelerate(model)(**prompts)
    stock = home[name]
    monkeypatch.setitem(home, name, own)
    (htt.accelerate(model) if first else model)(**prompts)
    assert len(seen) == 2


@torch.no_grad()
def test_a_patched_helper_of_attention_is_called(tiny, prompts, monkeypatch):
    models, stock = pair(tiny("llama")), sdpa_attention.repeat_kv
    monkeypatch.setattr(sdpa_attention, "repeat_kv", lambda *args: stock(*args).flip(1))
    assert_close(*(model(**prompts).logits for model in models), **CLOSE)


def test_the_attention_function_is_pickled_as_stocks(tiny):
    htt.accelerate(tiny("llama"))
    ours, stock = transformers.AttentionInterface()["sdpa"], sdpa_attention.sdpa_attention_forward
    assert (ours.__name__, inspect.signature(ours)) == (stock.__name__, inspect.signature(stock))
    for function in ours, stock:
        assert pickle.loads(pickle.dumps(function)) is stock


@torch.no_grad()
def test_a_window_applies_only_through_the_mask(tiny, prompts):
    """Stock's "sdpa" ignores the option, so a mask that allows all keys gives them all."""
    ids, everything = prompts["input_ids"][:1], torch.ones(1, 1, 9, 9, dtype=torch.bool)
    assert_close(*(m(ids, everything).logits for m in pair(tiny("mistral"))), **CLOSE)
    assert_close(*(m(ids, sliding_window=2).logits for m in pair(tiny("llama"))), **CLOSE)
