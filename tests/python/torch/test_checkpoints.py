"""from_pretrained and save_pretrained."""

import copy
import json
import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import halftile.torch as htt

FP8 = torch.float8_e4m3fn
CLOSE = dict(rtol=1e-4, atol=1e-4)
Q_PROJ = "model.layers.0.self_attn.q_proj"


def compressed(*groups):
    found = {
        f"group_{index}": dict(targets=[target], weights=dict(type="float", num_bits=8) | weights)
        for index, (target, weights) in enumerate(groups)
    }
    return dict(quant_method="compressed-tensors", config_groups=found, ignore=["lm_head"])


def family(config, block, name="weight_scale", store=lambda scale: scale, own_file=False):
    """`store` gives the scales as the family keeps them. A side of 0 is the whole axis."""
    return SimpleNamespace(config=config, block=block, name=name, store=store, own_file=own_file)


def e8m0(scale):
    return (scale.log2() + 127).to(torch.uint8)


BLOCKS = dict(quant_method="fp8", weight_block_size=[128, 128])
MODELOPT = dict(quant_method="modelopt", quant_algo="FP8")
FAMILIES = {
    "blocks": family(BLOCKS, (128, 128), "weight_scale_inv"),
    "oblong blocks": family(
        BLOCKS | dict(weight_block_size=[24, 40]), (24, 40), "weight_scale_inv", torch.Tensor.half
    ),
    "ue8m0": family(BLOCKS | dict(scale_fmt="ue8m0"), (128, 128), "weight_scale_inv", e8m0),
    "tensor": family(dict(quant_method="fp8"), (0, 0), store=torch.squeeze),
    "fbgemm": family(dict(quant_method="fbgemm_fp8"), (1, 0)),
    "modelopt tensor": family(
        dict(quantization=dict(quant_algo="FP8")), (0, 0), store=torch.squeeze, own_file=True
    ),
    "modelopt rows": family(MODELOPT, (1, 0), store=torch.flatten),
    "modelopt blocks": family(MODELOPT, (128, 128), store=lambda scale: scale[:, None, :, None]),
    "modelopt mxfp8": family(MODELOPT | dict(quant_algo="MXFP8"), (1, 32), store=e8m0),
    "mxfp8": family(dict(quant_method="mxfp8"), (1, 32), "weight_scale_inv", e8m0),
}


def write(model, folder, form, shards=1):
    """Writes the model in FP8, and returns a stock model with the values that were written."""
    model.save_pretrained(folder / "values")
    values, tensors = load_file(folder / "values/model.safetensors"), {}
    for key, weight in values.items():
        tensors[key] = weight
        if weight.ndim == 2 and ".layers." in key and ".gate." not in key:
            sides = [side or size for side, size in zip(form.block, weight.shape)]
            grid = [math.ceil(size / side) for size, side in zip(weight.shape, sides)]
            scale = 2.0 ** torch.randint(-9, -5, grid)
            rows, columns = (torch.arange(size) // side for size, side in zip(weight.shape, sides))
            full = scale[rows][:, columns]
            tensors[key] = (weight / full).clamp(-448, 448).to(FP8)
            tensors[key.removesuffix("weight") + form.name] = form.store(scale).contiguous()
            tensors[key.removesuffix("weight") + "input_scale"] = torch.tensor(3.0)
            values[key] = tensors[key].float() * full
    save_file(values, folder / "values/model.safetensors")
    files = {key: f"model-{index % shards}.safetensors" for index, key in enumerate(tensors)}
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
    else:
        for file in set(files.values()):
            save_file({key: tensors[key] for key in files if files[key] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps(dict(weight_map=files)))
    model.config.save_pretrained(folder)
    if form.own_file:
        (folder / "hf_quant_config.json").write_text(json.dumps(form.config))
    else:
        set_scheme(folder, form.config)
    return AutoModelForCausalLM.from_pretrained(folder / "values")


def set_scheme(folder, scheme):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | dict(quantization_config=scheme)))


def edit(folder, change):
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def fp8_elements(tensors):
    return sum(tensor.numel() for tensor in tensors.values() if tensor.dtype is FP8)


@torch.no_grad()
def assert_same_model(ours, stock, prompts):
    seen = prompts["attention_mask"].bool()
    assert_close(*(model(**prompts).logits[seen] for model in (ours, stock)), **CLOSE)


def assert_still_fp8(model, folder):
    stored = sum(fp8_elements(load_file(file)) for file in folder.glob("*.safetensors"))
    assert fp8_elements(model.state_dict()) == stored > 0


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


def test_experts_in_the_state_dict_of_the_first_release(tiny, prompts, tmp_path):
    stock = write(tiny("mixtral"), tmp_path, FAMILIES["blocks"])
    ours = htt.from_pretrained(tmp_path)
    state = {
        key.removesuffix("_codes"): tensor.clone()
        for key, tensor in ours.state_dict().items()
        if tensor.numel() and not key.endswith("_block")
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
    for key in [key for key in values if ".layers." in key and ".gate." not in key]:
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


def test_saving_over_the_mapped_files(tiny, prompts, tmp_path):
    stock = write(tiny("llama"), tmp_path, FAMILIES["blocks"])
    ours = htt.from_pretrained(tmp_path)
    ours.save_pretrained(tmp_path)
    assert_same_model(ours, stock, prompts)
    assert_same_model(htt.from_pretrained(tmp_path), stock, prompts)


def as_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def test_a_checkpoint_in_pytorchs_own_format(tiny, prompts, tmp_path):
    stock = write(tiny("llama"), tmp_path, FAMILIES["blocks"])
    as_pickle(tmp_path)
    assert_same_model(htt.from_pretrained(tmp_path), stock, prompts)
    set_scheme(tmp_path, None)
    with pytest.raises(ValueError, match="does not name its scheme"):
        htt.from_pretrained(tmp_path)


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

    half = htt.from_pretrained(tmp_path / "inner", dtype="float16")
    assert half(**prompts).logits.dtype is torch.float16
    plain = htt.from_pretrained(tmp_path / "inner/values", weights=FP8)
    assert htt.report(plain).replaced[Q_PROJ] == "linear, float8_e4m3fn"


def cut_short(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])


def lose_a_shard(folder):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    index = dict(weight_map=dict(a="a.safetensors", b="b.safetensors"))
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def cut_a_pickle_short(folder):
    as_pickle(folder)
    file = folder / "pytorch_model.bin"
    file.write_bytes(file.read_bytes()[:-100])


def lose_the_map(folder):
    lose_a_shard(folder)
    (folder / "model.safetensors.index.json").write_text("{}")


def with_scheme(scheme):
    return lambda folder: set_scheme(folder, scheme)


def with_tensor(name, tensor):
    return lambda folder: edit(folder, lambda tensors: tensors.update({f"{Q_PROJ}.{name}": tensor}))


def without(*keys):
    return lambda folder: edit(folder, lambda tensors: [tensors.pop(key) for key in keys])


DAMAGE = {
    "damaged or cut short": cut_short,
    "bin is damaged or cut short": cut_a_pickle_short,
    "has no weight_map": lose_the_map,
    "holds no JSON object": lambda folder: (folder / "config.json").write_text("[]"),
    "a value of the wrong kind": with_scheme("fp8"),
    "are torch.float64, not one of": with_tensor("weight_scale", torch.ones(64, 1).double()),
    "this is a state_dict": with_tensor("weight_codes", torch.ones(64, 64).to(FP8)),
    "lacks b.safetensors": lose_a_shard,
    "q_proj.weight is FP8, and needs exactly one scale": without(f"{Q_PROJ}.weight_scale"),
    "such as model.norm.weight": without("model.norm.weight"),
    "does not name its scheme": with_scheme(None),
    "unknown quantization scheme 'awq'": with_scheme(dict(quant_method="awq")),
    "unknown ModelOpt algorithm 'NVFP4'": with_scheme(MODELOPT | dict(quant_algo="NVFP4")),
    "int8, not FP8": with_scheme(compressed(("Linear", dict(type="int")))),
    "strategy 'token'": with_scheme(compressed(("Linear", dict(strategy="token")))),
    "transform_config": with_scheme(compressed() | dict(transform_config=dict(a=1))),
    "two positive integers": with_scheme(BLOCKS | dict(weight_block_size=[0, 128])),
    "config asks for scales": with_scheme(BLOCKS),
    r"with scales \[1, 64\]": with_tensor("weight_scale", torch.ones(1, 64)),
    "not finite": with_tensor("weight_scale", torch.full((64, 1), torch.nan)),
    "zero point": with_tensor("weight_zero_point", torch.ones(64, 1)),
    "pre_quant_scale would change": with_tensor("pre_quant_scale", torch.ones(64)),
    "not the scale of an FP8 weight": with_tensor("weight", torch.ones(64, 64, dtype=torch.uint8)),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_bad_checkpoint_is_a_clear_error(tiny, tmp_path, words):
    write(tiny("llama", num_hidden_layers=1), tmp_path, FAMILIES["fbgemm"])
    DAMAGE[words](tmp_path)
    with pytest.raises(ValueError, match=words):
        htt.from_pretrained(tmp_path)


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
    command = [sys.executable, "-c", PEAK_MEMORY, tmp_path / "small", tmp_path / "large"]
    growth = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert 0.8 < growth / (tmp_path / "large/model.safetensors").stat().st_size < 1.2


def test_a_checkpoint_with_no_fp8_in_it_names_no_scheme(tiny, prompts, tmp_path):
    ours = htt.accelerate(tiny("gpt_oss"), weights=FP8, skip="self_attn")
    ours.save_pretrained(tmp_path)
    assert_same_model(htt.from_pretrained(tmp_path), ours, prompts)
