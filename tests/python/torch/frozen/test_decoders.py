"""Frozen models of transformers: `generate`, caches, extra outputs and padding."""

import copy

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import halftile.torch as htt
from architectures import callable_transformer
from models import CLOSE, Computes, assert_same_model, frozen_pair, programs

WAYS = {
    "greedy": dict(do_sample=False),
    "sampling": dict(do_sample=True, num_return_sequences=2),
    "beams": dict(do_sample=False, num_beams=3),
    "static cache": dict(do_sample=False, cache_implementation="static"),
    "no cache": dict(do_sample=False, use_cache=False),
}


def generated(model, prompts, **options):
    torch.manual_seed(0)
    asked = dict(max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    result = model.generate(**prompts, **asked | options)
    return result.sequences, result.logits


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "mixtral", "deepseek_v3", "falcon"])
def test_generate(tiny, prompts, kind):
    ours, stock = frozen_pair(tiny(kind))
    single = {name: tensor[:1] for name, tensor in prompts.items()}
    for options in WAYS.values() if kind in ("llama", "gemma2") else [WAYS["beams"]]:
        for given in prompts, single:
            assert_close(*(generated(model, given, **options) for model in (ours, stock)), **CLOSE)
        if options is WAYS["beams"]:
            assert "" not in htt.report(ours).left
            assert any("cache in place" in words for words in htt.report(ours).replaced.values())


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_new_lengths_and_batches_need_no_new_program(tiny, kind):
    model = htt.freeze(tiny(kind))
    counts = []
    for shape in (2, 2), (2, 9), (3, 5), (1, 30), (5, 2), (4, 16):
        generated(model, dict(input_ids=torch.randint(3, 96, shape)), eos_token_id=None)
        counts.append(len(programs(model)))
    assert counts[-1] == counts[1] <= 5


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@torch.no_grad()
def test_a_cache_grows_in_place_yet_can_be_kept_copied_and_cropped(tiny, kind):
    ours, stock = frozen_pair(tiny(kind))
    ids = torch.randint(3, 96, (2, 80))

    def conversation(model):
        cache, seen, places = transformers.DynamicCache(config=model.config), [], set()
        for position in range(72):
            seen += (
                model(ids[:, position, None], past_key_values=cache).logits,
                cache.layers[0].keys,
            )
            places.add(cache.layers[0].keys.untyped_storage().data_ptr())
        branch = copy.copy(cache)
        branch.layers = [*map(copy.copy, cache.layers)]
        caches = [cache, branch, copy.deepcopy(cache)]
        if kind == "llama":
            caches.append(copy.copy(branch))
            caches[-1].layers = [*map(copy.copy, cache.layers)]
            caches[-1].crop(-3)
        for position in 72, 76:
            for index, each in enumerate(caches):
                seen.append(model(ids[:, position + index, None], past_key_values=each).logits)
        return seen, len(places)

    (got, moves), (expected, _) = conversation(ours), conversation(stock)
    assert_close(got, expected, **CLOSE)
    assert moves == 3


def test_an_encoder_and_a_decoder():
    model, inputs = callable_transformer("t5")
    ours, stock = frozen_pair(transformers.T5ForConditionalGeneration(model.config))
    del inputs["decoder_input_ids"]
    for options in WAYS["greedy"], WAYS["beams"]:
        results = (generated(m, inputs, decoder_start_token_id=0, **options) for m in (ours, stock))
        assert_close(*results, **CLOSE)
    assert programs(ours) and programs(ours.encoder)


@torch.no_grad()
def test_extra_outputs_and_another_kind_of_attention(tiny, prompts):
    ours, stock = frozen_pair(tiny("llama"))
    plain = dict(prompts, use_cache=False)
    extra = dict(
        plain, output_hidden_states=True, output_attentions=True, labels=prompts["input_ids"]
    )
    for given in plain, extra, plain, extra:
        assert_close(ours(**given).to_tuple(), stock(**given).to_tuple(), **CLOSE)
        for model in ours, stock:
            model.set_attn_implementation("eager")
    assert "" not in htt.report(ours).left


def test_continuous_batching(tiny):
    ours, stock = frozen_pair(tiny("llama"))
    generation = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=8, auto_switch_to_flash=False)
    prompts = [[5, 6, 7], [9] * 11]
    results = [model.generate_batch(prompts, generation, sizes).values() for model in (ours, stock)]
    got, expected = ([each.generated_tokens for each in result] for result in results)
    assert got == expected and len(got[0]) == 4


@pytest.mark.parametrize("kind", ["roberta", "mpnet", "distilbert", "modernbert", "llama", "gpt2"])
@torch.no_grad()
def test_skip_padding(kind):
    model = callable_transformer(kind)[0].base_model
    ours, stock = frozen_pair(model, skip_padding=True)
    masks = [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 1]], [[1, 0, 1], [0, 0, 0]], [[1] * 9]
    for mask in map(torch.tensor, masks):
        ids = torch.randint(4, 20, mask.shape)
        expected = stock(ids, attention_mask=mask)[0] * mask[..., None]
        assert_close(ours(ids, attention_mask=mask)[0], expected, **CLOSE)
    assert any("no padding" in words for words in htt.report(ours).replaced.values())


def test_skip_padding_leaves_generation_alone(tiny, prompts):
    ours, stock = frozen_pair(tiny("llama"), skip_padding=True)
    assert_close(*(generated(model, prompts, do_sample=False) for model in (ours, stock)), **CLOSE)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_step_leaves_pytorch_no_work_for_each_layer(tiny, batch):
    counts = []
    for layers in 2, 4:
        model, ids = (
            htt.freeze(tiny("llama", num_hidden_layers=layers)),
            torch.ones(batch, 3).long(),
        )
        cache = model.generate(ids, max_new_tokens=3, return_dict_in_generate=True).past_key_values
        step = dict(past_key_values=cache, position_ids=ids[:, :1], logits_to_keep=1)
        model(ids[:, :1], **step)
        with torch.profiler.profile() as profile:
            model(ids[:, :1], **step)
        counts.append(sum(event.name != "aten::as_strided" for event in profile.events()))
    assert counts[1] <= counts[0] + 8  # a few more views of the buffers


def by_two_scores(m, states, mask):
    scores = m.score(states) + (1 - mask) * -1e4
    return ((scores + m.score(states.tanh())).softmax(1) * states).sum(1)


POOLINGS = {
    "two scores": by_two_scores,
    "max": lambda m, states, mask: states.masked_fill(mask == 0, -1e9).amax(1),
    "weighted": lambda m, states, mask: (
        (m.score(states) + (1 - mask) * -1e4).softmax(1) * states
    ).sum(1),
}


@pytest.mark.parametrize("name", POOLINGS)
def test_skip_padding_keeps_a_models_own_masking(name):
    def forward(m, input_ids, attention_mask):
        states = m.encoder(input_ids, attention_mask=attention_mask)[0]
        return POOLINGS[name](m, states, attention_mask[..., None].float())

    encoder, inputs = callable_transformer("mpnet")
    model = Computes(forward, encoder=encoder, score=torch.nn.Linear(32, 1))
    ours, stock = frozen_pair(model, skip_padding=True)
    assert_close(ours(**inputs), stock(**inputs), **CLOSE)
    assert any("no padding" in words for words in htt.report(ours).replaced.values())


def test_adapters_can_be_switched(tiny, prompts):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny("llama"), config)
    model.add_adapter("other", config)
    ours, stock = frozen_pair(model)
    assert_same_model(ours, stock, prompts)
    with ours.disable_adapter(), stock.disable_adapter():
        assert_same_model(ours, stock, prompts)
    assert_same_model(ours, stock, prompts)
    ours.set_adapter("other"), stock.set_adapter("other")
    assert_same_model(ours, stock, prompts)
