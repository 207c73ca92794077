"""Wrote the files here, with the release that defines version 1 of the formats (fb81fff).

Never run it with later code: the files stand for what users have stored. `values.pt` has the
values of each model's weights.
"""

import copy
import shutil
from pathlib import Path

import torch
import transformers
from torch import nn

import halftile.torch as htt
from checkpoints import FAMILIES, FP8, write

HERE = Path(__file__).parent
SIZES = dict(vocab_size=16, hidden_size=8, intermediate_size=12, num_hidden_layers=1)
SIZES |= dict(num_attention_heads=2, num_key_value_heads=1, initializer_range=0.3)

torch.manual_seed(0)
mlp = htt.accelerate(nn.Sequential(nn.Linear(130, 3), nn.Tanh(), nn.Linear(3, 2)), weights=FP8)
torch.save(mlp, HERE / "mlp.pt")
torch.save(mlp.state_dict(), HERE / "mlp_state.pt")
weight = mlp[0].weight
torch.save([weight.data, weight[1:, 100:], weight.view(-1)[::2]], HERE / "views.pt")

llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
htt.accelerate(llama, weights=FP8).save_pretrained(HERE / "llama")

config = transformers.MixtralConfig(**SIZES, num_local_experts=2)
write(transformers.MixtralForCausalLM(config), HERE / "scratch", FAMILIES["mxfp8"])
mixtral = htt.from_pretrained(HERE / "scratch")
mixtral.name_or_path = mixtral.config.name_or_path = ""
mixtral = copy.deepcopy(mixtral)
torch.save(mixtral, HERE / "mixtral.pt")
torch.save(mixtral.state_dict(), HERE / "mixtral_state.pt")
shutil.rmtree(HERE / "scratch")

models = dict(mlp=mlp, llama=llama, mixtral=mixtral)
values = {n: {k: p.detach() + 0 for k, p in m.named_parameters()} for n, m in models.items()}
torch.save(values, HERE / "values.pt")
