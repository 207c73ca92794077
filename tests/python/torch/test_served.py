"""What is accelerated runs on halftile, and `report` says so."""

import importlib

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import halftile.torch as htt
from architectures import callable_transformer
from halftile.torch.ops import amx
from models import CLOSE, mlp, pair, quantized_pair

pytestmark = pytest.mark.filterwarnings("ignore")


def operators(call):
    with torch.no_grad(), torch.profiler.profile() as profile:
        call()
    return {event.name for event in profile.events() if event.name.startswith("halftile::")}


@pytest.mark.parametrize("weights", [None, "float8_e4m3fn"])
def test_autocast(weights, calls):
    model = nn.Sequential(nn.Conv1d(2, 2, 1, bias=False), mlp())
    models, x = quantized_pair(model) if weights else pair(model), torch.randn(3, 2, 12)
    with torch.autocast("cpu"):
        results = [model(x) for model in models]
    assert_close(*results, rtol=2**-6, atol=2**-6)
    assert calls == {"conv2d": 1, "linear": 2}
    results[0].sum().backward()
    assert calls["linear"] == (4 if weights else 6)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_trainer_in_bfloat16(tiny, tmp_path, checkpointing, calls):
    def train(model):
        options = dict(bf16=True, use_cpu=True, gradient_checkpointing=checkpointing)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, save_strategy="no", disable_tqdm=True, **options
        )
        adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
        return transformers.Trainer(adapted, arguments, train_dataset=rows).train().training_loss

    rows = [dict(input_ids=ids, labels=ids) for ids in torch.randint(3, 96, (2, 6))]
    ours, stock = map(train, pair(tiny("llama")))
    assert ours == pytest.approx(stock, rel=0.01)
    assert calls["attention"] == 2 * 2 * (1 + checkpointing)
    assert calls["linear"] > 2 * 2 * 15


@torch.no_grad()
def test_a_subclass_with_its_own_forward(calls):
    from timm.layers import Conv2dSame

    layers, x = pair(Conv2dSame(4, 8, 3, 2, bias=False)), torch.randn(2, 4, 10, 10)
    assert_close(*(layer(x) for layer in layers))
    assert (calls, htt.report(layers[0]).replaced) == ({"conv2d": 1}, {"": "convolution"})


@torch.no_grad()
def test_diffusers_attention(calls):
    from diffusers.models.attention_processor import Attention

    layers, x = pair(Attention(16, heads=2, dim_head=8)), torch.randn(1, 5, 16)
    assert_close(*(layer(x) for layer in layers))
    assert calls == {"linear": 4, "attention": 1}
    assert htt.report(layers[0]).replaced[""] == "attention"


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("options", [{}, dict(norm_first=True, activation="gelu")])
@torch.no_grad()
def test_a_padded_encoder(options, quantized, calls):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **options)
    models = (quantized_pair if quantized else pair)(nn.TransformerEncoder(layer, 2).eval())
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    assert_close(*(model(x, src_key_padding_mask=padding) for model in models), **CLOSE)
    assert calls == {"linear": 8, "attention": 2 if options else 4}  # or one for each sequence
    causal = torch.ones(5, 5).triu(1).bool()
    for masks in (causal, padding), (None, padding.flip(1)), (causal, padding.flip(1)):
        assert_close(*(model(x, *masks) for model in models), **CLOSE, equal_nan=True)
    assert not {"layers.0.self_attn", "layers.0.linear1"} & htt.report(models[0]).left.keys()


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ("linear1", {"linear": 3, "attention": 1}),
        ("linear?", {"linear": 2, "attention": 1}),
        ("self_attn", {"linear": 2}),
        ("out_proj", {"linear": 2}),
    ],
)
@torch.no_grad()
def test_a_skipped_part_of_an_encoder_layer(skip, expected, is_fused, calls):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True).train(not is_fused)
    models, x = pair(layer, skip=skip), torch.randn(2, 5, 16)
    assert_close(*(model(x) for model in models), **CLOSE)
    assert calls == expected
    assert ("self_attn" in htt.report(models[0]).replaced) == ("attention" in expected)


@pytest.mark.parametrize(
    ("kind", "name", "expected"),
    [
        ("gemma4_text", "self_attn", "attention"),
        ("llama4_text", "experts", "experts"),
        ("qwen3_moe", "experts", "experts"),
        ("qwen3_moe", "gate", "linear"),
    ],
)
def test_modules_that_call_operators_themselves(kind, name, expected):
    model, inputs = callable_transformer(kind)
    names = [key for key, _ in model.named_modules() if key.endswith(f".{name}")]
    operators(lambda: htt.accelerate(model)(**inputs))
    assert {htt.report(model).replaced[key] for key in names} == {expected}


NORMS = "gemma.Gemma gemma3.Gemma3 gemma4.Gemma4 qwen3.Qwen3 qwen3_next.Qwen3Next olmo2.Olmo2"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [*NORMS.split(), "gpt_oss.GptOss", "llama4.Llama4Text"])
@torch.no_grad()
def test_rms_norms(name, dtype):
    family, prefix = name.split(".")
    home = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    norm = getattr(home, f"{prefix}RMSNorm")(24, eps=0.1).to(dtype)
    norm.weight.normal_()
    (ours, stock), x = pair(norm), torch.randn(2, 3, 24, dtype=dtype)
    assert htt.report(ours).replaced == {"": "norm"}
    assert_close(ours(x), stock(x))
    assert operators(lambda: ours(x)) == {"halftile::rms_norm"}


@torch.no_grad()
def test_what_only_resembles_a_formula_is_left():
    from transformers.activations import ClippedGELUActivation, QuickGELUActivation
    from transformers.models.cohere.modeling_cohere import CohereLayerNorm

    x = 30 * torch.randn(3, 24)
    for module in CohereLayerNorm(24), QuickGELUActivation(), ClippedGELUActivation(-10, 10):
        ours, stock = pair(module)
        assert_close(ours(x), stock(x))
        assert "halftile::rms_norm" not in operators(lambda ours=ours: ours(x))


@torch.no_grad()
def test_the_report_follows_the_model(tiny, prompts):
    model, attention = tiny("llama"), "model.layers.0.self_attn"
    assert set(htt.report(model).left.values()) == {"it is not accelerated"}
    report = htt.report(htt.accelerate(model))
    assert report.left == {"model.embed_tokens": "halftile replaces none of its operators"}
    assert report.replaced[attention] == "attention"
    model.set_attn_implementation("eager")
    model(**prompts)
    reason = "its attention implementation is 'eager'; its products run on halftile"
    assert htt.report(model).left[attention] == reason
    model.lm_head = nn.Linear(64, 2)
    assert htt.report(model).replaced["lm_head"] == "linear"
    assert htt.report(model.double()).left["lm_head"] == "its weights are torch.float64 on cpu"


class Tagged(nn.Parameter):
    pass


def with_weight(layer, convert):
    layer.weight = convert(layer.weight.detach())
    return layer


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: nn.RMSNorm([2, 8]), "halftile has no norm over several axes"),
        (lambda: with_weight(nn.Conv1d(2, 2, 1), Tagged), "its weights are Tagged"),
        (
            lambda: with_weight(nn.Linear(8, 8, False), lambda w: nn.Parameter(w.to_sparse_csr())),
            "its weights are torch.sparse_csr",
        ),
    ],
)
def test_the_report_leaves_what_has_no_kernel(build, reason):
    layer = htt.accelerate(build())
    for _ in range(2):
        assert str(htt.report(layer)).startswith(f"left the model: {reason}")
        assert not operators(lambda: layer(torch.randn(2, 8)))


def test_the_report_follows_a_subclass_that_passes_plain_values_on():
    layer = htt.accelerate(with_weight(nn.Linear(8, 8, False), Tagged))
    assert operators(lambda: layer(torch.randn(2, 8))) == {"halftile::linear"}
    assert htt.report(layer).replaced == {"": "linear"}


def test_the_report_lists_weights_that_are_not_parameters():
    packed = torch.ao.nn.quantized
    model = nn.Sequential(packed.Linear(4, 4), packed.Conv2d(4, 4, 1), nn.Module(), nn.Module())
    model[2].register_buffer("codes", torch.ones(4, dtype=torch.int32))
    model[3].register_buffer("scratch", torch.ones(4), persistent=False)
    report = htt.report(htt.accelerate(model))
    assert not report.replaced
    assert report.left.keys() & {*"0123"} == {*"012"}


@torch.no_grad()
def test_the_report_of_a_script_names_the_module_that_is_called():
    model = htt.accelerate(torch.jit._script.script(mlp()))
    assert operators(lambda: model(torch.ones(2, 12))) == {"halftile::linear"}
    report = htt.report(model)
    assert report.replaced.keys() == {""}
    assert report.left["0"] == "it holds weights for other modules, and is not called"


def test_the_report_says_what_amx_may_keep(monkeypatch):
    def kinds(dtype, **options):
        model = nn.Sequential(nn.Linear(4, 4), nn.RMSNorm(4)).to(dtype)
        return [*htt.report(htt.accelerate(model, **options)).replaced.values()]

    monkeypatch.setattr(amx, "HAS_AMX", True)
    assert kinds(torch.bfloat16) == ["linear, except where PyTorch's AMX is faster", "norm"]
    assert kinds(torch.bfloat16, math="strict") == kinds(torch.float16) == ["linear", "norm"]
    assert kinds(torch.bfloat16, weights="float8_e4m3fn") == ["linear, float8_e4m3fn", "norm"]


@pytest.mark.parametrize(
    ("rows", "dtype", "options", "is_left"),
    [
        (64, torch.bfloat16, {}, True),
        (1, torch.bfloat16, {}, False),
        (64, torch.float16, {}, False),
        (64, torch.bfloat16, dict(math="strict"), False),
        (64, torch.bfloat16, dict(weights="float8_e4m3fn"), False),
    ],
)
@torch.no_grad()
def test_amx_gets_only_many_rows_of_plain_bfloat16(rows, dtype, options, is_left, calls):
    layer = htt.accelerate(nn.Linear(512, 512, dtype=dtype), **options)
    x = torch.randn(rows, 512, dtype=dtype)
    expected = x.float() @ (layer.weight + 0).float().T + layer.bias
    assert_close(layer(x).float(), expected, rtol=2**-7, atol=2**-7)
    assert calls["linear"] == (0 if is_left and amx.HAS_AMX else 1)
