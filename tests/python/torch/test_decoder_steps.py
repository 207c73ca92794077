"""rope and the norms' options, against the code that transformers runs for the same steps."""

import pytest
import torch
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.gptj import modeling_gptj as gptj
from transformers.models.llama import modeling_llama as llama

import halftile as ht
from reference import assert_rounded

BATCH, TOKENS, HEADS, DEPTH = 2, 37, 4, 64
WIDE = ["float32", "float16", "bfloat16"]


def assert_rounds(result, exact, slack):
    values = result.float().numpy().astype(str(result.dtype).removeprefix("torch."))
    assert_rounded(values, exact.numpy(), slack)


def projections(dtype):
    """q and k, as `[batch, heads, tokens, depth]` views of one product."""
    joined = torch.randn(BATCH, TOKENS, 2 * HEADS, DEPTH).to(getattr(torch, dtype))
    return joined.transpose(1, 2).chunk(2, 1)


def tables(pairs):
    positions = torch.arange(TOKENS) + torch.tensor([[0], [1000]])
    angles = positions[..., None] * 1e4 ** (-torch.arange(pairs) / pairs)
    return angles.cos(), angles.sin()


def slack_for(x):
    """A product and a sum are rounded to f32, and a pair is no longer than twice its largest."""
    return 4 * 2.0**-24 * float(x.abs().max())


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize(("model", "pairs"), [(llama, DEPTH // 2), (neox, DEPTH // 8)])
def test_rope_of_halves(model, pairs, dtype):
    (q, k), (cos, sin) = projections(dtype), tables(pairs)
    doubled = [table.double().repeat(1, 1, 2) for table in (cos, sin)]
    exact_q, exact_k = model.apply_rotary_pos_emb(q.double(), k.double(), *doubled)
    cache = torch.zeros(BATCH, HEADS, 100, DEPTH, dtype=k.dtype)
    slack = max(slack_for(q), slack_for(k))

    ht.rope(q, cos[:, None], sin[:, None], out=q)
    ht.rope(k, cos[:, None], sin[:, None], out=cache[:, :, -TOKENS:])
    assert_rounds(q, exact_q, slack)
    assert_rounds(cache[:, :, -TOKENS:], exact_k, slack)
    assert not cache[:, :, :-TOKENS].any()


@pytest.mark.parametrize("dtype", WIDE)
def test_rope_of_neighbours(dtype):
    q, (cos, sin) = projections(dtype)[0].transpose(1, 2), tables(DEPTH // 2)
    exact = gptj.apply_rotary_pos_emb(q.double(), sin.double(), cos.double())
    turned = ht.rope(q, cos[:, :, None], sin[:, :, None], interleaved=True)
    assert_rounds(turned, exact, slack_for(q))


def test_rope_says_that_doubled_tables_are_too_wide():
    cos, sin = (table[:, None].repeat(1, 1, 1, 2) for table in tables(DEPTH // 2))
    with pytest.raises(ValueError, match="cos has 64 columns, one for each pair, but x has only"):
        ht.rope(projections("float32")[0], cos, sin)


@pytest.mark.parametrize("dtype", WIDE)
def test_gemmas_norm_of_a_residual(dtype):
    norm = GemmaRMSNorm(300).to(getattr(torch, dtype)).requires_grad_(False)
    norm.weight.normal_(std=0.1)  # most of which a 16-bit sum with 1 would lose
    x, stream = torch.randn(2, 5, 300).to(norm.weight.dtype)
    total = stream + x
    expected = norm(total.float()).double()

    result = ht.rms_norm(x, norm.weight, eps=norm.eps, residual=stream, weight_offset=1)
    assert torch.equal(stream, total)
    assert_rounds(result, expected, 16 * 2.0**-24 * expected.abs().numpy())
