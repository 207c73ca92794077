"""Runs real models on real inputs, and saves what their attention is given."""

import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import scipy.io.wavfile
import scipy.signal
import skimage.data
import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward

TOKENS = 512
PROSE = " ".join(topics["execmodel"].replace("*", "").replace("=", "").split())
SPOKEN, SAMPLE_RATE = " ".join(PROSE.split()[:70]), 16000

Inputs = dict[str, torch.Tensor]


def photograph(checkpoint: str) -> Inputs:
    # The checkpoint's own preprocessing: 224 pixels square, from -1 to 1.
    side = transformers.AutoConfig.from_pretrained(checkpoint).image_size
    pixels = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)[None] / 127.5 - 1
    return {
        "pixel_values": torch.nn.functional.interpolate(
            pixels, (side, side), mode="bilinear", antialias=True
        )
    }


def text(checkpoint: str) -> Inputs:
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokens = tokenizer(PROSE, truncation=True, max_length=TOKENS, return_tensors="pt")
    return {"input_ids": tokens.input_ids}


def spoken() -> Any:
    """About 25 seconds of synthetic speech."""
    with tempfile.NamedTemporaryFile() as wave:
        subprocess.run(["espeak-ng", "-w", wave.name, SPOKEN], check=True)
        rate, samples = scipy.io.wavfile.read(wave.name)
    return scipy.signal.resample_poly(samples / 32768, SAMPLE_RATE, rate)


def speech(checkpoint: str) -> Inputs:
    """With its transcript, for the decoder."""
    processor = transformers.WhisperProcessor.from_pretrained(checkpoint)
    inputs = processor(audio=spoken(), text=SPOKEN, sampling_rate=SAMPLE_RATE, return_tensors="pt")
    return {"input_features": inputs.input_features, "decoder_input_ids": inputs.labels}


MODELS: dict[str, tuple[str, Callable[[str], Inputs]]] = {
    "vit": ("google/vit-base-patch16-224", photograph),
    "bert": ("google-bert/bert-base-uncased", text),
    "gpt2": ("openai-community/gpt2", text),
    "whisper": ("openai/whisper-tiny", speech),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", text),
}


def capture(name: str, path: Path) -> None:
    tensors: dict[str, torch.Tensor] = {}
    metadata: dict[str, str] = {}

    def attend(module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
        layer = len(tensors) // 3
        for letter, tensor in zip("qkv", (q, k, v), strict=True):
            tensors[f"{layer}.{letter}"] = tensor[0].clone(memory_format=torch.contiguous_format)
        metadata[f"{layer}.scale"] = str(options.get("scaling") or q.shape[-1] ** -0.5)
        return sdpa_attention_forward(module, q, k, v, mask, **options)

    checkpoint, inputs = MODELS[name]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.AttentionInterface.register("capture", attend)
    model = transformers.AutoModel.from_pretrained(
        checkpoint, dtype=torch.float32, attn_implementation="capture"
    )
    with torch.inference_mode():
        model(**inputs(checkpoint))
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, metadata)
