"""The models, and their inputs."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import diffusers
import gguf
import torch
import transformers

from .. import capture, gguf_models
from ..capture import Inputs
from .race import Model

Load = Callable[[torch.dtype], Model]

VIT, BERT, GPT2, WHISPER, SMOLLM2 = (
    capture.MODELS[key][0] for key in ("vit", "bert", "gpt2", "whisper", "smollm2")
)
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
RESNET, DINOV2 = "microsoft/resnet-50", "facebook/dinov2-small"
WAV2VEC2, FLAN_T5 = "facebook/wav2vec2-base-960h", "google/flan-t5-small"
# Most texts are short: padding is two thirds of this batch.
MIXED_LENGTHS = [round(8 * 16 ** ((7 * i % 24 / 23) ** 1.2)) for i in range(24)]


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    diffusers.utils.logging.set_verbosity_error()
    warnings.simplefilter("ignore", FutureWarning)


def pretrained(name: str, head: str = "") -> Load:
    kind = getattr(transformers, f"AutoModel{head}")
    return lambda dtype: kind.from_pretrained(name, dtype=dtype)


def whisper_encoder(dtype: torch.dtype) -> Model:
    return pretrained(WHISPER)(dtype).encoder


def convnext(dtype: torch.dtype) -> Model:
    """Random weights. With the usual scale of 1e-6, a wrong block would go unseen."""
    torch.manual_seed(0)
    sizes: Any = {"num_labels": 1000, "layer_scale_init_value": 0.5}
    model: Model = transformers.ConvNextForImageClassification(transformers.ConvNextConfig(**sizes))
    return model.to(dtype).eval()


def unet(dtype: torch.dtype) -> Model:
    """Random weights: Stable Diffusion's blocks at 0.4 of its width, in three levels."""
    torch.manual_seed(0)
    model: Model = diffusers.UNet2DConditionModel(
        block_out_channels=(128, 256, 512),
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=768,
    )
    return model.to(dtype).eval()


def qwen3(dtype: torch.dtype) -> Model:
    """Qwen3-0.6B's shapes, with the random weights that llama.cpp is given."""
    s = gguf_models.SHAPES["qwen3"]
    sizes: Any = {
        "num_hidden_layers": s.layers,
        "vocab_size": s.words,
        "hidden_size": s.width,
        "intermediate_size": s.hidden,
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.key_heads,
        "head_dim": s.head,
        "rms_norm_eps": gguf_models.NORM_EPS,
        "rope_parameters": {"rope_type": "default", "rope_theta": gguf_models.ROPE_BASE},
    }
    config = transformers.Qwen3Config(tie_word_embeddings=True, **sizes)
    with torch.device("meta"):
        keys = [key for key, _ in transformers.Qwen3ForCausalLM(config).named_parameters()]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, s.layers)
    stored = _qwen3_tensors()
    weights = {key: stored[names.get_name(key, [".weight"])].to(dtype, copy=True) for key in keys}
    kind: Any = transformers.Qwen3ForCausalLM
    return kind.from_pretrained(None, config=config, state_dict=weights, dtype=dtype)


@cache
def _qwen3_tensors() -> dict[str | None, torch.Tensor]:
    reader = gguf.GGUFReader(gguf_models.path_of("qwen3", "F16"), "c")
    return {tensor.name: torch.from_numpy(tensor.data) for tensor in reader.tensors}


@cache
def tokenizer(name: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(name)


def texts(name: str, lengths: list[int]) -> Inputs:
    """Passages of so many tokens, padded on the right."""
    words, encode = capture.PROSE.split(), tokenizer(name)
    ids = torch.full((len(lengths), max(lengths)), encode.pad_token_id or 0)
    for row, length in enumerate(lengths):
        passage = " ".join(words[17 * row :][:length])
        ids[row, :length] = torch.tensor(
            encode(passage, truncation=True, max_length=length).input_ids
        )
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long()}


def _shifted(x: torch.Tensor, count: int) -> torch.Tensor:
    return torch.cat([x.roll(16 * row, -1) for row in range(count)]).contiguous()


def images(count: int) -> Inputs:
    return {"pixel_values": _shifted(capture.photograph(VIT)["pixel_values"], count)}


def spectrograms(count: int) -> Inputs:
    return {"input_features": _shifted(capture.speech(WHISPER)["input_features"], count)}


def waveform(seconds: int) -> Inputs:
    sound = torch.from_numpy(capture.spoken()[None, : seconds * capture.SAMPLE_RATE]).float()
    return {"input_values": (sound - sound.mean()) / sound.std()}


def latents(side: int) -> Inputs:
    torch.manual_seed(0)
    return {
        "sample": torch.randn(1, 4, side, side),
        "timestep": torch.tensor([500]),
        "encoder_hidden_states": torch.randn(1, 77, 768),
    }
