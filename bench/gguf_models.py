"""GGUF files of large models' shapes, with random weights."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

PROGRAMS, FOLDER = Path("build-llama/bin"), Path("build-llama/models")
NORM_EPS, ROPE_BASE = 1e-5, 10000.0


@dataclass(frozen=True)
class Shapes:
    architecture: str
    layers: int
    words: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    head: int
    experts: int = 0
    top: int = 0
    reads_bytes: bool = False  # as its tokens; otherwise it has no tokenizer


SHAPES = {
    "1b": Shapes("llama", 4, 128256, 2048, 8192, 32, 8, 64),  # Llama-3.2-1B's
    # Qwen3-30B-A3B's, with as much of the output head as one of its layers has to carry.
    "experts": Shapes("qwen3moe", 1, 3200, 2048, 768, 32, 4, 128, experts=128, top=8),
    "qwen3": Shapes("qwen3", 28, 151936, 1024, 3072, 16, 8, 128, reads_bytes=True),  # Qwen3-0.6B's
}


def _layer(s: Shapes) -> dict[str, tuple[int, ...]]:
    stack, suffix = ((s.experts,), "_exps") if s.experts else ((), "")
    tensors = {
        "attn_norm": (s.width,),
        "attn_q": (s.heads * s.head, s.width),
        "attn_k": (s.key_heads * s.head, s.width),
        "attn_v": (s.key_heads * s.head, s.width),
        "attn_output": (s.width, s.heads * s.head),
        "ffn_norm": (s.width,),
        f"ffn_gate{suffix}": (*stack, s.hidden, s.width),
        f"ffn_up{suffix}": (*stack, s.hidden, s.width),
        f"ffn_down{suffix}": (*stack, s.width, s.hidden),
    }
    if s.architecture.startswith("qwen3"):
        tensors |= {"attn_q_norm": (s.head,), "attn_k_norm": (s.head,)}
    if s.experts:
        tensors |= {"ffn_gate_inp": (s.experts, s.width)}
    return tensors


def _write(path: Path, s: Shapes) -> None:
    writer = gguf.GGUFWriter(path, s.architecture)
    writer.add_tokenizer_model("rwkv" if s.reads_bytes else "none")  # RWKV's needs only a list
    if s.reads_bytes:
        writer.add_token_list([f"\\x{i:02x}" if i < 256 else f"<{i}>" for i in range(s.words)])
    writer.add_vocab_size(s.words)
    writer.add_context_length(32768)
    writer.add_block_count(s.layers)
    writer.add_embedding_length(s.width)
    writer.add_feed_forward_length(s.hidden)
    writer.add_head_count(s.heads)
    writer.add_head_count_kv(s.key_heads)
    writer.add_key_length(s.head)
    writer.add_value_length(s.head)
    writer.add_layer_norm_rms_eps(NORM_EPS)
    writer.add_rope_freq_base(ROPE_BASE)
    if s.experts:
        writer.add_expert_count(s.experts)
        writer.add_expert_used_count(s.top)
        writer.add_expert_feed_forward_length(s.hidden)
    tensors = {f"blk.{i}.{name}": n for i in range(s.layers) for name, n in _layer(s).items()}
    tensors |= {"token_embd": (s.words, s.width), "output_norm": (s.width,)}
    values = np.random.default_rng(0).normal(0, 0.02, 10_000_019).astype(np.float16)
    for number, (name, shape) in enumerate(tensors.items()):
        data: np.ndarray = np.resize(np.roll(values, 7919 * number), shape)
        if name.endswith(("norm", "inp")):  # which files hold in f32
            data = data.astype(np.float32) + (len(shape) == 1)
        writer.add_tensor(f"{name}.weight", data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def path_of(name: str, dtype: str) -> Path:
    """Makes the file unless it is there. `make` has made smollm2.gguf."""
    path, part = FOLDER / f"{name}.{dtype}.gguf", FOLDER / "part"
    if not path.exists():
        if name in SHAPES and dtype == "F16":
            _write(part, SHAPES[name])
        else:
            source = path_of(name, "F16") if name in SHAPES else FOLDER / f"{name}.gguf"
            command = [PROGRAMS / "llama-quantize", source, part, dtype]
            subprocess.run(list(map(str, command)), check=True, capture_output=True)
        part.rename(path)
    return path
