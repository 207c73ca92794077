"""Every architecture that can be built tiny is quantized, saved, and opened by both loaders."""

import re
from contextlib import suppress

import pytest
import torch
from torch.testing import assert_close

import halftile.torch as htt
from architectures import TRANSFORMERS, Unavailable, tiny_transformer, transformer_inputs
from checkpoints import FP8
from models import quantized_names

pytestmark = pytest.mark.filterwarnings("ignore")

# Each is one that transformers reads in a way of its own.
SAMPLE = {"dinov2", "gemma3", "llama4_text", "pixtral", "qianfan_ocr", "qwen4_text"}
assert set(TRANSFORMERS) >= SAMPLE
PARTS = re.compile(r"\.weight_(scale|shape)$")  # compressed-tensors keeps these beside the values


def values(model):
    return {
        name: weight.detach() + 0
        for name, weight in model.named_parameters()
        if not PARTS.search(name)
    }


@torch.no_grad()
def result(model, inputs):
    torch.manual_seed(0)
    return model(**inputs, return_dict=True)[0]


@pytest.mark.parametrize(
    "kind",
    [pytest.param(k, marks=() if k in SAMPLE else pytest.mark.exhaustive) for k in TRANSFORMERS],
)
@pytest.mark.parametrize("weights", [FP8, "int8"], ids=["fp8", "int8"])
def test_saving_loses_nothing(kind, weights, tmp_path):
    try:
        model = tiny_transformer(kind)
    except Unavailable as reason:
        pytest.skip(f"stock: {reason}")
    htt.accelerate(model, weights=weights).save_pretrained(tmp_path)
    ours = htt.from_pretrained(tmp_path, type(model))
    assert quantized_names(ours) == quantized_names(model)
    assert_close(values(ours), values(model), rtol=0, atol=0, equal_nan=True)

    ours.save_pretrained(tmp_path)  # now by the rules that opened it, and over its own files
    stock = type(model).from_pretrained(tmp_path)
    if unpack := getattr(stock, "ct_decompress_hook", None):  # which waits for the first call
        stock._forward_pre_hooks[unpack.id](stock, ())
    assert_close(values(stock), values(model), rtol=0, atol=0, equal_nan=True)
    if model.main_input_name == "input_ids":
        with suppress(Unavailable):
            inputs = transformer_inputs(stock)
            got, expected = result(ours, inputs), result(stock, inputs)
            assert_close(got, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
