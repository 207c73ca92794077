"""llama.cpp's and whisper.cpp's programs, on real models."""

import os
import subprocess
from pathlib import Path

import gguf
import pytest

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


def peak_bytes(back_end, *arguments):
    command = ["build-llama/bin/llama-bench", "-p", "8", "-n", "8", "-r", "1", *arguments]
    process = subprocess.Popen(command, env=environment(back_end), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024


@pytest.mark.parametrize("dtype", ["F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("mode", ["mmap", "none"])
def test_weights_are_held_once(dtype, mode):
    stock, ours = (peak_bytes(each, "-m", model(dtype), "-lm", mode) for each in (None, BACK_END))
    assert ours - stock < 0.3 * model(dtype).stat().st_size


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
