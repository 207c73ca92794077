"""Runs llama.cpp's programs with and without the back end. `make test-llama` builds them."""

import os
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np

PROGRAMS, MODELS = Path("build-llama/bin"), Path("build-llama/models")
BACK_END = Path("build-llama/libggml-halftile.so").absolute()
WORDS = " ".join(topics[name] for name in ("execmodel", "objects", "exceptions")).split()
WORDS = [word.strip('*"') for word in WORDS if any(map(str.isalpha, word))]


def passage(words, first=0):
    return " ".join(WORDS[first : first + words])


def model(dtype):
    return MODELS / f"smollm2.{dtype}.gguf"


def environment(back_end):
    plain = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
    return plain | ({"GGML_BACKEND_PATH": str(back_end)} if back_end else {})


def run(program, *arguments, back_end=None):
    command = list(map(str, [PROGRAMS / program, *arguments]))
    done = subprocess.run(command, env=environment(back_end), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def widened(folder, file):
    """The same weights in f32. One file serves all tests in turn, as it is large."""
    wide = folder.parent / "wide.gguf"
    run("llama-quantize", "--allow-requantize", file, wide, "F32")
    return wide


def log_probabilities(folder, file, text, *arguments, back_end=None):
    """Of the token after each of the text's."""
    path = folder / "logits.gguf"
    done = run(
        "llama-results", "-m", file, "-p", text, "-o", path, "-v", *arguments, back_end=back_end
    )
    assert ("loaded halftile backend" in done.stderr) == bool(back_end)
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    logits = tensors["logits"].reshape(len(tensors["tokens"]), -1).astype(np.float64)
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def divergence(got, exact):
    return float((np.exp(exact) * (exact - got)).sum(-1).mean())
