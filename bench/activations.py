"""The queries, keys and values of real models, captured on first use.

    python -m bench.activations vit bert gpt2 whisper smollm2

Each model gives build/bench-activations/<model>.safetensors. It holds f32 "<layer>.q", ".k" and
".v" as [heads, length, D], and the metadata "<layer>.scale".
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

CACHE = Path(__file__).parent.parent / "build" / "bench-activations"


@dataclass(frozen=True)
class Layer:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    scale: float


def layers(name: str) -> list[Layer]:
    """Every attention call of a model, in order."""
    path = CACHE / f"{name}.safetensors"
    if not path.exists():
        from .capture import capture  # transformers takes seconds to load

        capture(name, path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
        return [
            Layer(
                q=file.get_tensor(f"{layer}.q"),
                k=file.get_tensor(f"{layer}.k"),
                v=file.get_tensor(f"{layer}.v"),
                scale=float(metadata[f"{layer}.scale"]),
            )
            for layer in range(len(file.keys()) // 3)
        ]


if __name__ == "__main__":
    for model_name in sys.argv[1:]:
        print(f"{model_name}: {len(layers(model_name))} layers")
