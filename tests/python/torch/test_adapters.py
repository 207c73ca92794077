"""PEFT's adapters on quantized models."""

import peft
import pytest
import torch
from torch.testing import assert_close

import halftile.torch as htt
from checkpoints import FAMILIES, FP8, as_in_a_checkpoint, assert_still_fp8, fp8_elements, write
from models import CLOSE, assert_same_model, quantized_pair


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def gradients(model, prompts):
    ids = prompts["input_ids"][:1]
    model(ids, labels=ids).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("adapter_first", [False, True])
def test_an_adapter_trains_on_frozen_weights(tiny, prompts, adapter_first):
    model = tiny("llama")
    models = quantized_pair(with_lora(model) if adapter_first else model)
    ours, stock = models if adapter_first else map(with_lora, models)
    kinds = htt.report(ours).replaced
    assert kinds["base_model.model.model.layers.0.mlp.up_proj.base_layer"].endswith("e4m3fn")
    expected = gradients(stock, prompts)
    assert len(expected) == 8
    assert_close(gradients(ours, prompts), expected, **CLOSE)


@pytest.mark.parametrize(
    ("folder", "subfolder"), [("base", ""), ("adapter", ""), ("run", "checkpoint-2")]
)
def test_a_saved_adapter_opens_on_its_fp8_base(tiny, prompts, tmp_path, folder, subfolder):
    stock = with_lora(write(tiny("llama"), tmp_path / "base", FAMILIES["fbgemm"]))
    with_lora(htt.from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / folder / subfolder)
    ours = htt.from_pretrained(tmp_path / folder, subfolder=subfolder)
    assert_same_model(ours, stock, prompts)
    assert_still_fp8(ours, tmp_path / "base")


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("codes_under_weight", [False, True])
def test_a_state_dict_with_quantized_adapters_still_loads(
    tiny, prompts, monkeypatch, codes_under_weight, assign
):
    with monkeypatch.context() as first_release:
        first_release.setattr("halftile.torch._accelerate._adapters", lambda model: set())
        saved = htt.accelerate(with_lora(tiny("llama")), weights=FP8)
    state = as_in_a_checkpoint(saved.state_dict()) if codes_under_weight else saved.state_dict()
    assert fp8_elements({key: tensor for key, tensor in state.items() if "lora" in key})
    ours = htt.accelerate(with_lora(tiny("llama")), weights=FP8)
    ours.load_state_dict(state, assign=assign)
    assert_same_model(ours, saved, prompts)
    assert len(gradients(ours, prompts)) == 8


def test_a_saved_adapter_opens_on_its_unquantized_base(tiny, prompts, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    with_lora(htt.from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / "adapter")
    expected = with_lora(htt.from_pretrained(tmp_path / "base", weights=FP8))
    assert_same_model(htt.from_pretrained(tmp_path / "adapter", weights=FP8), expected, prompts)
