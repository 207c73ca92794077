"""Integer and 4-bit weights in compressed-tensors' format, which that package reads too."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import halftile.torch as htt
from models import LOW_BIT, assert_same_model, quantized_names, quantized_pair

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")


def open_stock(folder, kind=AutoModelForCausalLM, **options):
    model, info = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not (info["missing_keys"] or info["mismatched_keys"])
    model(torch.tensor([[3]]))  # which unpacks the weights
    return model


def assert_same_weights(other, ours):
    for name, weight in ours.named_parameters():
        # compressed-tensors rounds NVFP4's values to bfloat16.
        is_rounded = name in quantized_names(ours) and weight.stored.first.kind == "nvfp4"
        rtol = 2**-7 if is_rounded and name not in quantized_names(other) else 0
        assert_close(other.get_parameter(name) + 0, weight + 0, rtol=rtol, atol=0)


def assert_both_open(folder, ours):
    """Gives the config's description of the weights, and the names of those that are packed."""
    again = htt.from_pretrained(folder)
    assert quantized_names(again) == quantized_names(ours)
    for other in again, open_stock(folder):
        assert_same_weights(other, ours)
    scheme = json.loads((folder / "config.json").read_text()).get("quantization_config")
    keys = [key for file in folder.glob("*.safetensors") for key in load_file(file)]
    packed = {key.removesuffix(".weight_packed") for key in keys if key.endswith("_packed")}
    return scheme and scheme["config_groups"]["group_0"]["weights"], packed


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("form", LOW_BIT)
def test_each_form_opens_with_the_same_weights(tiny, prompts, tmp_path, kind, form):
    ours = htt.accelerate(tiny(kind, torch.bfloat16, num_hidden_layers=1), **LOW_BIT[form])
    ours.save_pretrained(tmp_path, max_shard_size="20KB")
    _, packed = assert_both_open(tmp_path, ours)
    experts = 0 if form in ("int4 with zeros", "nvfp4") else 4 * 3
    assert len(packed) == dict(llama=7, mixtral=4 + experts, gpt2=0, gpt_oss=4)[kind]

    htt.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert assert_both_open(tmp_path, ours)[1] == packed
    if packed:
        at_once = CompressedTensorsConfig(dequantize=True)
        assert_same_weights(open_stock(tmp_path, quantization_config=at_once), ours)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("form", ["int8", "int4 with zeros"])
def test_the_state_comes_back_at_its_size(tiny, tmp_path, form, dtype):
    ours = htt.accelerate(tiny("llama", dtype), **LOW_BIT[form])
    ours.save_pretrained(tmp_path)
    assert_both_open(tmp_path, ours)
    assert not list(tmp_path.glob("*scales"))
    sizes = [[p.nbytes for p in m.parameters()] for m in (ours, htt.from_pretrained(tmp_path))]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("inner", "group_size", "saved", "count"),
    [(160, 64, 32, 7), (200, 32, 32, 6), (203, -1, None, 7), (256, 128, 64, 7)],
)
def test_the_files_have_one_group_size(tiny, tmp_path, inner, group_size, saved, count):
    model = tiny("llama", intermediate_size=inner, num_hidden_layers=1)
    htt.accelerate(model, weights="int4", group_size=group_size, zero_point=True)
    model.save_pretrained(tmp_path)
    weights, packed = assert_both_open(tmp_path, model)
    assert (weights["group_size"], len(packed)) == (saved, count)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("head", [True, "int8", "float8_e4m3fn"])
def test_a_quantized_head(tiny, tmp_path, tied, head):
    ours = htt.accelerate(tiny("llama", tie_word_embeddings=tied), weights="int4", head=head)
    ours.save_pretrained(tmp_path)
    assert ("lm_head" in assert_both_open(tmp_path, ours)[1]) == (head is True and not tied)
    assert ("lm_head.weight" in load_file(tmp_path / "model.safetensors")) == (
        head is not True and not tied
    )
    again = htt.from_pretrained(tmp_path)
    assert (again.lm_head.weight is again.model.embed_tokens.weight) == tied


def test_a_tied_head_among_fp8_weights(tiny, tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    htt.accelerate(model, weights="float8_e4m3fn", head=True).save_pretrained(tmp_path)
    again = htt.from_pretrained(tmp_path)
    assert quantized_names(again) == quantized_names(model)
    for other in again, open_stock(tmp_path):
        assert_same_weights(other, model)


@pytest.mark.parametrize("options", [{}, dict(save_original_format=False)])
def test_skipped_layers_and_experts(tiny, tmp_path, options):
    ours = htt.accelerate(tiny("mixtral"), weights="int4", skip="layers.0")
    ours.save_pretrained(tmp_path, **options)
    assert len(assert_both_open(tmp_path, ours)[1]) == (4 if options else 16)
    assert_same_weights(open_stock(tmp_path, transformers.AutoModel), ours.model)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("form", LOW_BIT)
def test_its_own_checkpoint_loads_as_a_state_dict(tiny, tmp_path, kind, form):
    """As transformers' Trainer resumes."""
    saved, ours = (htt.accelerate(tiny(kind), **LOW_BIT[form]) for _ in range(2))
    saved.save_pretrained(tmp_path)
    if kind == "gpt2":  # whose weights are saved as values, and would be quantized anew
        ours = htt.from_pretrained(tmp_path)
    ours.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert quantized_names(ours) == quantized_names(saved)
    assert_same_weights(ours, saved)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_torch_save_of_a_state_dict_opens_again(tiny, prompts, tmp_path, kind):
    ours, stock = quantized_pair(tiny(kind), "nvfp4", head=True)
    ours.config.save_pretrained(tmp_path)
    torch.save(ours.state_dict(), tmp_path / "pytorch_model.bin")
    again = htt.from_pretrained(tmp_path)
    assert quantized_names(again) == quantized_names(ours)
    assert_same_model(again, stock, prompts)


def test_codes_are_mapped_from_their_file(tiny, tmp_path):
    htt.accelerate(tiny("llama"), weights="int8").save_pretrained(tmp_path)
    weight = htt.from_pretrained(tmp_path).get_parameter("model.layers.0.mlp.up_proj.weight")
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(tmp_path) in line]
    assert any(int(start, 16) <= weight.data_ptr() < int(end, 16) for start, end in spans)
