"""Whole models, copied, pickled and saved."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import halftile.torch as htt
from checkpoints import FAMILIES, write
from models import assert_same_model, mlp, saved_and_loaded


@pytest.mark.parametrize("weights", [None, "float8_e4m3fn", "int8", "int4"])
@torch.no_grad()
def test_copies_are_accelerated_and_independent(weights, calls):
    model, x = htt.accelerate(mlp(), weights=weights), torch.randn(12)
    expected, saved = model(x), saved_and_loaded(model, weights_only=False)
    copies = copy.deepcopy(model), saved, pickle.loads(pickle.dumps(model))
    model[2].weight.copy_(0)
    assert not model(x).any()
    for other in copies:
        assert torch.equal(other(x), expected)
        other.load_state_dict(model.state_dict())
        assert not other(x).any()
    assert calls["linear"] == 16


PICKLED = {
    "_attention_interface": "Attention",
    "_experts": "Experts",
    "_frozen": "Fp8Tensor frozen_parameter",
    "_layers": "CallsAttention Convolution EncoderLayer Linear MultiheadAttention "
    "TransposedLinear _new_layer",
    "_pointwise": "Gelu GeluTanh RmsNorm",
    "_save": "save_pretrained",
    "_state": "_split_weights gather_weights",
    "_storage": "Blocks Joined _from_bytes",
}


@pytest.mark.parametrize("module", PICKLED)
def test_the_names_in_saved_models_stay(module):
    for name in PICKLED[module].split():
        assert callable(pickle.loads(f"chalftile.torch.{module}\n{name}\n.".encode()))


@torch.no_grad()
def test_a_pickle_keeps_the_math():
    layer, x = nn.Linear(256, 256), torch.randn(256, 256)
    default = htt.accelerate(layer)(x)
    fast = htt.accelerate(layer, math="fast")(x)
    if fast.equal(default):
        pytest.skip("this instruction set has no int16 route")
    assert pickle.loads(pickle.dumps(layer))(x).equal(fast)


def test_a_pickle_of_a_checkpoints_experts(tiny, prompts, tmp_path):
    """They are stacks of several pieces, and their scales are FP8 too."""
    stock = write(tiny("mixtral"), tmp_path, FAMILIES["mxfp8"])
    assert_same_model(pickle.loads(pickle.dumps(htt.from_pretrained(tmp_path))), stock, prompts)


@torch.no_grad()
def test_a_model_that_the_first_release_saved(monkeypatch):
    model, x = htt.accelerate(mlp(), weights="float8_e4m3fn"), torch.randn(12)
    monkeypatch.delattr("halftile.torch.quantized.blocks.Blocks.__reduce__")
    assert torch.equal(saved_and_loaded(model, weights_only=False)(x), model(x))


@torch.no_grad()
def test_layers_that_the_first_release_saved(calls):
    stored = torch.load(Path(__file__).parent / "stored/layers.pt", weights_only=False)
    for model, x, expected in stored:
        assert_close(model(x)[0], expected)
        assert_close(copy.deepcopy(model)(x)[0], expected)
    assert calls == {"conv2d": 2, "attention": 2 * 2, "linear": 2 * (4 + 2 + 4)}
    (layers, *_), (gpt2, *_) = stored
    assert [type(layer) for layer in layers[:2]] == [nn.Conv1d, nn.TransformerEncoderLayer]
    assert len(gpt2(torch.arange(4)[None], output_attentions=True).attentions) == 1
