"""PEFT's adapters on quantized models."""

import copy

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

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


@pytest.mark.parametrize("weights", ["float8_e4m3fn", "int4"])
@pytest.mark.parametrize("adapter_first", [False, True])
def test_an_adapter_trains_on_frozen_weights(tiny, prompts, adapter_first, weights):
    model = tiny("llama")
    models = quantized_pair(with_lora(model) if adapter_first else model, weights)
    ours, stock = models if adapter_first else map(with_lora, models)
    kinds = htt.report(ours).replaced
    assert kinds["base_model.model.model.layers.0.mlp.up_proj.base_layer"].endswith(weights)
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
        first_release.setattr("halftile.torch.quantized.quantize.adapter_modules", lambda _: set())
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


def adapter(kind, **options):
    return kind, dict(target_modules=["q_proj", "down_proj"]) | options


# Every kind that PEFT can merge into a linear layer, and the variants that merge in other ways.
KINDS = """ADAMSS BOFT DEFT DELORA FOURIERFT FROD GLORA GRALORA HIRA HRA IA3 LOHA LOKR LORA MISS OFT
OSF PACA PEANUT PSOFT PVERA RANDLORA ROAD SHIRA SUPERTUNING TINYLORA UNILORA VERA WAVEFT"""
ADAPTERS = {kind.lower(): adapter(kind) for kind in KINDS.split()} | {
    "adalora": adapter("ADALORA", total_step=9),
    "beft": adapter("BEFT", target_modules=["q_proj"]),
    "c3a": adapter("C3A", block_size=16),
    "vblora": adapter("VBLORA", vector_length=16),
    "dora": adapter("LORA", use_dora=True),
    "pissa": adapter("LORA", init_lora_weights="pissa"),
    "olora": adapter("LORA", init_lora_weights="olora"),
}


@torch.no_grad()
def adapt(model, kind, options):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.get_peft_config(dict(peft_type=kind, **options))).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn(parameter.shape) * 0.01)
    return model


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("name", ADAPTERS)
def test_merging_gives_what_it_gives_on_plain_weights(tiny, prompts, name, safe):
    models = quantized_pair(tiny("llama", num_hidden_layers=1, attention_bias=True))
    ours, stock = (adapt(model, *ADAPTERS[name]) for model in models)
    assert_same_model(ours, stock, prompts)
    if name != "osf":  # which cannot be undone
        for step in "merge_adapter", "unmerge_adapter":
            for model in ours, stock:
                getattr(model, step)()
            assert_same_model(ours, stock, prompts)
    ours, stock = (model.merge_and_unload(safe_merge=safe) for model in (ours, stock))
    assert_same_model(ours, stock, prompts)
    assert "model.layers.0.mlp.up_proj.weight_codes" in ours.state_dict()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", dict(target_modules="all-linear")),
        ("llama", dict(target_modules=["v_proj"], use_dora=True)),
        ("gpt2", dict(target_modules=["c_attn"], fan_in_fan_out=True)),
        ("mixtral", dict(target_modules=[], target_parameters=["experts.gate_up_proj"])),
    ],
)
@pytest.mark.parametrize("weights", [FP8, "int4"])
def test_a_merged_model_is_saved_whole(tiny, prompts, tmp_path, kind, options, weights):
    model, stock = quantized_pair(tiny(kind), weights)
    model.save_pretrained(tmp_path)
    ours, stock = (adapt(m, "LORA", options) for m in (htt.from_pretrained(tmp_path), stock))
    assert_same_model(ours, stock, prompts)
    ours.merge_and_unload().save_pretrained(tmp_path)
    for open_model in AutoModelForCausalLM.from_pretrained, htt.from_pretrained:
        assert_same_model(open_model(tmp_path), stock, prompts)


def test_an_adapter_that_transformers_holds_is_saved_by_itself(tiny, prompts, tmp_path):
    write(tiny("mixtral"), tmp_path / "base", FAMILIES["blocks"])
    ours = htt.from_pretrained(tmp_path / "base")
    ours.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    ours.save_pretrained(tmp_path / "adapter")
    assert_same_model(htt.from_pretrained(tmp_path / "adapter"), ours, prompts)


WHOLE_LAYERS = {
    "lora": ("LORA", dict(target_modules=["q_proj"], modules_to_save=["down_proj"])),
    "ln_tuning": ("LN_TUNING", dict(target_modules=["down_proj"])),
}


@pytest.mark.parametrize("name", WHOLE_LAYERS)
def test_an_adapters_copy_of_a_layer_trains_and_opens_again(tiny, prompts, tmp_path, name):
    base, stock = quantized_pair(tiny("llama"))
    base.save_pretrained(tmp_path / "base")
    ours, stock = (
        adapt(model, *WHOLE_LAYERS[name])
        for model in (htt.from_pretrained(tmp_path / "base"), stock)
    )
    for model in ours, stock:
        gradients(model, prompts)
        torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert_same_model(ours, stock, prompts)
    assert_still_fp8(ours, tmp_path / "base")

    ours.save_pretrained(tmp_path / "adapter")
    assert_same_model(htt.from_pretrained(tmp_path / "adapter"), stock, prompts)
    again = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_same_model(again.merge_and_unload(), stock, prompts)


def test_a_second_adapters_copy_of_a_layer_is_plain(tiny):
    model = copy.deepcopy(adapt(tiny("llama"), *WHOLE_LAYERS["lora"]))
    htt.accelerate(model, weights=FP8).add_adapter("second", model.peft_config["default"])
    layer = model.get_base_model().model.layers[0].mlp.down_proj
    assert fp8_elements(layer.original_module.state_dict())
    assert not fp8_elements(layer.modules_to_save.state_dict())
