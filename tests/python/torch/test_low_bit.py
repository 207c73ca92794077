"""What integer and 4-bit weights have of their own. test_quantized.py has what all types share."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import halftile as ht
import halftile.torch as htt
from halftile.torch.quantized.groups import Groups
from models import CLOSE, LOW_BIT, assert_same_model, pair, quantized_names, quantized_pair

# The bits that a weight takes, and the most error on normal values.
COSTS = {
    "int8": (8.5, 0.007),
    "int4": (4.25, 0.11),
    "int4 with zeros": (4.75, 0.09),
    "mxfp4": (4.25, 0.125),
    "nvfp4": (4.5, 0.1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", LOW_BIT)
def test_size_and_error(form, dtype):
    layer, (bits, error) = nn.Linear(256, 128, dtype=dtype), COSTS[form]
    before = layer.weight.data.normal_(0, 0.02).float()
    weight = htt.accelerate(layer, **LOW_BIT[form]).weight
    assert 0 <= weight.nbytes - 256 * 128 * bits / 8 <= 4
    assert error / 2 < (weight - before).norm() / before.norm() < error


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss", "granitemoe"])
@pytest.mark.parametrize("form", LOW_BIT)
@torch.no_grad()
def test_a_model_runs_on_its_codes(tiny, prompts, monkeypatch, kind, form):
    ours, stock = quantized_pair(tiny(kind, num_hidden_layers=1), **LOW_BIT[form])
    assert quantized_names(ours) == quantized_names(pair(stock, weights="float8_e4m3fn")[0])
    monkeypatch.setattr(ht._elementwise, "cast", None)
    assert_same_model(ours, stock, prompts)


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize(
    ("columns", "group_size", "groups"), [(200, 128, 2), (33, None, 2), (7, 64, 1), (201, -1, 1)]
)
def test_the_last_group_may_be_short(weights, columns, group_size, groups):
    ours, stock = quantized_pair(nn.Linear(columns, 5), weights, group_size=group_size)
    assert ours.state_dict()["weight_scale_inv"].shape == (5, groups)
    x = torch.randn(3, columns, requires_grad=True)
    results = ([out := f(x), *torch.autograd.grad(out.square().sum(), x)] for f in (ours, stock))
    assert_close(*results)


def test_a_layer_that_fp4_does_not_fit_is_left_and_reported():
    model = htt.accelerate(nn.Sequential(nn.Linear(48, 64), nn.Linear(64, 3)), weights="mxfp4")
    for each in model, pickle.loads(pickle.dumps(model)), htt.accelerate(model, math="fast"):
        assert htt.report(each).replaced == {
            "0": "linear, not mxfp4, whose groups of 32 do not divide its 48 inputs",
            "1": "linear, mxfp4",
        }
    htt.accelerate(model, weights="int8", skip="1")
    assert htt.report(model).replaced["0"] == "linear, int8"


def test_a_gradient_decodes_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr("halftile.torch.ops.low_bit.SLAB", 64 * 7)
    (ours, stock), x = quantized_pair(nn.Linear(64, 30), "nvfp4"), torch.randn(2, 3, 64)
    shapes, cast = [], ht.cast
    monkeypatch.setattr(ht._elementwise, "cast", lambda w, t: shapes.append(w.shape) or cast(w, t))
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(f(x).square().sum(), x) for f in (ours, stock)))
    assert shapes == [(7, 64)] * 4 + [(2, 64)]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(torch.inf, None), (torch.nan, None), (-1e38, torch.bfloat16), (65504, torch.float16)],
)
@pytest.mark.parametrize("form", LOW_BIT)
def test_a_weight_that_is_out_of_range_is_refused(form, value, dtype):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)).to(dtype)
    model[1].weight.data[3, 4] = value
    with pytest.raises(ValueError, match=r"1\.weight holds a NaN, an infinity or a value near"):
        htt.accelerate(model, **LOW_BIT[form])
    assert not quantized_names(model)


@pytest.mark.parametrize("form", LOW_BIT)
def test_a_weight_of_zeros(form):
    layer = nn.Linear(64, 3)
    layer.weight.data.zero_()
    assert htt.accelerate(layer, **LOW_BIT[form])(torch.ones(64)).equal(layer.bias)


@pytest.mark.parametrize("more", [dict(group_size=16), dict(zero_point=True)])
def test_it_is_not_quantized_again_in_a_finer_form(more):
    layer = htt.accelerate(nn.Linear(64, 3), weights="int4")
    htt.accelerate(layer, weights="int4", group_size=32)
    with pytest.raises(ValueError, match="int4 already, and rounding it again to another form"):
        htt.accelerate(layer, weights="int4", **more)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(weight_scale_inv=None), "must come together"),
        (dict(weight_groups=None), "comes without weight_groups"),
        (dict(weight_groups=torch.tensor([9, 1, 64, 32])), "this release does not know"),
        (dict(weight_groups=torch.tensor([1.0, 1, 64, 32])), "cast only floating-point"),
        (dict(weight_scale_inv=torch.ones(3, 3)), "not a whole int4 weight"),
        (dict(weight_codes=torch.ones(3, 32)), "not a whole int4 weight"),
    ],
)
def test_a_faulty_state_dict(change, words):
    layer = htt.accelerate(nn.Linear(64, 3), weights="int4")
    state = {key: t for key, t in (layer.state_dict() | change).items() if t is not None}
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict(state)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss"])
@pytest.mark.parametrize("form", ["int4 with zeros", "nvfp4"])
def test_the_state_of_weights_that_have_their_inputs_first(tiny, prompts, kind, form):
    saved, ours = (
        htt.accelerate(tiny(kind, tie_word_embeddings=False), **LOW_BIT[form]) for _ in range(2)
    )
    ours.load_state_dict(safetensors.torch.load(safetensors.torch.save(saved.state_dict())))
    assert_same_model(ours, saved, prompts)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("head", [True, "int8", "float8_e4m3fn"])
@torch.no_grad()
def test_tied_embeddings_are_held_once(tiny, prompts, kind, head):
    ours, stock = quantized_pair(tiny(kind, tie_word_embeddings=True), "int4", head=head)
    kinds, name = set(htt.report(ours).replaced.values()), "int4" if head is True else head
    assert kinds >= {f"embedding, {name}", f"linear, {name}", "linear, int4"}
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours).double()
    for model in ours, *copies:
        model.float().load_state_dict(ours.state_dict())
        assert model.lm_head.weight is model.get_input_embeddings().weight
        assert model.lm_head.weight.nbytes < 1.1 * 96 * 64
        assert_same_model(model, stock, prompts)


@torch.no_grad()
def test_embeddings_decode_only_their_rows(tiny, monkeypatch):
    model = htt.accelerate(tiny("llama", tie_word_embeddings=True), weights="nvfp4", head=True)
    shapes, values = [], Groups.values
    monkeypatch.setattr(Groups, "values", lambda w: shapes.append(w.shape) or values(w))
    model(torch.tensor([[5, 7, 5]]))
    assert shapes == [(3, 64)]
    for token in -1, 96:
        with pytest.raises(IndexError):
            model(torch.tensor([[token]]))


@torch.no_grad()
def test_a_model_with_tied_embeddings_compiles_and_grows(tiny, prompts):
    model = tiny("llama", tie_word_embeddings=True, num_hidden_layers=1)
    (ours, stock), ids = quantized_pair(model, "int8", head=True), prompts["input_ids"]
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_close(compiled(ids).logits, stock(ids).logits, **CLOSE)
    for model in ours, stock:
        torch.manual_seed(0)
        model.resize_token_embeddings(100, mean_resizing=False)
    assert_same_model(ours, stock, prompts)


def test_only_the_head_and_what_is_tied_to_it_is_added(tiny):
    model = htt.accelerate(tiny("llama", tie_word_embeddings=False), weights="int8", head=True)
    assert quantized_names(model) & {"lm_head.weight", "model.embed_tokens.weight"} == {
        "lm_head.weight"
    }
    model = tiny("llama", tie_word_embeddings=True)
    htt.accelerate(model, weights="int8", head=True, skip="embed_tokens")
    assert type(model.lm_head.weight) is nn.Parameter


@torch.no_grad()
def test_embeddings_that_an_encoder_and_a_decoder_share(tmp_path):
    sizes = dict(vocab_size=96, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    (ours, stock), ids = quantized_pair(model, "int8", head=True), torch.arange(8)[None]
    ours.save_pretrained(tmp_path)
    for model in ours, htt.from_pretrained(tmp_path, type(ours)):
        assert "shared.weight" in quantized_names(model)
        assert model.lm_head.weight is model.encoder.embed_tokens.weight
        assert_close(*(m(ids, decoder_input_ids=ids).logits for m in (model, stock)), **CLOSE)
