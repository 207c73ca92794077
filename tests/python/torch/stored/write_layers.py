"""Writes layers.pt. Run it on release 0.1.0, which gave each of these layers a class of its own."""

from pathlib import Path

import torch
import transformers
from timm.layers import Attention
from torch import nn

import halftile.torch as htt

torch.manual_seed(0)
config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=8, n_layer=1, n_head=2)
layers = nn.Sequential(
    nn.Conv1d(3, 3, 1),
    nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
    Attention(8, 2),
    transformers.activations.GELUActivation(),
).eval()
gpt2 = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
cases = [(layers, torch.randn(1, 3, 8)), (gpt2, torch.arange(4)[None])]
with torch.no_grad():
    stored = [(model, x, model(x)[0]) for model, x in cases]
for model, _ in cases:
    htt.accelerate(model)
torch.save(stored, Path(__file__).parent / "layers.pt")
