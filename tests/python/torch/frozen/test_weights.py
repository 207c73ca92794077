"""A frozen model's weights: held once, readable, and never changed."""

import copy
import gc

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import halftile.torch as htt
from halftile.torch.frozen.weights import FrozenWeight, Pack
from models import (
    CLOSE,
    FORMS,
    Computes,
    assert_same_model,
    frozen_pair,
    mlp,
    programs,
    quantized_pair,
    saved_and_loaded,
)
from processes import run_code

X = torch.ones(2, 12)


def is_packed(weight):
    return type(weight) is FrozenWeight and type(weight.store.held) is Pack


CHANGES = {
    "in place": lambda m: m[0].weight.mul_(2),
    "data": lambda m: m[0].bias.data.zero_(),
    "new data": lambda m: setattr(m[0].weight, "data", torch.ones(20, 12)),
    "a row": lambda m: m[0].weight.__setitem__(0, 1.0),
    "a view": lambda m: m[0].bias.view(4, 5)[0].add_(1),
    "out": lambda m: torch.neg(torch.ones(20), out=m[0].bias),
    "init": lambda m: nn.init.normal_(m[2].weight),
    "load": lambda m: m.load_state_dict(mlp().state_dict()),
    "state dict": lambda m: m.state_dict()["0.weight"].zero_(),
    "half": lambda m: m.half(),
    "requires_grad": lambda m: m.requires_grad_(),
    "train": lambda m: m.train()(X),
    "train a part": lambda m: (m[1].train(), m(X)),
}


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_refused(name, has_run):
    ours, stock = frozen_pair(mlp())
    if has_run:
        ours(X)
    with pytest.raises(RuntimeError, match="a frozen model"):
        CHANGES[name](ours)
    assert_close(ours.eval().to("cpu").float()(X), stock(X))


def test_an_earlier_optimizer_or_alias_cannot_change_it():
    model = mlp()
    weight, alias, expected = model[0].weight, model[0].bias.detach().numpy(), model(X).detach()
    htt.freeze(model)(X)
    with pytest.raises(RuntimeError, match="a frozen model"):
        weight.add_(1)
    with pytest.raises(ValueError, match="read-only"):
        model[0].bias.numpy()[:] = 0
    alias[:] = 9
    assert_close(model(X), expected)


def test_the_models_own_code_may_change_them():
    def forward(m, x):
        if x.sum() < 0:
            m.layer.weight.data.div_(2)
        return m.layer(x)

    ours, stock = frozen_pair(Computes(forward, layer=nn.Linear(12, 3)))
    for x in X, -X, X, -X, X:
        assert_close(ours(x), stock(x))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("form", [None, *FORMS])
def test_packed_weights_keep_their_values(tiny, prompts, kind, form):
    ours, stock = quantized_pair(tiny(kind), **FORMS.get(form, dict(weights=None)))
    htt.freeze(ours, math="default")
    assert_same_model(ours, stock, prompts)
    layers = {name: w for name, w in ours.named_parameters() if w.ndim == 2 and ".1." in name}
    assert layers and all(map(is_packed, layers.values()))
    for name, weight in stock.named_parameters():
        assert ours.get_parameter(name).equal(weight)
    for twin in copy.deepcopy(ours), saved_and_loaded(ours, weights_only=False):
        assert_same_model(twin, stock, prompts)
        assert programs(twin) and all(is_packed(twin.get_parameter(name)) for name in layers)
    assert all(map(is_packed, layers.values()))


@pytest.mark.parametrize("form", [None, "int4"])
def test_a_frozen_model_can_be_saved(tiny, prompts, form, tmp_path):
    ours, stock = quantized_pair(tiny("llama", tie_word_embeddings=True), weights=form)
    htt.freeze(ours, math="default")(**prompts)
    ours.save_pretrained(tmp_path)
    assert_same_model(htt.from_pretrained(tmp_path), stock, prompts)
    fresh = htt.accelerate(tiny("llama", tie_word_embeddings=True), weights=form)
    fresh.load_state_dict(saved_and_loaded(ours.state_dict()))
    assert_same_model(fresh, stock, prompts)
    assert_same_model(ours, stock, prompts)


@pytest.mark.parametrize("form", ["int8", "fp8"])
def test_tied_embeddings_are_read_from_the_heads_pack(tiny, prompts, form):
    ours, stock = quantized_pair(tiny("llama", tie_word_embeddings=True), head=True, **FORMS[form])
    htt.freeze(ours, math="default")
    for given in prompts, {name: tensor[:1] for name, tensor in prompts.items()}:
        assert_same_model(ours, stock, given)
    assert len(programs(ours)) == 2 and is_packed(ours.model.embed_tokens.weight)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        ours(torch.tensor([[96]]))


def test_a_joined_layer_can_be_called_or_hooked_by_itself(tiny, prompts):
    (ours, stock), x = frozen_pair(tiny("llama")), torch.randn(3, 64)
    assert_same_model(ours, stock, prompts)
    assert_close(*(model.model.layers[0].self_attn.k_proj(x) for model in (ours, stock)))
    assert_same_model(ours, stock, prompts)
    for model in ours, stock:
        model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda m, args, y: -y)
    assert_same_model(ours, stock, prompts)


def test_a_weight_that_is_also_read_is_not_packed():
    model = Computes(lambda m, x: m.layer(x) + m.layer.weight[:, 0], layer=nn.Linear(12, 3))
    ours, stock = frozen_pair(model)
    assert_close(ours(X), stock(X), **CLOSE)
    assert programs(ours) and not is_packed(ours.layer.weight)


@pytest.mark.parametrize(
    ("dtype", "weights", "math"),
    [
        (torch.float32, None, "default"),
        (torch.float16, None, "fast"),
        (torch.float32, "int4", "int8"),
    ],
)
def test_the_default_math(dtype, weights, math):
    layer, x = nn.Linear(256, 2048, dtype=dtype), torch.randn(64, 256, dtype=dtype)
    results = {
        each: htt.freeze(copy.deepcopy(layer), weights=weights, math=each)(x)
        for each in (None, math, "strict" if math != "default" else "fast")
    }
    assert [result.equal(results[None]) for result in results.values()] == [True, True, False]


def test_bad_arguments_change_nothing():
    model = mlp()
    for options in dict(math="quick"), dict(skip="9"), dict(skip_padding=1), dict(head=True):
        with pytest.raises((ValueError, TypeError), match="freeze: "):
            htt.freeze(model, **options)
    assert model.training and type(model[0].weight) is nn.Parameter


def test_memory_stays_near_the_weights_size(tmp_path):
    sizes = dict(hidden_size=1024, intermediate_size=4096, num_hidden_layers=8, vocab_size=64)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16()
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.fill_(0.01)
    model.save_pretrained(tmp_path)
    size = sum(weight.nbytes for weight in model.parameters())
    del model
    gc.collect()
    code = f"""
        import os, re, torch, transformers, halftile.torch as htt
        os.sync()  # pages that are yet to be written cannot be given back
        def memory(kind):
            return 1024 * int(re.search(kind + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
        def run(model):
            htt.freeze(model)(torch.ones(1, 8, dtype=torch.long))
        kind = transformers.LlamaForCausalLM
        small = transformers.LlamaConfig(vocab_size=8, hidden_size=64, num_hidden_layers=1)
        run(kind(small).bfloat16())
        before = memory("VmRSS")
        run(kind.from_pretrained({str(tmp_path)!r}))
        print(memory("VmHWM") - before)
    """
    assert 0.9 * size < int(run_code(code)) < (1.2 + 1 / 8) * size
