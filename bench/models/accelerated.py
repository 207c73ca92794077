"""`accelerate` at other types than bf16, and the other parts of halftile.torch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers

import halftile.torch as htt

from .. import capture, page
from ..timer import best_time
from . import forward, generation, zoo
from .race import TURN_SECONDS, WORST_ERROR, Contender, IsChosen, Model, race

FP8 = "float8_e4m3fn"
# Each column's type, and its arguments of `accelerate`.
VARIANTS: dict[str, tuple[torch.dtype, dict[str, Any] | None]] = {
    "PyTorch f32": (torch.float32, None),
    "f32": (torch.float32, {}),
    "PyTorch f16": (torch.float16, None),
    "f16": (torch.float16, {}),
    "f16 fast": (torch.float16, {"math": "fast"}),
    "FP8": (torch.bfloat16, {"weights": FP8}),
}
ROUNDS = 2  # stock f16 is slow
SECONDS = 4 * TURN_SECONDS
PROMPTS, NEW_TOKENS = 8, 16

Enter = Callable[[str, Model, torch.dtype], Contender]


def _types_row(
    name: str, load: zoo.Load, enter: Enter, exact: Callable[[Model], list[torch.Tensor]]
) -> list[str]:
    models = {
        column: load(dtype) if options is None else htt.accelerate(load(dtype), **options)
        for column, (dtype, options) in VARIANTS.items()
    }
    with torch.inference_mode():
        contenders = [enter(column, model, VARIANTS[column][0]) for column, model in models.items()]
        found = race(name, contenders, exact(models["PyTorch f32"]), ROUNDS)[-1]
    ratios = (found[f"PyTorch {kind}"].seconds / found[kind].seconds for kind in ("f32", "f16"))
    return [name, *(found[column].cell for column in VARIANTS), *(f"{r:.2f}" for r in ratios)]


def _types_rows(is_chosen: IsChosen) -> Iterator[list[str]]:
    if is_chosen(name := "ViT-B/16 by type, one image"):
        image = zoo.images(1)
        yield _types_row(
            name,
            zoo.pretrained(zoo.VIT, "ForImageClassification"),
            lambda column, model, dtype: forward.contender(column, model, image, dtype),
            lambda model: [forward.exact(model, image)],
        )
    if is_chosen(name := "SmolLM2-135M by type, a token"):
        tokens = capture.text(zoo.SMOLLM2)["input_ids"][0, : 4 + generation.STEPS].tolist()
        yield _types_row(
            name,
            zoo.pretrained(zoo.SMOLLM2, "ForCausalLM"),
            lambda column, model, _: generation.contender(column, model, tokens),
            lambda model: generation.exact(model, tokens),
        )


def types_table(is_chosen: IsChosen) -> str:
    rows = list(_types_rows(is_chosen))
    return page.table(["Model", *VARIANTS, "f32's ratio", "f16's ratio"], rows) if rows else ""


def _adamw_times(size: int) -> list[float]:
    def step(kind: Any, dtype: torch.dtype, **options: bool) -> float:
        parameter = torch.randn(size, dtype=dtype)
        parameter.grad = torch.randn_like(parameter)
        optimizer = kind([parameter], **options)
        optimizer.step()  # makes the state
        return best_time([optimizer.step], SECONDS)

    return [
        step(torch.optim.AdamW, torch.float32, fused=True),
        step(htt.optim.AdamW, torch.bfloat16),
    ]


def _layer_times(**options: Any) -> list[float]:
    stock, ours = (torch.nn.Linear(16, 16, dtype=torch.bfloat16) for _ in range(2))
    layers, x = [stock, htt.accelerate(ours, **options)], torch.ones(1, 1, 16, dtype=torch.bfloat16)
    with torch.inference_mode():
        return [best_time([partial(layer, x)], TURN_SECONDS) for layer in layers]


def _batch_times() -> list[float]:
    model = zoo.pretrained(zoo.SMOLLM2, "ForCausalLM")(torch.bfloat16)
    text = capture.text(zoo.SMOLLM2)["input_ids"][0].tolist() * 4
    # Each starts elsewhere, so that none shares a prefix.
    prompts = [text[7 * i :][: round(1000 * 0.62**i)] for i in range(PROMPTS)]
    kinds: Any = transformers
    settings = kinds.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    # Left alone, the cache is most of the memory, and clearing it is much of the time.
    sizes = kinds.ContinuousBatchingConfig(num_blocks=64, auto_switch_to_flash=False)
    firsts: list[list[int]] = []

    def run() -> None:
        results = model.generate_batch(prompts, settings, sizes).values()
        if [len(result.generated_tokens) for result in results] != [NEW_TOKENS] * PROMPTS:
            raise SystemExit("bench: generate_batch failed")  # it only logs its errors
        firsts.append([result.generated_tokens[0] for result in results])

    stock = best_time([run], SECONDS)
    htt.accelerate(model)
    ours = best_time([run], SECONDS)
    if sum(a != b for a, b in zip(firsts[0], firsts[-1])) > WORST_ERROR * PROMPTS:
        raise SystemExit("bench: generate_batch gives other tokens after accelerate")
    return [stock, ours]


PARTS: dict[str, Callable[[], list[float]]] = {
    "AdamW on 2^20 weights: fused f32, and stochastic bf16": partial(_adamw_times, 2**20),
    "AdamW on 2^26 weights: fused f32, and stochastic bf16": partial(_adamw_times, 2**26),
    "A call of a 16 × 16 bf16 linear module": _layer_times,
    "The same with FP8 weights": partial(_layer_times, weights=FP8),
    f"SmolLM2's `generate_batch` in bf16: {PROMPTS} prompts of 35 to 1,000 tokens, "
    f"and {NEW_TOKENS} new ones": _batch_times,
}


def parts_table(is_chosen: IsChosen) -> str:
    pairs = {name: times() for name, times in PARTS.items() if is_chosen(name)}
    rows = [[name, *map(page.duration, (a, b)), f"{a / b:.2f}"] for name, (a, b) in pairs.items()]
    return page.table(["Work", "PyTorch", "halftile", "Ratio"], rows) if rows else ""
