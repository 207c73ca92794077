"""Writes FP8 checkpoints of each family, without halftile."""

import json
import math
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

FP8 = torch.float8_e4m3fn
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


def is_in_a_layer(key):
    return ".layers." in key and ".gate." not in key


def write(model, folder, form, shards=1, chosen=is_in_a_layer):
    """Writes the model in FP8, and returns a stock model with the values that were written."""
    model.save_pretrained(folder / "values")
    values, tensors = load_file(folder / "values/model.safetensors"), {}
    for key, weight in values.items():
        tensors[key] = weight
        if weight.ndim == 2 and chosen(key):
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


def as_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def as_in_a_checkpoint(state):
    """Which is also the form of release 0.1.0's state_dict."""
    return {key.removesuffix("_codes"): t for key, t in state.items() if "_block" not in key}


def fp8_elements(tensors):
    return sum(tensor.numel() for tensor in tensors.values() if tensor.dtype is FP8)


def assert_still_fp8(model, folder):
    stored = sum(fp8_elements(load_file(file)) for file in folder.glob("*.safetensors"))
    assert fp8_elements(model.state_dict()) == stored > 0
