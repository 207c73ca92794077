"""from_pretrained names what is wrong with a checkpoint."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import halftile.torch as htt
from checkpoints import (
    BLOCKS,
    FAMILIES,
    FP8,
    MODELOPT,
    Q_PROJ,
    as_pickle,
    compressed,
    set_scheme,
    write,
)


def edit(folder, change):
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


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


def keep_an_older_file(folder):
    """As when shards are saved into a folder that holds a whole model, which is read first."""
    lose_a_shard(folder)
    (folder / "values/model.safetensors").replace(folder / "model.safetensors")


def leave_only_an_adapter(folder):
    (folder / "config.json").unlink()
    (folder / "adapter_config.json").write_text("{}")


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
    "json is damaged": lambda folder: (folder / "config.json").write_text('{"vocab'),
    r"shape \[64\], which is not a matrix's": with_tensor("weight", torch.ones(64).to(FP8)),
    "a value of the wrong kind": with_scheme("fp8"),
    "are torch.float64, not one of": with_tensor("weight_scale", torch.ones(64, 1).double()),
    "weight_codes comes without .*weight_scale_inv": with_tensor(
        "weight_codes", torch.ones(64, 64).to(FP8)
    ),
    "has none of model.safetensors, ": lambda folder: (folder / "model.safetensors").unlink(),
    "its model.safetensors has no quantized weights": keep_an_older_file,
    "names no base model": leave_only_an_adapter,
    "lacks b.safetensors": lose_a_shard,
    "q_proj.weight is FP8, and needs exactly one scale": without(f"{Q_PROJ}.weight_scale"),
    "such as model.norm.weight": without("model.norm.weight"),
    "does not name its scheme": with_scheme(None),
    "unknown quantization scheme 'awq'": with_scheme(dict(quant_method="awq")),
    "unknown ModelOpt algorithm 'NVFP4'": with_scheme(MODELOPT | dict(quant_algo="NVFP4")),
    "int8 in the format 'int-quantized'": with_scheme(
        compressed(("Linear", dict(type="int"))) | dict(format="int-quantized")
    ),
    "strategy 'token'": with_scheme(compressed(("Linear", dict(strategy="token")))),
    "transform_config": with_scheme(compressed() | dict(transform_config=dict(a=1))),
    "two positive integers": with_scheme(BLOCKS | dict(weight_block_size=[0, 128])),
    "config asks for scales": with_scheme(BLOCKS),
    r"with scales \[1, 64\]": with_tensor("weight_scale", torch.ones(1, 64)),
    "not finite": with_tensor("weight_scale", torch.full((64, 1), torch.nan)),
    "zero point": with_tensor("weight_zero_point", torch.ones(64, 1)),
    "pre_quant_scale would change": with_tensor("pre_quant_scale", torch.ones(64)),
    "weight_scale is no part of a weight": with_tensor(
        "weight", torch.ones(64, 64, dtype=torch.uint8)
    ),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_bad_checkpoint_is_a_clear_error(tiny, tmp_path, words):
    write(tiny("llama", num_hidden_layers=1), tmp_path, FAMILIES["fbgemm"])
    DAMAGE[words](tmp_path)
    with pytest.raises(ValueError, match=words):
        htt.from_pretrained(tmp_path)


def with_weights(*changes):
    """Gives the config a group for each change to its own."""

    def change(folder):
        scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
        own = scheme["config_groups"]["group_0"]
        groups = [own | dict(weights=own["weights"] | each) for each in changes]
        set_scheme(folder, scheme | dict(config_groups=dict(enumerate(groups))))

    return change


PACKED_DAMAGE = {
    "weight_scale is missing": without(f"{Q_PROJ}.weight_scale"),
    "integers need weight_shape": without(f"{Q_PROJ}.weight_shape"),
    "weight_scale is no part of a weight": without(f"{Q_PROJ}.weight_packed"),
    r"shape is \(63, 64\)": with_tensor("weight_shape", torch.tensor([63, 64])),
    "q_proj.weight is not a whole packed weight": with_tensor("weight_scale", torch.ones(63, 2)),
    "codes": with_tensor("weight_packed", torch.ones(64, 8)),
    "not finite": with_tensor("weight_scale", torch.full((64, 2), torch.inf)),
    "weight_g_idx scatters": with_tensor("weight_g_idx", torch.arange(64) % 2),
    "pre_quant_scale would change": with_tensor("pre_quant_scale", torch.ones(64)),
    "asks for int4 in groups of 16": with_weights(dict(group_size=16)),
    "asks for int8": with_weights(dict(num_bits=8)),
    "asks for .* with zero points": with_weights(dict(symmetric=False)),
    "are int3 in the format": with_weights(dict(num_bits=3)),
    "strategy 'block'": with_weights(dict(strategy="block")),
    "mixes int4 in groups of 32 and int8": with_weights({}, dict(num_bits=8)),
    "does not name its scheme": with_scheme(None),
}


@pytest.mark.parametrize("words", PACKED_DAMAGE)
def test_a_bad_packed_checkpoint_is_a_clear_error(tiny, tmp_path, words):
    htt.accelerate(tiny("llama", num_hidden_layers=1), weights="int4").save_pretrained(tmp_path)
    PACKED_DAMAGE[words](tmp_path)
    with pytest.raises(ValueError, match=words):
        htt.from_pretrained(tmp_path)
