"""accelerate on small random models of transformers, against the same models without it."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import halftile.torch as htt
from models import CLOSE, pair, quantized_pair

DECODERS = ["llama", "mistral", "gemma2", "gpt_oss", "mixtral", "deepseek_v3", "falcon", "gpt2"]


def generated(model, prompts, **options):
    options |= dict(min_new_tokens=4, max_new_tokens=4, do_sample=False)
    out = model.generate(**prompts, output_logits=True, return_dict_in_generate=True, **options)
    return out.sequences, out.logits


@pytest.mark.parametrize("kind", DECODERS)
def test_generation_with_and_without_padding(tiny, prompts, kind, calls):
    models = pair(tiny(kind))
    for batch in prompts, {key: rows[:1] for key, rows in prompts.items()}:
        assert_close(*(generated(model, batch) for model in models), **CLOSE)
    assert calls["attention"] == (0 if kind in ("gemma2", "gpt_oss") else 2 * 4 * 2)


@pytest.mark.parametrize("options", [dict(cache_implementation="static"), dict(num_beams=2)])
def test_other_ways_to_generate(tiny, prompts, options, calls):
    models = pair(tiny("llama"))
    for batch in prompts, {key: rows[:1] for key, rows in prompts.items()}:
        assert_close(*(generated(model, batch, **options) for model in models), **CLOSE)
    assert calls["attention"] == 2 * 4 * 2


@torch.no_grad()
def test_several_tokens_after_a_cache(tiny, prompts):
    (ours, stock), ids = pair(tiny("llama")), prompts["input_ids"][:1]
    cache = transformers.DynamicCache(config=ours.config)
    pieces = [ours(part, past_key_values=cache).logits for part in ids.split([5, 3, 1], 1)]
    assert_close(torch.cat(pieces, 1), stock(ids).logits, **CLOSE)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "mixtral", "gpt2"])
def test_training_with_dropout(tiny, prompts, kind):
    def gradients(model):
        torch.manual_seed(1)
        ids = prompts["input_ids"]
        model.train()(**prompts, labels=ids.masked_fill(ids == 0, -100)).loss.backward()
        return {name: p.grad for name, p in model.named_parameters()}

    assert_close(*map(gradients, pair(tiny(kind, attention_dropout=0.25))), **CLOSE)


@torch.no_grad()
def test_experts_without_a_gate():
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

    sizes = dict(hidden_size=32, moe_intermediate_size=24, n_routed_experts=4)
    experts = NemotronHExperts(transformers.NemotronHConfig(**sizes))
    for weight in experts.parameters():
        weight.normal_(0, 0.2)
    ours, stock = quantized_pair(experts)
    assert htt.report(ours).replaced == {"": "experts, float8_e4m3fn"}
    shares, chosen = torch.rand(5, 4).topk(2)
    x = torch.randn(5, 32)
    assert_close(ours(x, chosen, shares), stock(x, chosen, shares), **CLOSE)
    assert ours(x[:0], chosen[:0], shares[:0]).shape == (0, 32)


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe", "deepseek_v3", "gpt2"])
def test_quantized_models_compute_with_their_weights_values(tiny, prompts, kind):
    model = tiny(kind)
    before = copy.deepcopy(model.state_dict())
    ours, stock = quantized_pair(model)
    changed = [key for key, value in stock.state_dict().items() if not value.equal(before[key])]
    assert sum("mlp" in key for key in changed) >= 4
    assert_close(generated(ours, prompts), generated(stock, prompts), **CLOSE)
    embedded = torch.randn(2, 5, 64, requires_grad=True)
    losses = (model(inputs_embeds=embedded).logits.sin().sum() for model in (ours, stock))
    assert_close(*(torch.autograd.grad(loss, embedded) for loss in losses), rtol=1e-3, atol=1e-3)


def t5(implementation):
    sizes = dict(vocab_size=96, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4)
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    build = transformers.AutoModelForSeq2SeqLM.from_config
    return build(config, attn_implementation=implementation).eval()


@pytest.mark.parametrize("name", ["relative_attention_bias.weight", "sinks"])
def test_an_option_of_attention_that_alone_is_trained(tiny, prompts, name):
    def gradient(model):
        found = next(p for key, p in model.named_parameters() if key.endswith(name))
        model.requires_grad_(False)
        found.requires_grad_()
        return torch.autograd.grad(model(**prompts)[0].sin().sum(), found)

    model = tiny("gpt_oss") if name == "sinks" else t5("sdpa").encoder
    assert_close(*map(gradient, pair(model)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_position_bias_and_cross_attention(prompts, implementation, calls):
    models = pair(t5(implementation))
    assert_close(*(generated(model, prompts) for model in models), **CLOSE)
    with torch.no_grad():
        ids = prompts["input_ids"]
        assert_close(*(model(ids, decoder_input_ids=ids).logits for model in models), **CLOSE)
    assert calls["attention"] == (1 + 4 * 2 + 3 if implementation == "sdpa" else 0)


@torch.no_grad()
def test_eager_attention_still_gives_its_weights(tiny, prompts):
    model = tiny("llama")
    model.set_attn_implementation("eager")
    got, expected = (m(**prompts, output_attentions=True).attentions for m in pair(model))
    assert len(got) == 2
    assert_close(got, expected, **CLOSE)


def test_another_implementation_of_attention_is_kept(tiny):
    model = tiny("llama")
    model.set_attn_implementation("flex_attention")
    left = htt.report(htt.accelerate(model)).left
    assert left["model.layers.0.self_attn"] == "its attention implementation is 'flex_attention'"
    assert model.config._attn_implementation == "flex_attention"


@torch.no_grad()
def test_a_skipped_layer_and_a_model_with_the_same_config_stay_on_pytorch(tiny, prompts, calls):
    model = tiny("llama")
    twin = type(model)(model.config).eval()
    twin.load_state_dict(model.state_dict())
    expected = model(**prompts).logits
    assert_close(htt.accelerate(model, skip="layers.0")(**prompts).logits[0], expected[0], **CLOSE)
    assert torch.equal(twin(**prompts).logits, expected)
    assert calls == {"attention": 1, "linear": 7 + 1}


@torch.no_grad()
def test_an_option_that_only_the_model_knows_is_not_dropped(tiny, prompts, monkeypatch, calls):
    def eager(module, query, key, value, attention_mask, gain=None, **kwargs):
        return query.transpose(1, 2) * gain, None

    model = tiny("gemma2")
    monkeypatch.setattr(f"{type(model).__module__}.eager_attention_forward", eager)
    assert_close(*(m(**prompts, gain=2.0).logits for m in pair(model)), **CLOSE)
    assert not calls["attention"]


@pytest.mark.parametrize("weights", [None, "float8_e4m3fn"])
@torch.no_grad()
def test_a_model_compiles_to_one_graph(tiny, prompts, weights, calls):
    torch.compiler.reset()
    model = htt.accelerate(tiny("gpt2", n_layer=1), weights=weights)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(*(m(**prompts, use_cache=False).logits for m in (compiled, model)))
    assert calls == {"attention": 2, "linear": 10}


@pytest.mark.parametrize("name", ["gelu", "gelu_new", "gelu_pytorch_tanh", "norm"])
def test_norms_and_activations(name):
    from transformers.activations import ACT2FN
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    module = LlamaRMSNorm(8, eps=0.5) if name == "norm" else ACT2FN[name]
    for weight in module.parameters():
        weight.data.normal_()
    ours, stock = pair(module)
    x = 2 * torch.randn(8, 8)
    with torch.no_grad():
        for given in x, x.T, x[:0], x.double():
            assert_close(ours(given), stock(given), check_stride=True)
    assert htt.report(ours).replaced
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (ours, stock)))
