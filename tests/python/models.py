"""Ways to copy and compare PyTorch models."""

import copy
import io

import torch
from torch import nn
from torch.testing import assert_close

import halftile.torch as htt

CLOSE = dict(rtol=1e-4, atol=1e-4)


def mlp():
    return nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 5, bias=False))


def pair(model, **options):
    """An accelerated copy, and the model."""
    return htt.accelerate(copy.deepcopy(model), **options), model


def quantized_pair(model):
    """A quantized copy, and the model, which is given the copy's values."""
    ours, stock = pair(model, weights="float8_e4m3fn")
    with torch.no_grad():
        for rounded, weight in zip(ours.parameters(), stock.parameters(), strict=True):
            weight.copy_(rounded)
    return ours, stock


def saved_and_loaded(thing, **options):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@torch.no_grad()
def assert_same_model(ours, stock, prompts):
    seen = prompts["attention_mask"].bool()
    assert_close(*(model(**prompts).logits[seen] for model in (ours, stock)), **CLOSE)
