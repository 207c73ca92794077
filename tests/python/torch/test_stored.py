"""Files that the released code wrote (see stored/write.py) open whole."""

from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import halftile.torch as htt
from checkpoints import FAMILIES, FP8, fp8_elements, write
from models import CLOSE

STORED = Path(__file__).parent / "stored"
IDS = torch.arange(16)[None]


def load(name):
    return torch.load(STORED / f"{name}.pt", weights_only=False)


def plain_mlp():
    return nn.Sequential(nn.Linear(130, 3), nn.Tanh(), nn.Linear(3, 2))


@torch.no_grad()
def assert_whole(model, name):
    values = load("values")[name]
    assert_close({key: p + 0 for key, p in model.named_parameters()}, values, rtol=0, atol=0)
    assert fp8_elements(model.state_dict())
    stock = plain_mlp() if name == "mlp" else type(model)(model.config)
    stock.load_state_dict(values)
    x = torch.randn(1, 130) if name == "mlp" else IDS
    assert_close(model(x)[0], stock(x)[0], **CLOSE)


@pytest.mark.parametrize("name", ["mlp", "mixtral"])
def test_a_pickled_model(name):
    model = load(name)
    assert_whole(model, name)
    model.load_state_dict({key: t * 0 for key, t in load("values")[name].items()})
    model.load_state_dict(load(f"{name}_state"))
    assert_whole(model, name)


def test_a_pickled_model_saves_a_checkpoint(tmp_path):
    load("mixtral").save_pretrained(tmp_path)
    assert_whole(htt.from_pretrained(tmp_path), "mixtral")


def test_pickled_views_of_a_weight():
    weight = load("values")["mlp"]["0.weight"]
    for view, expected in zip(load("views"), (weight, weight[1:, 100:], weight.view(-1)[::2])):
        assert view.equal(expected)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict(assign):
    model = htt.accelerate(plain_mlp(), weights=FP8)
    model.load_state_dict(load("mlp_state"), assign=assign)
    assert_whole(model, "mlp")


def test_a_state_dict_of_a_checkpoints_experts(tmp_path):
    config = load("mixtral").config
    write(transformers.MixtralForCausalLM(config), tmp_path, FAMILIES["mxfp8"])
    model = htt.from_pretrained(tmp_path)
    model.load_state_dict(load("mixtral_state"))
    assert_whole(model, "mixtral")


def test_a_checkpoint():
    assert_whole(htt.from_pretrained(STORED / "llama"), "llama")
