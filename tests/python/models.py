"""Ways to copy and compare PyTorch models."""

import copy
import io

import torch
from torch import nn
from torch.testing import assert_close

import halftile.torch as htt
from halftile.torch.quantized.tensor import has_codes

CLOSE = dict(rtol=1e-4, atol=1e-4)
# `accelerate`'s arguments for each way to store a weight.
LOW_BIT = {
    "int8": dict(weights="int8"),
    "int4": dict(weights="int4", group_size=64),
    "int4 with zeros": dict(weights="int4", zero_point=True),
    "mxfp4": dict(weights="mxfp4"),
    "nvfp4": dict(weights="nvfp4"),
}
FORMS = {"fp8": dict(weights="float8_e4m3fn"), **LOW_BIT}


def mlp():
    return nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 5, bias=False))


def pair(model, **options):
    """An accelerated copy, and the model."""
    return htt.accelerate(copy.deepcopy(model), **options), model


def quantized_pair(model, weights="float8_e4m3fn", **options):
    """A quantized copy, and the model, which is given the copy's values."""
    ours, stock = pair(model, weights=weights, **options)
    with torch.no_grad():
        for rounded, weight in zip(ours.parameters(), stock.parameters(), strict=True):
            weight.copy_(rounded)
    return ours, stock


def quantized_names(model):
    return {name for name, weight in model.named_parameters() if has_codes(weight)}


def saved_and_loaded(thing, **options):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@torch.no_grad()
def assert_same_model(ours, stock, prompts):
    seen = prompts["attention_mask"].bool()
    assert_close(*(model(**prompts).logits[seen] for model in (ours, stock)), **CLOSE)


def frozen_pair(model, **options):
    """A frozen copy, and the model."""
    return htt.freeze(copy.deepcopy(model), **options), model.eval()


def programs(model):
    """Of a frozen model. There is none if its own Python has run."""
    return vars(model)["_halftile"].unit.programs


class Computes(nn.Module):
    """Its `forward` is `function(self, ...)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)
