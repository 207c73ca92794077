"""Accuracy on published models. `-m exhaustive` runs the rest, and `-s` shows the figures."""

import copy
from functools import partial
from pydoc_data.topics import topics

import pytest
import skimage.data
import torch
import transformers
from torch.nn.functional import interpolate
from torch.utils._python_dispatch import TorchDispatchMode

import halftile.torch as htt
from halftile.torch.quantized.tensor import has_codes

aten = torch.ops.aten

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MPNET, VIT = "sentence-transformers/all-mpnet-base-v2", "google/vit-base-patch16-224"
WORDS = " ".join(topics[name] for name in ("execmodel", "objects", "exceptions")).split()
WORDS = [word.strip('*"') for word in WORDS if any(map(str.isalpha, word))]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def sentences(name, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [" ".join(WORDS[5:35]), " ".join(WORDS[100:118])]
    return tokenizer(texts, padding=True, return_tensors="pt")


def two_photos(model):
    photos = skimage.data.astronaut(), skimage.data.chelsea()
    pixels = [torch.from_numpy(photo).permute(2, 0, 1)[None] / 127.5 - 1 for photo in photos]
    batch = torch.cat([interpolate(p, (224, 224), mode="bilinear", antialias=True) for p in pixels])
    return batch.to(model.dtype)


def classify(model):
    return model(two_photos(model)).logits


def see_patches(model):
    """Every patch, as the error in one photo's logits varies by a third with the last bits."""
    return model.vit(two_photos(model)[:1]).last_hidden_state


def encode(model):
    batch = sentences(model.name_or_path, "right")
    return model(**batch).last_hidden_state[batch.attention_mask.bool()]


def continue_text(model):
    """A padded batch, and then six tokens one at a time from the cache."""
    batch = sentences(model.name_or_path, "left")
    ids, mask = batch.input_ids, batch.attention_mask
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    cache, logits, start = transformers.DynamicCache(config=model.config), [], 0
    for end in range(ids.shape[1] - 6, ids.shape[1] + 1):
        step = dict(attention_mask=mask[:, :end], position_ids=positions[:, start:end])
        logits.append(model(ids[:, start:end], past_key_values=cache, **step).logits)
        start = end
    return torch.cat(logits, 1)[mask.bool()]


def transcribe(model):
    seconds = torch.arange(80_000) / 16_000
    hum = sum(
        torch.sin(800 * n * (seconds + 0.02 * torch.sin(9 * seconds))) / n for n in range(1, 20)
    )
    processor = transformers.WhisperProcessor.from_pretrained(model.name_or_path)
    given = processor(
        audio=hum.numpy(), text=" ".join(WORDS[:20]), sampling_rate=16_000, return_tensors="pt"
    )
    return model(given.input_features.to(model.dtype), decoder_input_ids=given.labels).logits


MODELS = [
    ("microsoft/resnet-50", "AutoModelForImageClassification", classify),
    (GPT2, "AutoModelForCausalLM", continue_text),
    slow(VIT, "AutoModelForImageClassification", classify),
    slow("google-bert/bert-base-uncased", "AutoModel", encode),
    slow(SMOLLM2, "AutoModelForCausalLM", continue_text),
    slow("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", transcribe),
]


@pytest.mark.parametrize(("name", "kind", "run"), MODELS)
@torch.inference_mode()
def test_16_bit_outputs_are_as_near_float32_as_pytorchs(name, kind, run):
    load = getattr(transformers, kind).from_pretrained
    exact = run(load(name, dtype=torch.float32))
    for dtype in torch.bfloat16, torch.float16:
        model = load(name, dtype=dtype)
        stock = (run(model) - exact).norm() / exact.norm()
        ours = (run(htt.accelerate(model)) - exact).norm() / exact.norm()
        print(f"{name} {dtype}: {ours:.2e} against PyTorch's {stock:.2e}")
        left = [model.get_submodule(name) for name in htt.report(model).left]
        assert not any(isinstance(module, torch.nn.Linear | torch.nn.Conv2d) for module in left)
        assert ours <= 1.5 * stock


# Not GPT-2, whose error is nearly all the rounding of its large logits, nor ResNet-50 in float16.
# There the two are level, so chance decides.
@pytest.mark.parametrize(
    ("name", "kind", "run", "dtypes"),
    [
        (*MODELS[0], [torch.bfloat16]),
        (SMOLLM2, "AutoModelForCausalLM", continue_text, [torch.bfloat16]),
        *(slow(*model.values, [torch.bfloat16, torch.float16]) for model in MODELS[2:]),
    ],
)
@torch.inference_mode()
def test_a_frozen_model_adds_no_more_error_than_pytorch(name, kind, run, dtypes):
    """Against float32 on the same weights. Their rounding is common to both, and on a few inputs
    it is chance whose errors cancel more of it."""
    for dtype in dtypes:
        model = getattr(transformers, kind).from_pretrained(name, dtype=dtype)
        exact = run(copy.deepcopy(model).float())
        stock, ours = distance(run(model), exact), distance(run(htt.freeze(model)), exact)
        print(f"{name} {dtype}: {ours:.2e} against PyTorch's {stock:.2e}")
        assert ours <= stock and "" not in htt.report(model).left


def read_passage(model):
    """Enough tokens at once for the route of many rows."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    return model(torch.tensor([tokenizer(" ".join(WORDS[:150])).input_ids[:128]]))[0][0]


class WideSums(TorchDispatchMode):
    """Sums in float32, rounded once: what PyTorch does for bfloat16, but slowly on most CPUs."""

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        if operator.overloadpacket not in (aten.mm, aten.addmm, aten.bmm, aten.convolution):
            return operator(*args, **kwargs)
        wide = (each.float() if torch.is_tensor(each) else each for each in args)
        return operator(*wide, **kwargs).to(args[0].dtype)


def distance(got, exact):
    return float((got - exact).norm() / exact.norm())


def divergence(got, exact):
    """KL of the next token."""
    got, exact = got.double().log_softmax(-1), exact.double().log_softmax(-1)
    return float((exact.exp() * (exact - got)).sum(-1).mean())


@pytest.mark.parametrize(
    ("name", "kind", "run", "measure"),
    [
        (SMOLLM2, "AutoModelForCausalLM", read_passage, divergence),
        (GPT2, "AutoModelForCausalLM", read_passage, divergence),
        (MPNET, "AutoModel", read_passage, distance),
        (VIT, "AutoModelForImageClassification", see_patches, distance),
    ],
    ids=["smollm2", "gpt2", "mpnet", "vit"],
)
@torch.no_grad()
def test_int8_math_adds_no_more_error_than_bfloat16_has(name, kind, run, measure):
    """The weights are exact: each result is compared with PyTorch's on the same values."""
    load = partial(getattr(transformers, kind).from_pretrained, name)
    for weights, group in ("int8", -1), ("int4", 32), ("int4", 128):
        stock, ours = load(dtype=torch.float32), load(dtype=torch.float32)
        htt.accelerate(ours, weights=weights, group_size=group, math="int8")
        for weight, rounded in zip(stock.parameters(), ours.parameters(), strict=True):
            weight.data = rounded.data.dequantize() if has_codes(rounded) else weight.data
        exact = run(stock)
        error = measure(run(ours), exact)
        with WideSums():
            limit = measure(run(stock.bfloat16()), exact)
        print(f"{name} {weights}/{group}: {error:.2e} against bfloat16's {limit:.2e}")
        assert error <= limit


@pytest.mark.parametrize("name", [slow(GPT2), slow(SMOLLM2)])
@torch.inference_mode()
def test_fp8_perplexity_is_within_2_percent(name):
    ids = transformers.AutoTokenizer.from_pretrained(name)(" ".join(WORDS)).input_ids
    windows = torch.tensor(ids).unfold(0, 512, 512)[:, None]

    def perplexity(model):
        return torch.stack([model(window, labels=window).loss for window in windows]).mean().exp()

    model = htt.from_pretrained(name, dtype=torch.float16)
    wide = perplexity(model)
    narrow = perplexity(htt.accelerate(model, weights="float8_e4m3fn"))
    print(f"{name}: {narrow:.3f} against {wide:.3f}, on {windows.numel()} tokens")
    assert narrow < 1.02 * wide
