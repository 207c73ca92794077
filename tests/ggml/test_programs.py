"""llama.cpp's and whisper.cpp's programs, on real models."""

import os
import re
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
import transformers

from programs import (
    BACK_END,
    divergence,
    environment,
    log_probabilities,
    model,
    passage,
    run,
    widened,
)

SETTINGS = ["", "-ub 1", "-fa off", "-ctk q8_0 -ctv q8_0"]
TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_K_M", "Q5_K_M", "Q6_K"]


def assert_as_accurate(folder, file, settings, slack=1):
    """The exact answer is that of the same weights in f32."""
    text, wide = passage(200), widened(folder, file)
    exact = log_probabilities(folder, wide, text, "-fa", "off", "-ctk", "f32", "-ctv", "f32")
    for flags in settings:
        stock, ours = (
            divergence(log_probabilities(folder, file, text, *flags.split(), back_end=each), exact)
            for each in (None, BACK_END)
        )
        print(f"{file.name} {flags}: {ours:.1e} against ggml's {stock:.1e}")
        assert ours <= slack * stock


@pytest.mark.parametrize("dtype", TYPES)
def test_it_is_as_accurate_as_ggml(tmp_path, dtype):
    """In F32 and F16 both have only the f16 cache's error, which any last bit moves by a tenth."""
    assert_as_accurate(tmp_path, model(dtype), SETTINGS, 1.2 if dtype in ("F32", "F16") else 1)


@pytest.mark.parametrize("dtype", ["F32", "F16"])
def test_exact_models_stay_exact(tmp_path, dtype):
    """With no rounding in the cache, anything coarser than f32 would show."""
    arguments = tmp_path, model(dtype), passage(200), "-fa", "off", "-ctk", "f32", "-ctv", "f32"
    assert (
        divergence(log_probabilities(*arguments, back_end=BACK_END), log_probabilities(*arguments))
        < 1e-9
    )


@pytest.mark.parametrize("dtype", ["Q4_K", "Q5_K", "Q6_K", "MXFP4"])
def test_types_that_smollm2s_mixtures_lack(tmp_path, dtype):
    """Only its down projections are whole blocks of 256."""
    file = tmp_path / "mixed.gguf"
    run("llama-quantize", "--tensor-type", f"ffn_down={dtype}", model("F32"), file, "Q8_0")
    assert dtype in {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert_as_accurate(tmp_path, file, SETTINGS[:2])


def test_int16_on_request(tmp_path, monkeypatch):
    arguments = tmp_path, model("F16"), passage(200), "-fa", "off", "-ctk", "f32", "-ctv", "f32"
    monkeypatch.setenv("HALFTILE_GGML_FAST", "1")
    ours = log_probabilities(*arguments, back_end=BACK_END)
    assert 1e-9 < divergence(ours, log_probabilities(*arguments)) < 1e-6


def test_experts(tmp_path):
    """Every expert is chosen, as otherwise a near tie between two would decide the error."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=len(tokenizer),
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=1,
        num_local_experts=4,
        num_experts_per_tok=4,
        initializer_range=0.05,
    )
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    script = next(Path("build-llama").glob("*/vendor/llama.cpp/convert_hf_to_gguf.py"))
    wide, file = tmp_path / "f16.gguf", tmp_path / "experts.gguf"
    subprocess.run(
        [sys.executable, script, tmp_path, "--outfile", wide], check=True, capture_output=True
    )
    run("llama-quantize", wide, file, "Q4_K_M")
    assert_as_accurate(tmp_path, file, SETTINGS[:2])


def peak_bytes(back_end, *arguments):
    command = ["build-llama/bin/llama-bench", "-p", "8", "-n", "8", "-r", "1", *arguments]
    process = subprocess.Popen(command, env=environment(back_end), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024


@pytest.mark.parametrize("dtype", ["F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("mode", ["mmap", "none", "mmap+mlock"])
def test_weights_are_held_once(dtype, mode):
    stock, ours = (peak_bytes(each, "-m", model(dtype), "-lm", mode) for each in (None, BACK_END))
    assert ours - stock < 0.3 * model(dtype).stat().st_size


def test_it_runs_attention_under_the_default_flags(monkeypatch):
    monkeypatch.setenv("GGML_SCHED_DEBUG", "2")
    for tokens in ["-p", 64, "-n", 0], ["-p", 0, "-n", 8, "--no-warmup"]:
        log = run(
            "llama-bench", "-v", "-m", model("Q8_0"), "-r", 1, *tokens, back_end=BACK_END
        ).stderr
        assert re.findall(r"\(FLASH_ATTN\):[^[]*\[ *(\w+)", log)[-30:] == ["halft"] * 30


def test_weights_may_stay_in_the_file(tmp_path, monkeypatch):
    arguments = "llama-bench", "-v", "-m", model("Q8_0"), "-p", 1, "-n", 0, "-r", 1
    assert "halftile model buffer" in run(*arguments, back_end=BACK_END).stderr
    monkeypatch.setenv("HALFTILE_GGML_PACK", "0")
    assert "halftile model buffer" not in run(*arguments, back_end=BACK_END).stderr
    assert_as_accurate(tmp_path, model("Q8_0"), SETTINGS[:2])


def test_make_chat():
    question = "What is the capital of France?\n/exit\n"
    done = subprocess.run(
        ["make", "chat"], input=question, capture_output=True, text=True, check=True
    )
    assert "Paris" in done.stdout


def test_a_device_list_that_names_it_is_refused():
    command = ["build-llama/bin/llama-completion", "-m", model("Q8_0"), "--device", "halftile"]
    done = subprocess.run(
        command, env=environment(BACK_END), capture_output=True, text=True, input=""
    )
    assert done.returncode and "Leave it out of --device" in done.stderr


def transcribe(back_end):
    speech = next(Path("build-whisper").glob("*/whisper.cpp/samples/jfk.wav"))
    command = ["build-whisper/bin/whisper-cli", "-m", "build-whisper/models/ggml-model.bin", speech]
    return subprocess.run(
        command, env=environment(back_end), capture_output=True, text=True, check=True
    )


def test_whisper_hears_the_same():
    ours = transcribe("build-whisper/libggml-halftile.so")
    assert "using halftile backend" in ours.stderr
    assert "your country" in ours.stdout and ours.stdout == transcribe(None).stdout


def test_whispers_ggml_refuses_llamas_back_end():
    done = transcribe(BACK_END)
    assert "halftile: not loaded: it was built for ggml" in done.stderr
    assert "your country" in done.stdout
