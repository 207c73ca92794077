"""Whole models under PyTorch, with and without halftile.torch: `make bench ONLY=models`."""

import argparse
import copy
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import halftile as ht

from . import environment

if __name__ == "__main__":
    environment.establish(ht.get_num_threads())  # before torch loads

import onnxruntime
import torch
import transformers

import halftile.torch as htt

from . import capture, page
from .timer import best_time

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
FP8 = "float8_e4m3fn"
SECONDS = 0.6
WORST_ERROR = 0.3  # of a model's output, relative to float32's; more is a wrong answer
NEW_TOKENS = 12
BATCH = "SmolLM2-135M in bf16, `generate_batch`: 16 prompts of 35 to 1,000 tokens, and 32 new ones"

Model = Any
Run = Callable[[Model], torch.Tensor]


@dataclass
class Workload:
    name: str
    load: Callable[[], Model]
    run: Run
    units: int = 1  # that one run's time is divided by
    exported: torch.Tensor | None = None  # the input, for a model that ONNX Runtime runs too


def pretrained(kind: Any, name: str) -> Callable[[], Model]:
    return lambda: kind.from_pretrained(name, dtype=torch.float32)


def forward(**inputs: torch.Tensor) -> Run:
    def run(model: Model) -> torch.Tensor:
        given = {k: x.to(model.dtype) if x.is_floating_point() else x for k, x in inputs.items()}
        out: torch.Tensor = model(**given)[0]
        return out

    return run


def generate(model: Model) -> torch.Tensor:
    """Gives the first token's logits, which do not depend on any choice."""
    out = model.generate(
        torch.tensor([[464, 1438, 286, 262]]),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logits: torch.Tensor = out.logits[0]
    return logits


def large_decoder() -> Model:
    """Random weights: three of Llama 3 8B's 32 layers, and as large a share of its vocabulary."""
    sizes: Any = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 12032}
    config = transformers.LlamaConfig(hidden_size=4096, num_hidden_layers=3, **sizes)
    with torch.device("meta"):
        model: Model = transformers.LlamaForCausalLM(config)
    model.to_empty(device="cpu").model.rotary_emb.__init__(config)
    noise = torch.randn(2**26, generator=torch.Generator().manual_seed(0)) / 100
    for index, weight in enumerate(model.parameters()):
        values = noise[index : index + weight.numel()].view_as(weight)
        weight.data = values if weight.ndim == 2 else 1 + values
    return model.eval()


def workloads() -> Iterator[Workload]:
    names = {key: name for key, (name, _) in capture.MODELS.items()}
    classifier, decoder = (
        transformers.AutoModelForImageClassification,
        transformers.AutoModelForCausalLM,
    )
    image = capture.photograph(names["vit"])["pixel_values"]
    yield Workload(
        "ViT-B/16, one image",
        pretrained(classifier, names["vit"]),
        forward(pixel_values=image),
        exported=image,
    )

    ids = capture.text(names["bert"])["input_ids"][0, :256].view(2, 128)
    mask = torch.arange(128) < torch.tensor([[128], [90]])
    bert = pretrained(transformers.AutoModel, names["bert"])
    yield Workload("BERT, 2 x 128 padded", bert, forward(input_ids=ids, attention_mask=mask))

    whisper = pretrained(transformers.AutoModel, names["whisper"])
    sound = forward(input_features=capture.speech(names["whisper"])["input_features"])
    yield Workload("Whisper-tiny's encoder", lambda: whisper().encoder, sound)

    resnet = pretrained(classifier, "microsoft/resnet-50")
    yield Workload("ResNet-50, one image", resnet, forward(pixel_values=image.contiguous()))
    yield Workload(
        "ResNet-50, channels last",
        lambda: resnet().to(memory_format=torch.channels_last),
        forward(pixel_values=image.contiguous(memory_format=torch.channels_last)),
    )

    yield Workload("GPT-2, a token", pretrained(decoder, names["gpt2"]), generate, NEW_TOKENS)
    smollm2 = pretrained(decoder, names["smollm2"])
    yield Workload("SmolLM2-135M, a token", smollm2, generate, NEW_TOKENS)
    yield Workload("750M-weight decoder, a token", large_decoder, generate, NEW_TOKENS)


def variants(model: Model) -> Iterator[tuple[str, Model]]:
    """Each is accelerated in place after it has been timed, so all read the same memory."""
    for label, dtype in TYPES.items():
        cast = copy.deepcopy(model)
        for weight in cast.parameters():  # the large decoder's are views of one tensor
            weight.data = weight.data.to(dtype, copy=True)
        yield f"PyTorch {label}", cast.to(dtype)
        yield label, htt.accelerate(cast)
        if dtype is torch.float16:
            yield "f16 fast", htt.accelerate(cast, math="fast")
        if dtype is torch.bfloat16:
            htt.accelerate(cast, weights=FP8)
            if f"linear, {FP8}" in htt.report(cast).replaced.values():
                yield "FP8", cast


def on_onnx_runtime(model: Model, given: torch.Tensor) -> Callable[[], torch.Tensor]:
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(model, (given,), verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = ht.get_num_threads()
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    inputs = {session.get_inputs()[0].name: given.contiguous().numpy()}
    return lambda: torch.from_numpy(session.run(None, inputs)[0])


def measure(work: Workload) -> dict[str, float]:
    model = work.load()
    times: dict[str, float] = {}

    def record(label: str, run: Callable[[], torch.Tensor]) -> None:
        with torch.inference_mode():
            error = float((run() - exact).norm() / exact.norm())
            if not error < WORST_ERROR:
                raise SystemExit(f"{work.name}: {label} is wrong, by {error:.2g} of the result")
            times[label] = best_time([run], SECONDS) / work.units

    with torch.inference_mode():
        exact = work.run(model)
    for label, variant in variants(model):
        record(label, partial(work.run, variant))
    if work.exported is not None:
        record("ONNX Runtime", on_onnx_runtime(model, work.exported))
    return times


def model_tables(chosen: re.Pattern[str]) -> str:
    stock, ours = [f"PyTorch {label}" for label in TYPES], [*TYPES, "f16 fast", "FP8"]
    columns = [*stock, "ONNX Runtime", *ours]
    durations, ratios = [], []
    for work in filter(lambda work: chosen.search(work.name), workloads()):
        times = measure(work)
        durations.append(
            [work.name, *(page.duration(times[c]) if c in times else "" for c in columns)]
        )
        best = min(times[c] for c in stock) / min(times[c] for c in ours if c in times)
        same = [times[f"PyTorch {label}"] / times[label] for label in TYPES]
        ratios.append([work.name, *(f"{ratio:.2f}" for ratio in (*same, best))])
    return (
        f"{page.table(['Model', *columns], durations)}\n\n"
        "PyTorch's time over halftile's, at the same type and at the best of each:\n\n"
        f"{page.table(['Model', *TYPES, 'best'], ratios)}"
    )


def adamw_step(kind: Any, dtype: torch.dtype, size: int, **options: bool) -> float:
    parameter = torch.randn(size, dtype=dtype)
    parameter.grad = torch.randn_like(parameter)
    optimizer = kind([parameter], **options)
    optimizer.step()  # makes the state
    return best_time([optimizer.step], SECONDS)


@torch.inference_mode()
def layer_call(change: Callable[[Model], Model]) -> float:
    layer = change(torch.nn.Linear(16, 16, dtype=torch.bfloat16))
    return best_time([partial(layer, torch.ones(1, 1, 16, dtype=torch.bfloat16))], SECONDS / 4)


def batch_times() -> tuple[float, float]:
    name, _ = capture.MODELS["smollm2"]
    model: Model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    text = capture.text(name)["input_ids"][0].tolist() * 4
    # Each starts elsewhere, so that none shares a prefix.
    prompts = [text[7 * i :][: round(1000 * 0.8**i)] for i in range(16)]
    kinds: Any = transformers
    generation = kinds.GenerationConfig(max_new_tokens=32, do_sample=False, eos_token_id=-1)
    # Left alone, the cache is most of the memory, and clearing it is much of the time.
    sizes = kinds.ContinuousBatchingConfig(num_blocks=64, auto_switch_to_flash=False)
    firsts: list[list[int]] = []

    def run() -> None:
        results = model.generate_batch(prompts, generation, sizes).values()
        if [len(result.generated_tokens) for result in results] != [32] * len(prompts):
            raise SystemExit("generate_batch failed")  # it only logs its errors
        firsts.append([result.generated_tokens[0] for result in results])

    stock = best_time([run], SECONDS)
    htt.accelerate(model)
    ours = best_time([run], SECONDS)
    if sum(a != b for a, b in zip(firsts[0], firsts[-1])) > WORST_ERROR * len(prompts):
        raise SystemExit("generate_batch gives other tokens after accelerate")
    return stock, ours


def parts_table(chosen: re.Pattern[str]) -> str:
    pairs = {
        f"AdamW on 2^{power} weights: fused f32, and stochastic bf16": (
            adamw_step(torch.optim.AdamW, torch.float32, 2**power, fused=True),
            adamw_step(htt.optim.AdamW, torch.bfloat16, 2**power),
        )
        for power in (20, 26)
    }
    stock = layer_call(lambda layer: layer)
    pairs["A call of a 16 x 16 bf16 linear module"] = stock, layer_call(htt.accelerate)
    quantize = partial(htt.accelerate, weights=FP8)
    pairs["The same with FP8 weights"] = stock, layer_call(quantize)
    if chosen.search(BATCH):
        pairs[BATCH] = batch_times()
    rows = [[name, *map(page.duration, (a, b)), f"{a / b:.2f}"] for name, (a, b) in pairs.items()]
    return page.table(["Work", "PyTorch", "halftile", "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench.models", description=__doc__)
    parser.add_argument("--rows", type=re.compile, default="", help="a pattern in a model's row")
    chosen = parser.parse_args().rows
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    onnxruntime.disable_telemetry_events()
    text = (
        f"Eager PyTorch {torch.__version__} and transformers "
        f"{transformers.__version__}, with {ht.get_num_threads()} threads of {page.cpu_name()}. "
        "The last five columns are after `accelerate`; FP8 weights have bf16 activations.\n\n"
        f"{model_tables(chosen)}\n\n{parts_table(chosen)}"
    )
    if chosen.pattern:  # the page holds whole tables only
        print(text)
    else:
        page.publish("models", text)


if __name__ == "__main__":
    main()
