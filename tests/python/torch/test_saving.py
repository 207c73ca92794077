"""Saving again, and training between saves, loses nothing."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.trainer_utils import load_sharded_checkpoint

import halftile.torch as htt
from checkpoints import FAMILIES, FP8, as_pickle, assert_still_fp8, fp8_elements, write
from models import assert_same_model, quantized_pair


def assert_both_open(folder, expected, prompts):
    for open_model in AutoModelForCausalLM.from_pretrained, htt.from_pretrained:
        assert_same_model(open_model(folder), expected, prompts)


@pytest.mark.parametrize("name", ["blocks", "fbgemm", "modelopt tensor"])
def test_saving_the_config_keeps_the_scheme(tiny, prompts, tmp_path, name):
    stock = write(tiny("llama"), tmp_path, FAMILIES[name])
    ours = htt.from_pretrained(tmp_path)
    ours.config.save_pretrained(tmp_path)
    assert_same_model(htt.from_pretrained(tmp_path), stock, prompts)
    for thing in ours, ours.config:
        thing.save_pretrained(tmp_path)
        assert_both_open(tmp_path, stock, prompts)
    assert not (tmp_path / "hf_quant_config.json").exists()


def test_a_quantized_models_config_does_no_harm_to_plain_weights(tiny, prompts, tmp_path):
    ours, stock = quantized_pair(tiny("llama"))
    ours.save_pretrained(tmp_path / "fp8")
    stock.save_pretrained(tmp_path)
    ours.config.save_pretrained(tmp_path)
    assert_both_open(tmp_path, stock, prompts)


@pytest.mark.parametrize("variant", [None, "fp8"])
def test_each_save_replaces_the_last(tiny, prompts, tmp_path, variant):
    """The models before it are still mapped from the files."""
    tiny("llama").save_pretrained(tmp_path, variant=variant)
    opened = []
    for size in "40KB", "1GB", "40KB", "40KB", "90KB":
        ours, stock = quantized_pair(tiny("llama"))
        ours.save_pretrained(tmp_path, max_shard_size=size, variant=variant)
        assert len(list(tmp_path.glob("*index*"))) == (size != "1GB")
        assert_still_fp8(ours, tmp_path)
        for open_model in AutoModelForCausalLM.from_pretrained, htt.from_pretrained:
            opened.append((open_model(tmp_path, variant=variant), stock))
    for model, stock in opened:
        assert_same_model(model, stock, prompts)


def test_shards_load_one_by_one(tiny, prompts, tmp_path):
    """As transformers' Trainer resumes."""
    sizes = dict(hidden_size=128, intermediate_size=256, head_dim=32)
    saved, ours = (htt.accelerate(tiny("llama", **sizes), weights=FP8) for _ in range(2))
    saved.save_pretrained(tmp_path, max_shard_size="100KB")
    load_sharded_checkpoint(ours, tmp_path, strict=False)
    assert_same_model(ours, saved, prompts)


@pytest.mark.parametrize("folder", ["", "values"])
def test_torch_save_over_the_file_that_it_came_from(tiny, prompts, tmp_path, folder):
    stock = write(tiny("llama", tie_word_embeddings=True), tmp_path, FAMILIES["blocks"])
    as_pickle(tmp_path / folder)
    ours = htt.from_pretrained(tmp_path / folder)
    torch.save(ours.state_dict(), tmp_path / folder / "pytorch_model.bin")
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    for model in ours, htt.from_pretrained(tmp_path / folder):
        assert_same_model(model, stock, prompts)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_torch_save_of_experts_opens_again(tiny, prompts, tmp_path, kind):
    htt.accelerate(tiny(kind), weights=FP8).save_pretrained(tmp_path)
    ours = htt.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(ours.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_model(htt.from_pretrained(tmp_path), ours, prompts)


def test_a_model_that_does_not_map_its_files(tiny, prompts, tmp_path):
    stock = write(tiny("llama"), tmp_path, FAMILIES["blocks"])
    ours, file = htt.from_pretrained(tmp_path, disable_mmap=True), tmp_path / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    assert_same_model(ours, stock, prompts)


def test_the_models_own_names_are_kept_on_request(tiny, prompts, tmp_path):
    ours, stock = quantized_pair(tiny("mixtral"))
    ours.save_pretrained(tmp_path, save_original_format=False)
    assert stock.state_dict().keys() <= load_file(tmp_path / "model.safetensors").keys()
    assert_both_open(tmp_path, stock, prompts)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_change_of_type_is_saved(tiny, prompts, tmp_path, dtype):
    ours = htt.accelerate(tiny("mixtral"), weights=FP8).to(dtype)
    ours.save_pretrained(tmp_path)
    again = htt.from_pretrained(tmp_path)
    assert {p.dtype for p in again.parameters()} == {dtype}
    assert all(a.equal(b) for a, b in zip(again.parameters(), ours.parameters(), strict=True))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_a_checkpoint_that_was_only_cast_to_fp8(tiny, prompts, tmp_path, kind):
    stock = tiny(kind)
    stock.load_state_dict({key: t.to(FP8) for key, t in stock.state_dict().items()})
    copy.deepcopy(stock).to(FP8).save_pretrained(tmp_path)
    ours = htt.from_pretrained(tmp_path, dtype=torch.float32)
    assert_same_model(ours, stock, prompts)
    assert fp8_elements(ours.state_dict())
    assert htt.from_pretrained(tmp_path).dtype is torch.bfloat16


def classifier(folder, **options):
    return htt.from_pretrained(folder, AutoModelForSequenceClassification, **options)


def test_a_new_head(tiny, prompts, tmp_path):
    ours, stock = quantized_pair(tiny("llama"))
    ours.save_pretrained(tmp_path)
    model, info = classifier(tmp_path, num_labels=3, output_loading_info=True)
    assert info["missing_keys"] == {"score.weight"} and model.score.weight.requires_grad
    model.save_pretrained(tmp_path / "three")
    assert_still_fp8(model, tmp_path / "three")
    other = classifier(tmp_path / "three", num_labels=5, ignore_mismatched_sizes=True)
    assert other(**prompts).logits.shape == (2, 5)
    assert all(a.equal(b) for a, b in zip(other.model.parameters(), stock.model.parameters()))


def test_a_new_head_that_needs_a_pooler(prompts, tmp_path):
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=96, **sizes))
    htt.accelerate(model, weights=FP8).save_pretrained(tmp_path)
    assert classifier(tmp_path)(**prompts).logits.isfinite().all()


@pytest.mark.parametrize("lost", ["model.norm.weight", "lm_head.weight"])
def test_what_the_saved_model_had_is_never_made_up(tiny, tmp_path, lost):
    ours = htt.accelerate(tiny("llama"), weights=FP8)
    state = {key: tensor for key, tensor in ours.state_dict().items() if key != lost}
    ours.save_pretrained(tmp_path, state_dict=state)
    with pytest.raises(ValueError, match=f"such as {lost}"):
        (classifier if "norm" in lost else htt.from_pretrained)(tmp_path)


def test_trainer_resumes_and_saves(tiny, prompts, tmp_path):
    write(tiny("llama"), tmp_path / "base", FAMILIES["fbgemm"])
    rows = [dict(input_ids=ids, labels=ids) for ids in torch.randint(3, 96, (8, 6))]
    options = dict(max_steps=2, save_steps=1, per_device_train_batch_size=2, learning_rate=1e-2)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **options)
    models = []
    for checkpoint in None, str(tmp_path / "checkpoint-1"):
        models.append(htt.from_pretrained(tmp_path / "base"))
        transformers.Trainer(models[-1], arguments, train_dataset=rows).train(checkpoint)
        assert_still_fp8(models[-1], tmp_path / "base")
    assert_same_model(*models, prompts)
    assert_both_open(tmp_path / "checkpoint-2", models[0], prompts)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_that_are_saved_as_values_get_their_codes_back(tiny, tmp_path, dtype):
    """transformers would lose the scales of these experts."""
    ours = htt.accelerate(tiny("gpt_oss", dtype), weights=FP8)
    ours.save_pretrained(tmp_path)
    bases = (
        htt.from_pretrained(tmp_path).model,
        htt.from_pretrained(tmp_path, transformers.AutoModel, dtype=torch.float32),
    )
    for base in bases:
        assert fp8_elements(base.state_dict()) == fp8_elements(ours.state_dict())
        pairs = zip(base.parameters(), ours.model.parameters(), strict=True)
        assert all(a.float().equal(b.float()) for a, b in pairs)


def test_the_scales_of_an_older_save_do_no_harm(tiny, prompts, tmp_path):
    htt.accelerate(tiny("gpt_oss"), weights=FP8).save_pretrained(tmp_path)
    stock = tiny("gpt_oss")
    stock.save_pretrained(tmp_path)
    assert_same_model(htt.from_pretrained(tmp_path), stock, prompts)
    htt.accelerate(tiny("llama"), weights=FP8).save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*scales"))
