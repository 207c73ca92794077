"""from_pretrained and save_pretrained."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import halftile.torch as htt
from checkpoints import (
    FAMILIES,
    FP8,
    Q_PROJ,
    as_pickle,
    assert_still_fp8,
    is_in_a_layer,
    set_scheme,
    write,
)
from models import CLOSE, assert_same_model
from processes import run_python


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_opens_and_saves_again(tiny, prompts, tmp_path, name):
    stock = write(tiny("llama", tie_word_embeddings=True), tmp_path, FAMILIES[name])
    ours = htt.from_pretrained(tmp_path)
    assert_same_model(ours, stock, prompts)
    assert_still_fp8(ours, tmp_path)
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    ours.save_pretrained(tmp_path / "again")
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / "again"), stock, prompts)


@pytest.mark.parametrize("name", ["blocks", "tensor"])
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "deepseek_v3"])
def test_sharded_mixtures_of_experts(tiny, prompts, tmp_path, kind, name):
    stock = write(tiny(kind), tmp_path, FAMILIES[name], shards=3)
    ours = htt.from_pretrained(tmp_path)
    assert_same_model(ours, stock, prompts)
    assert_still_fp8(ours, tmp_path)

    other = copy.deepcopy(ours).half().float()
    other.load_state_dict({key: torch.zeros_like(t) for key, t in stock.state_dict().items()})
    other.load_state_dict(ours.state_dict())
    other.save_pretrained(tmp_path / "again")
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / "again"), stock, prompts)


@pytest.mark.parametrize("tied", [False, True])
def test_fp8_that_no_product_reads_is_expanded(tiny, prompts, tmp_path, tied):
    """Here the embeddings and the routers."""
    model = tiny("mixtral", tie_word_embeddings=tied)
    stock = write(model, tmp_path, FAMILIES["fbgemm"], chosen=lambda key: True)
    ours = htt.from_pretrained(tmp_path)
    assert_same_model(ours, stock, prompts)
    assert type(ours.model.embed_tokens.weight) is torch.nn.Parameter
    assert (ours.lm_head.weight is ours.model.embed_tokens.weight) == tied
    assert htt.report(ours).replaced["lm_head"] == ("linear" if tied else "linear, float8_e4m3fn")


def test_experts_in_the_state_dict_of_the_first_release(tiny, prompts, tmp_path):
    stock = write(tiny("mixtral"), tmp_path, FAMILIES["blocks"])
    ours = htt.from_pretrained(tmp_path)
    state = {
        key.removesuffix("_codes"): tensor.clone()
        for key, tensor in ours.state_dict().items()
        if tensor.numel() and not key.endswith(("_block", "_joins"))
    }
    assert state["model.layers.0.mlp.experts.down_proj.3"].dtype is FP8
    with pytest.raises(RuntimeError, match=r"size mismatch for .*experts\.down_proj"):
        copy.deepcopy(stock).load_state_dict(ours.state_dict(), strict=False)
    ours.load_state_dict({key: torch.zeros_like(t) for key, t in stock.state_dict().items()})
    ours.load_state_dict(state)
    assert_same_model(ours, stock, prompts)


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8A16"])
def test_checkpoints_of_the_compressed_tensors_package(tiny, prompts, tmp_path, preset):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model = tiny("llama", hidden_size=128, intermediate_size=256, head_dim=64, num_hidden_layers=1)
    stock = copy.deepcopy(model)
    groups = {preset: ["re:.*mlp.*_proj"], "FP8_DYNAMIC" if preset == "FP8" else "FP8": ["Linear"]}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            args, (rows, columns) = layer.quantization_scheme.weights, layer.weight.shape
            down, across = torch.atleast_2d(layer.weight_scale).shape
            blocks = layer.weight.data.view(down, rows // down, across, columns // across)
            scale, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
            layer.weight_scale.data = scale.view_as(layer.weight_scale)
            values = quantization.fake_quantize(layer.weight, layer.weight_scale, None, args)
            stock.get_submodule(name).weight.data = values
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    ours = htt.from_pretrained(tmp_path)
    assert_same_model(ours, stock, prompts)
    assert_still_fp8(ours, tmp_path)


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
@pytest.mark.parametrize("stacked", [False, True])
def test_checkpoints_of_transformers_quantizer(tiny, prompts, tmp_path, scale_format, stacked):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 32), scale_fmt=scale_format)
    quantizer = SimpleNamespace(quantization_config=config)
    tiny("mixtral").save_pretrained(tmp_path, save_original_format=not stacked)
    values = load_file(tmp_path / "model.safetensors")
    tensors = dict(values)
    for key in list(filter(is_in_a_layer, values)):
        tensors |= Fp8Quantize(quantizer).convert({key: values[key]})
        if (scale := tensors.get(f"{key}_scale_inv")) is not None:
            values[key] = Fp8Dequantize(quantizer)._dequantize_one(
                tensors[key], scale, torch.float32
            )
    (tmp_path / "model.safetensors").unlink()
    save_file(values, tmp_path / "model.safetensors")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, disable_mmap=True)
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    set_scheme(tmp_path, config.to_dict())

    ours = htt.from_pretrained(tmp_path)
    assert_same_model(ours, stock, prompts)
    assert_still_fp8(ours, tmp_path)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe", "gpt_oss", "granitemoe"])
def test_transformers_opens_what_we_quantized(tiny, prompts, tmp_path, kind):
    ours = htt.accelerate(tiny(kind), weights=FP8, skip="0.*attn")
    ours.generation_config.max_length = 77
    ours.save_pretrained(tmp_path, max_shard_size="100KB")
    if kind not in ("gpt_oss", "granitemoe"):  # whose experts are stacked in the files too
        assert_still_fp8(ours, tmp_path)
    for open_model in AutoModelForCausalLM.from_pretrained, htt.from_pretrained:
        model = open_model(tmp_path)
        assert_same_model(model, ours, prompts)
        assert model.generation_config.max_length == 77


@torch.no_grad()
def test_layers_that_the_model_keeps_in_float32_stay_so(prompts, tmp_path):
    sizes = dict(vocab_size=96, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4)
    stock = transformers.T5EncoderModel(transformers.T5Config(**sizes))
    stock.encoder.block[0].layer[1].DenseReluDense.wo.weight *= 1e6  # past float16
    stock.save_pretrained(tmp_path / "stock")
    ours = htt.from_pretrained(tmp_path / "stock", type(stock), dtype=torch.float16, weights=FP8)
    ours.save_pretrained(tmp_path)
    again = htt.from_pretrained(tmp_path, type(stock))
    assert_still_fp8(again, tmp_path)
    exact = type(stock).from_pretrained(tmp_path, dtype=torch.float32)(**prompts)[0]
    assert_close(again(**prompts)[0].float(), exact, rtol=0.02, atol=0.02)


def test_saving_over_the_mapped_files(tiny, prompts, tmp_path):
    stock = write(tiny("llama"), tmp_path, FAMILIES["blocks"])
    ours = htt.from_pretrained(tmp_path)
    ours.save_pretrained(tmp_path)
    assert_same_model(ours, stock, prompts)
    assert_same_model(htt.from_pretrained(tmp_path), stock, prompts)


def test_a_checkpoint_in_pytorchs_own_format(tiny, prompts, tmp_path):
    stock = write(tiny("llama"), tmp_path, FAMILIES["blocks"])
    as_pickle(tmp_path)
    assert_same_model(htt.from_pretrained(tmp_path), stock, prompts)
    set_scheme(tmp_path, None)
    with pytest.raises(ValueError, match="does not name its scheme"):
        htt.from_pretrained(tmp_path)


def test_it_reads_the_file_that_transformers_would(tiny, prompts, tmp_path):
    stock = write(tiny("llama"), tmp_path, FAMILIES["blocks"])
    whole, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    torch.save(load_file(whole), tmp_path / "pytorch_model.bin")
    whole.rename(tmp_path / "model.fp8.safetensors")
    whole.write_text("an older file")
    for options in dict(use_safetensors=False), dict(variant="fp8"):
        assert_same_model(htt.from_pretrained(tmp_path, **options), stock, prompts)
    named = dict(transformers_weights="model.fp8.safetensors")
    config.write_text(json.dumps(json.loads(config.read_text()) | named))
    assert_same_model(htt.from_pretrained(tmp_path), stock, prompts)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss"])
def test_a_model_of_which_only_a_part_was_accelerated(tiny, prompts, tmp_path, kind):
    """So transformers' own save_pretrained writes its state_dict."""
    model = tiny(kind)
    htt.accelerate(model.base_model, weights=FP8)
    model.save_pretrained(tmp_path)
    ours = htt.from_pretrained(tmp_path)
    assert_same_model(ours, model, prompts)
    assert_still_fp8(ours, tmp_path)


def test_accelerating_the_whole_afterwards_lets_transformers_open_it(tiny, prompts, tmp_path):
    model = tiny("mixtral")
    htt.accelerate(model.model.layers[1], weights=FP8)
    htt.accelerate(model).save_pretrained(tmp_path)
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path), model, prompts)


@pytest.mark.parametrize("name", [None, "fbgemm", "oblong blocks", "ue8m0"])
def test_its_own_checkpoint_loads_as_a_state_dict(tiny, tmp_path, name):
    """As transformers' Trainer resumes. The file has smaller blocks than the model."""
    if name:
        write(tiny("llama"), tmp_path, FAMILIES[name])
    ours = htt.from_pretrained(tmp_path) if name else htt.accelerate(tiny("llama"), weights=FP8)
    ours.save_pretrained(tmp_path / "saved")
    expected = {key: tensor.float().clone() for key, tensor in ours.state_dict().items()}
    ours.load_state_dict(tiny("llama").state_dict())
    ours.load_state_dict(load_file(tmp_path / "saved/model.safetensors"))
    assert_close({key: t.float() for key, t in ours.state_dict().items()}, expected, rtol=0, atol=0)


def test_other_fp8_types_are_not_saved_as_a_checkpoint(tiny, tmp_path):
    with pytest.raises(ValueError, match="FP8 checkpoints hold float8_e4m3fn"):
        htt.accelerate(tiny("llama"), weights="float8_e5m2").save_pretrained(tmp_path)


def test_tensors_at_odd_addresses(tiny, prompts, tmp_path):
    stock = write(tiny("llama"), tmp_path, FAMILIES["fbgemm"])
    data = (tmp_path / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    shifted = (end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:]
    (tmp_path / "model.safetensors").write_bytes(shifted)
    assert_same_model(htt.from_pretrained(tmp_path), stock, prompts)


@torch.no_grad()
def test_arguments_reach_transformers_and_accelerate(tiny, prompts, tmp_path):
    stock = write(tiny("llama"), tmp_path / "inner", FAMILIES["blocks"])
    options = dict(subfolder="inner", skip="layers.1", attn_implementation="eager", use_cache=False)
    base = htt.from_pretrained(tmp_path, transformers.LlamaModel, **options)
    assert not base.config.use_cache
    assert htt.report(base).left["layers.1.mlp.up_proj"] == "it was skipped"
    out = base(prompts["input_ids"], output_attentions=True)
    assert len(out.attentions) == 2
    assert_close(out.last_hidden_state, stock.model(prompts["input_ids"])[0], **CLOSE)

    for dtype in "float16", {"": torch.float16}:
        half = htt.from_pretrained(tmp_path / "inner", dtype=dtype)
        assert half(**prompts).logits.dtype is torch.float16
    plain = htt.from_pretrained(tmp_path / "inner/values", weights=FP8)
    assert htt.report(plain).replaced[Q_PROJ] == "linear, float8_e4m3fn"


PEAK_MEMORY = """
import re, sys, torch, halftile.torch as htt

def peak_after(folder):
    model = htt.from_pretrained(folder)
    model.generate(torch.arange(3, 20)[None], max_new_tokens=2)
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

runtime = peak_after(sys.argv[1])
print(peak_after(sys.argv[2]) - runtime)
"""


def test_peak_memory_is_that_of_the_files(tiny, tmp_path):
    for name, width in ("small", 64), ("large", 2048):
        sizes = dict(hidden_size=width, intermediate_size=width, num_hidden_layers=1)
        with torch.device("meta"):
            model = tiny("mixtral", torch.bfloat16, **sizes, num_local_experts=8)
        for parameter in model.to_empty(device="cpu").parameters():
            parameter.data.fill_(0.01)
        model.config.num_experts_per_tok = 8
        htt.accelerate(model, weights=FP8).save_pretrained(tmp_path / name)
    growth = int(run_python("-c", PEAK_MEMORY, tmp_path / "small", tmp_path / "large"))
    assert 0.8 < growth / (tmp_path / "large/model.safetensors").stat().st_size < 1.2


def test_a_checkpoint_with_no_fp8_in_it_names_no_scheme(tiny, prompts, tmp_path):
    ours = htt.accelerate(tiny("gpt_oss"), weights=FP8, skip="self_attn")
    ours.save_pretrained(tmp_path)
    assert_same_model(htt.from_pretrained(tmp_path), ours, prompts)
