from collections import Counter

import pytest
import torch
import transformers

from halftile import _attention, _products
from halftile.torch import optim

DECODER = dict(
    vocab_size=96,
    hidden_size=64,
    intermediate_size=160,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    initializer_range=0.1,
)
EXPERTS = dict(num_experts_per_tok=2, num_local_experts=4)

# Small random models, each of which stands for a kind of layer or a way of calling attention.
TINY = {
    "llama": DECODER,
    "mistral": DECODER | dict(sliding_window=4),
    "gemma2": DECODER | dict(sliding_window=4, attn_logit_softcapping=0.5, query_pre_attn_scalar=4),
    "gpt_oss": DECODER | EXPERTS | dict(sliding_window=4),
    "granitemoe": DECODER | EXPERTS,
    "mixtral": DECODER | EXPERTS,
    "qwen3_moe": DECODER | dict(num_experts_per_tok=2, num_experts=12, moe_intermediate_size=48),
    "deepseek_v3": DECODER
    | dict(num_key_value_heads=4, q_lora_rank=32, kv_lora_rank=32, v_head_dim=24)
    | dict(qk_rope_head_dim=16, qk_nope_head_dim=8, first_k_dense_replace=1)
    | dict(n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1)
    | dict(moe_intermediate_size=32),
    "falcon": {k: v for k, v in DECODER.items() if k != "head_dim"},
    "gpt2": dict(vocab_size=96, n_embd=64, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2)
    | dict(pad_token_id=0, initializer_range=0.1),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """Counts the library's successful calls, by their names."""
    counts = Counter()

    def counted(name, function):
        def call(*args, **options):
            result = function(*args, **options)
            counts[name] += 1
            return result

        return call

    homes = {_products: ["linear", "conv2d"], _attention: ["attention"], optim: ["_adamw", "_sgd"]}
    for home, names in homes.items():
        for name in names:
            monkeypatch.setattr(home, name, counted(name.lstrip("_"), getattr(home, name)))
    return counts


@pytest.fixture
def tiny():
    def build(kind, dtype=torch.float32, **changes):
        config = transformers.AutoConfig.for_model(kind, **TINY[kind] | changes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    return build


@pytest.fixture
def prompts():
    """A batch whose second row is padded on the left."""
    mask = torch.ones(2, 9, dtype=torch.long)
    mask[1, :3] = 0
    return dict(input_ids=torch.randint(3, 96, (2, 9)) * mask, attention_mask=mask)
