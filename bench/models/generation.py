"""Models that answer through `generate`, beside llama.cpp."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import halftile.torch as htt

from ..capture import PROSE
from . import llama_cpp, zoo
from .race import (
    ACCELERATE,
    FREEZE,
    LLAMA,
    STOCK,
    Contender,
    IsChosen,
    Model,
    Row,
    Target,
    calling,
    race,
    warm_up,
)

PROMPT, STEPS = 512, 12
PARTS = f"first token of {PROMPT}", "a later token"
FIRST_TOKEN = Target("Decoders, the first token", 3.0, STOCK)
# The arguments of `freeze` and `accelerate`, and llama.cpp's like types.
FORMS: dict[str, tuple[dict[str, Any], list[str]]] = {
    "bf16": ({}, ["F16", "BF16"]),
    "int8": ({"weights": "int8", "head": True}, ["Q8_0"]),
}
T5_ROW = f"flan-t5-small, 128 tokens in and {STEPS + 1} out"


@dataclass(frozen=True)
class Decoder:
    name: str
    load: zoo.Load
    file: str  # among llama.cpp's models
    passage: Callable[[int], tuple[str, list[int]]]  # of so many tokens
    token_targets: dict[str, float]
    repeats: int  # in one of llama.cpp's turns, as a short prompt would feel its fresh memory


def _smollm2_passage(count: int) -> tuple[str, list[int]]:
    tokens = zoo.tokenizer(zoo.SMOLLM2)(PROSE).input_ids[:count]
    return zoo.tokenizer(zoo.SMOLLM2).decode(tokens), tokens


def _byte_passage(count: int) -> tuple[str, list[int]]:
    text = PROSE.encode("ascii", "ignore")[:count]
    return text.decode(), list(text)


_smollm2 = zoo.pretrained(zoo.SMOLLM2, "ForCausalLM")
DECODERS = [
    Decoder("SmolLM2-135M", _smollm2, "smollm2", _smollm2_passage, {"bf16": 3.5, "int8": 6}, 2),
    Decoder("Qwen3-0.6B's shapes", zoo.qwen3, "qwen3", _byte_passage, {"bf16": 2.5, "int8": 4}, 1),
]


class _Stopwatch:
    """A streamer. It is given the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _generate(model: Model, prompt: list[int], **options: Any) -> Any:
    ids = torch.tensor([prompt])
    options |= {"max_new_tokens": STEPS + 1, "eos_token_id": None, "do_sample": False}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)


def _forced_logits(model: Model, prompt: list[int], tokens: list[int]) -> torch.Tensor:
    """Each step's logits, with the choices made for it, as rounding may change a free choice."""
    choices = iter([*tokens, 0])
    out = _generate(
        model,
        prompt,
        prefix_allowed_tokens_fn=lambda *_: [next(choices)],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return _centred(torch.cat(out.logits))


def _centred(logits: torch.Tensor) -> torch.Tensor:
    """Their mean changes no probability."""
    return logits.float() - logits.float().mean(-1, keepdim=True)


def parts(logits: torch.Tensor) -> list[torch.Tensor]:
    return list(_centred(logits).split([1, STEPS]))


def exact(model: Model, tokens: list[int]) -> list[torch.Tensor]:
    return parts(model(torch.tensor([tokens]), logits_to_keep=STEPS + 1).logits[0])


def contender(column: str, model: Model, tokens: list[int]) -> Contender:
    prompt, rest = tokens[:-STEPS], tokens[-STEPS:]

    def turn() -> list[float]:
        watch, start = _Stopwatch(), time.perf_counter()
        _generate(model, prompt, streamer=watch)
        _, first, *later = watch.times
        return [first - start, (later[-1] - first) / len(later)]

    warm_up(column, turn)
    return Contender(column, turn, lambda: parts(_forced_logits(model, prompt, rest)))


def _measure(decoder: Decoder, forms: list[str]) -> Iterator[Row]:
    """All forms race at once, so that stock PyTorch runs only once."""
    text, tokens = decoder.passage(PROMPT + STEPS)
    wide, load = decoder.load(torch.float32), partial(decoder.load, torch.bfloat16)
    models, peers = {STOCK: load()}, list[Contender]()
    for form in forms:
        options, types = FORMS[form]
        models[f"{ACCELERATE} {form}"] = htt.accelerate(load(), **options)
        models[f"{FREEZE} {form}"] = htt.freeze(load(), **options)
        peers += llama_cpp.contenders(
            f"{LLAMA} {form}", decoder.file, types, text, tokens, PROMPT, decoder.repeats, parts
        )
    with torch.inference_mode():
        ours = [contender(column, model, tokens) for column, model in models.items()]
        results = race(decoder.name, [*ours, *peers], exact(wide, tokens))
    for form in forms:
        later = Target(f"{decoder.name} in {form}, a token", decoder.token_targets[form], STOCK)
        for part, found, target in zip(PARTS, results, [FIRST_TOKEN, later]):
            own = {column: found[f"{column} {form}"] for column in (LLAMA, ACCELERATE, FREEZE)}
            yield Row(f"{decoder.name}, {form}, {part}", own | {STOCK: found[STOCK]}, target)


def _flan_t5() -> Row:
    load = zoo.pretrained(zoo.FLAN_T5, "ForSeq2SeqLM")
    prompt = zoo.texts(zoo.FLAN_T5, [128])["input_ids"][0].tolist()
    wide, narrow = load(torch.float32), partial(load, torch.bfloat16)
    models = {STOCK: narrow(), ACCELERATE: htt.accelerate(narrow()), FREEZE: htt.freeze(narrow())}
    answer = partial(_forced_logits, prompt=prompt, tokens=prompt[:STEPS])
    with torch.inference_mode():
        contenders = [
            calling(column, partial(_generate, model, prompt), partial(answer, model))
            for column, model in models.items()
        ]
        return Row(T5_ROW, race(T5_ROW, contenders, [answer(wide)])[0], None)


def rows(is_chosen: IsChosen) -> Iterator[Row]:
    for decoder in DECODERS:
        forms = [f for f in FORMS if any(is_chosen(f"{decoder.name}, {f}, {p}") for p in PARTS)]
        if forms:
            yield from (row for row in _measure(decoder, forms) if is_chosen(row.name))
    if is_chosen(T5_ROW):
        yield _flan_t5()
