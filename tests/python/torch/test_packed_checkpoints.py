"""Integer and 4-bit weights in compressed-tensors' format, which that package reads too."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import halftile.torch as htt
from halftile.torch.quantized.groups import in_groups
from halftile.torch.quantized.state import store_weight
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


@pytest.mark.parametrize("weights", ["int8", "float8_e4m3fn"])
@pytest.mark.parametrize("is_equal", [False, True])
def test_a_head_that_only_the_config_ties(tiny, tmp_path, weights, is_equal):
    ours = tiny("llama", tie_word_embeddings=True)
    if not is_equal:
        ours.lm_head.weight = torch.nn.Parameter(ours.lm_head.weight.flip(0))
    htt.accelerate(ours, weights=weights, head=True)
    ours.load_state_dict(ours.state_dict(), assign=True)  # which unties them
    ours.save_pretrained(tmp_path)
    for other in htt.from_pretrained(tmp_path), open_stock(tmp_path):
        assert_same_weights(other, ours)


def test_int8_with_zero_points(tiny, tmp_path):
    """`load_state_dict` makes signed codes and zero points of a checkpoint's unsigned ones."""
    ours = htt.accelerate(tiny("llama", tie_word_embeddings=True), weights="int8", head=True)
    for name in quantized_names(ours):
        layer = ours.get_submodule(name.removesuffix(".weight"))
        stored = in_groups(layer.weight + 0.02, "int8", 1, 32, True, torch.bfloat16)
        store_weight([(layer, "weight")], stored)
    ours.tie_weights()
    ours.save_pretrained(tmp_path)
    assert not assert_both_open(tmp_path, ours)[0]["symmetric"]


@pytest.mark.parametrize(
    ("weights", "name"), [("nvfp4", "input_global_scale"), ("int4", "input_scale")]
)
def test_scales_of_activations_are_ignored(tiny, tmp_path, weights, name):
    ours = htt.accelerate(tiny("llama"), weights=weights)
    ours.save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    tensors[f"model.layers.0.mlp.up_proj.{name}"] = torch.tensor([3.0])
    save_file(tensors, tmp_path / "new")
    (tmp_path / "new").replace(path)
    assert_same_weights(htt.from_pretrained(tmp_path), ours)


@pytest.mark.parametrize("value", [0.123, torch.nan])
def test_spare_scales_that_no_longer_fit_are_left_out(tiny, tmp_path, value):
    ours = htt.accelerate(tiny("llama", tie_word_embeddings=True), weights="int4", head=True)
    ours.save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    tensors["model.embed_tokens.weight"] = changed = ours.lm_head.weight + 0
    changed[3, 5] = value
    save_file(tensors, tmp_path / "new")
    (tmp_path / "new").replace(path)
    weight = htt.from_pretrained(tmp_path).lm_head.weight
    assert_close(weight + 0, changed, rtol=0, atol=0, equal_nan=True)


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


def test_layers_that_transformers_reaches_for_as_it_loads_are_not_packed(tmp_path):
    config = transformers.GPTBigCodeConfig(vocab_size=96, n_embd=64, n_layer=2, n_head=4)
    ours = htt.accelerate(AutoModelForCausalLM.from_config(config), weights="int4")
    before, random = [p + 0 for p in ours.parameters()], torch.get_rng_state()
    ours.save_pretrained(tmp_path)
    assert torch.get_rng_state().equal(random) and all(map(torch.equal, before, ours.parameters()))
    packed = assert_both_open(tmp_path, ours)[1]
    assert sorted(name.rpartition(".")[2] for name in packed) == ["c_attn"] * 2 + ["c_fc"] * 2


def test_codes_are_mapped_from_their_file(tiny, tmp_path):
    htt.accelerate(tiny("llama"), weights="int8").save_pretrained(tmp_path)
    weight = htt.from_pretrained(tmp_path).get_parameter("model.layers.0.mlp.up_proj.weight")
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(tmp_path) in line]
    assert any(int(start, 16) <= weight.data_ptr() < int(end, 16) for start, end in spans)
