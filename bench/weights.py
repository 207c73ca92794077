"""The size, loss and speed of each type of weights, in whole models: `make bench ONLY=weights`."""

import argparse
import copy
from functools import partial
from typing import Any

import halftile as ht

from . import environment

if __name__ == "__main__":
    environment.establish(ht.get_num_threads(), tune_malloc=False)  # before torch loads

import torch
import transformers

import halftile.torch as htt

from . import capture, page
from .timer import best_time

PAGE = page.DOCS / "pytorch.md"
MODELS = {"SmolLM2": capture.MODELS["smollm2"][0], "GPT-2": capture.MODELS["gpt2"][0]}
# The arguments of `accelerate`.
FORMS: list[dict[str, Any]] = [
    {"weights": "float8_e4m3fn"},
    {"weights": "int8"},
    {"weights": "int8", "head": True},
    {"weights": "int4"},
    {"weights": "int4", "zero_point": True},
    {"weights": "int4", "group_size": 128},
    {"weights": "int4", "head": "int8"},
    {"weights": "int4", "head": True},
    {"weights": "mxfp4"},
    {"weights": "nvfp4"},
]
PROMPT, NEW_TOKENS = 256, 8
SECONDS = 0.5
# Of the logits, against PyTorch's in float32 on the same weights. bfloat16 alone costs a tenth on
# SmolLM2's first token.
WORST_ERROR = 0.25

Model = Any


def label(form: dict[str, Any]) -> str:
    others = (f"{name}={value!r}" for name, value in form.items() if name != "weights")
    return f"`{', '.join([repr(form['weights']), *others])}`".replace("'", '"')


def load(name: str, dtype: torch.dtype) -> Model:
    return transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=dtype)


def megabytes(model: Model) -> str:
    return f"{sum(weight.nbytes for weight in model.parameters()) / 1e6:.0f}"


def bits(form: dict[str, Any]) -> str:
    weight = htt.accelerate(torch.nn.Linear(1024, 128), **form).weight
    return f"{8 * weight.nbytes / weight.numel():.3g}"


def divergences(name: str) -> list[float]:
    """KL of the next token from float32's, for the model in bfloat16 and then each form."""
    model, ids = load(name, torch.float32), capture.text(MODELS[name])["input_ids"]

    @torch.inference_mode()
    def predict(model: Model) -> torch.Tensor:
        logits: torch.Tensor = model(ids).logits[0]
        return logits.float().log_softmax(-1)

    def divergence(model: Model) -> float:
        return float((exact.exp() * (exact - predict(model))).sum(-1).mean())

    exact = predict(model)
    quantized = (htt.accelerate(copy.deepcopy(model), **form) for form in FORMS)
    return [divergence(htt.accelerate(load(name, torch.bfloat16))), *map(divergence, quantized)]


def loss_table() -> str:
    wide = load("SmolLM2", torch.bfloat16)
    rows = [["none: bfloat16", "16", megabytes(wide)]]
    for form in FORMS:
        rows.append(
            [label(form), bits(form), megabytes(htt.accelerate(copy.deepcopy(wide), **form))]
        )
    for name in MODELS:
        for row, divergence in zip(rows, divergences(name)):
            row.append(f"{divergence:#.2g}")
    return page.table(["`weights=`", "Bits", "SmolLM2, MB", *(f"{n}, KL" for n in MODELS)], rows)


def large_decoder() -> Model:
    """Random weights: two of Llama 3.2 1B's 16 layers, and as large a share of its vocabulary."""
    sizes: Any = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
    sizes |= {"num_hidden_layers": 2, "vocab_size": 16032, "tie_word_embeddings": True}
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16().eval()


def read_prompt(model: Model, ids: torch.Tensor) -> torch.Tensor:
    logits: torch.Tensor = model(ids, logits_to_keep=1).logits
    return logits.float()


def generate(model: Model, ids: torch.Tensor) -> None:
    model.generate(
        ids[:, :1], min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False
    )


@torch.inference_mode()
def rates(wide: Model, form: dict[str, Any], ids: torch.Tensor) -> list[str]:
    """Tokens a second: a prompt under two kinds of `math`, and generating under the second."""
    model, stock = htt.accelerate(copy.deepcopy(wide), **form), copy.deepcopy(wide).float()
    for weight, rounded in zip(stock.parameters(), model.parameters(), strict=True):
        weight.copy_(rounded.float())
    answers = [(some, read_prompt(stock, some)) for some in (ids, ids[:, :1])]
    found = []
    for math in "default", "int8":
        htt.accelerate(model, math=math)
        for some, expected in answers:
            error = float((read_prompt(model, some) - expected).norm() / expected.norm())
            if not error < WORST_ERROR:
                raise SystemExit(f"a model's logits are wrong, by {error:.2g} of the result")
        found.append(PROMPT / best_time([partial(read_prompt, model, ids)], SECONDS))
    found.append(NEW_TOKENS / best_time([partial(generate, model, ids)], SECONDS))
    return [f"{rate:.0f}" for rate in found]


def speed_table() -> str:
    rows = [["none: bfloat16"], *([label(form)] for form in FORMS)]
    header, text = ["`weights=`"], capture.text(MODELS["SmolLM2"])["input_ids"][:, :PROMPT]
    for name, model in ("SmolLM2", load("SmolLM2", torch.bfloat16)), ("1B", large_decoder()):
        header += [f"{name}: prompt", 'with `"int8"`', "generating"]
        ids = text % model.config.vocab_size
        for row, form in zip(rows, [{}, *FORMS]):
            row += rates(model, form, ids)
    return (
        f"Tokens a second with {ht.get_num_threads()} threads of {page.cpu_name()} ({ht.isa()}), "
        f"under PyTorch {torch.__version__} and transformers {transformers.__version__}:\n\n"
        f"{page.table(header, rows)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench.weights", description=__doc__)
    parser.add_argument("--rows", choices=["loss", "speed"], help="only this table")
    chosen = parser.parse_args().rows
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name, table in ("loss", loss_table), ("speed", speed_table):
        if chosen in (None, name):
            page.publish(f"weights-{name}", table(), PAGE)


if __name__ == "__main__":
    main()
