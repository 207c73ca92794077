"""llama-server with the back end is as near its own answers in f32 as it is without."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from programs import BACK_END, PROGRAMS, environment, model, passage, widened

TYPES = ["F16", "Q8_0"]
CACHE_NOISE = 0.005  # in log probability, from the roundings of an f16 cache


@contextlib.contextmanager
def server(log, *arguments, back_end=None):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def post(path, **body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode()
        )
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))

    command = [PROGRAMS / "llama-server", "--port", port, "--verbosity", 4, *arguments]
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), env=environment(back_end), stderr=file)
    try:
        while "listening on" not in log.read_text() or "model loaded" not in log.read_text():
            assert process.poll() is None, log.read_text()[-3000:]
            time.sleep(0.1)
        assert ("loaded halftile backend" in log.read_text()) == bool(back_end)
        assert "set to disabled" not in log.read_text()
        yield post
    finally:
        process.kill()
        process.wait()


def continuation(post, first, prompt, more, **options):
    """A grammar dictates the tokens, so that a near tie cannot lead two servers apart."""
    tokens = post("tokenize", content=passage(prompt + more, first))["tokens"][: prompt + more]
    grammar = "root ::= " + " ".join(f"<[{token}]>" for token in tokens[prompt:])
    answer = post(
        "completion", prompt=tokens[:prompt], grammar=grammar, n_predict=more, n_probs=5, **options
    )
    steps = answer["completion_probabilities"]
    assert [step["id"] for step in steps] == tokens[prompt:]
    return answer, np.array([[top["logprob"] for top in step["top_logprobs"]] for step in steps])


def distance(a, b):
    return np.abs(a - b).mean()


def check(folder, ask, dtype, *flags):
    """`ask` gives a list of arrays. Returns the exact ones."""
    answers, file = [], model(dtype)
    for each, back_end in (widened(folder, file), None), (file, None), (file, BACK_END):
        with server(folder / "log", "-m", each, *flags, back_end=back_end) as post:
            answers.append(ask(post))
    for exact, stock, ours in zip(*answers):
        assert distance(ours, exact) < max(distance(stock, exact), CACHE_NOISE)
    return answers[0]


@pytest.mark.parametrize(
    ("dtype", "flags"),
    [("F16", ""), ("F16", "-np 4 --no-kv-unified"), ("Q8_0", "-ctk q8_0 -ctv q8_0")],
)
def test_parallel_requests(tmp_path, dtype, flags):
    def ask(post):
        with ThreadPoolExecutor(6) as pool:  # more than there are slots
            return list(
                pool.map(lambda i: continuation(post, 90 * i, 20 + 70 * i, 30)[1], range(6))
            )

    check(tmp_path, ask, dtype, "-c", 2048, *flags.split())


@pytest.mark.parametrize("dtype", TYPES)
def test_context_shifts(tmp_path, dtype):
    def ask(post):
        answer, probabilities = continuation(post, 0, 220, 200, n_keep=8)
        assert answer["truncated"]
        return [probabilities[-150:]]

    check(tmp_path, ask, dtype, "-c", 256, "-np", 1, "--context-shift")


def write_adapter(path):
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_type("adapter")
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 8)
    for layer in range(30):
        for name, rows, columns in (
            ("attn_q", 576, 576),
            ("attn_v", 192, 576),
            ("ffn_down", 576, 1536),
        ):
            for part, shape in ("a", (8, columns)), ("b", (rows, 8)):
                values = rng.normal(0, 0.15, shape).astype(np.float16)
                writer.add_tensor(f"blk.{layer}.{name}.weight.lora_{part}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("dtype", TYPES)
def test_lora(tmp_path, dtype):
    def ask(post):
        return [continuation(post, 0, 80, 40, lora=[{"id": 0, "scale": s}])[1] for s in (1, 0)]

    write_adapter(tmp_path / "lora.gguf")
    adapted, plain = check(tmp_path, ask, dtype, "--lora", tmp_path / "lora.gguf")
    assert distance(adapted, plain) > 0.3
