"""What `freeze` fuses, in each spelling, and the lookalikes that it must leave."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import halftile.torch as htt
from models import CLOSE, Computes, frozen_pair, programs

WIDTH, HEADS = 16, 2
SIZES = (2, 5), (3, 7), (1, 1), (4, 16)


def vector(*shape):
    return nn.Parameter(torch.randn(shape or WIDTH))


@torch.no_grad()
def fused(model, inputs=lambda batch, length: [3 * torch.randn(batch, length, WIDTH)]):
    """Compares it with stock on several sizes, and gives its report."""
    ours, stock = frozen_pair(model)
    for sizes in SIZES:
        given = inputs(*sizes)
        assert_close(ours(*given), stock(*given), **CLOSE)
        assert programs(ours), htt.report(ours).left
    return htt.report(ours).replaced


def cubic(x, factor=0.044715):
    return math.sqrt(2 / math.pi) * (x + factor * x**3)


ACTIVATIONS = {
    "erf": (True, lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
    "tanh": (True, lambda x: 0.5 * x * (1 + torch.tanh(cubic(x)))),
    "factored": (
        True,
        lambda x: 0.5 * x * (1 + (x * 0.7978845608 * (1 + 0.044715 * x * x)).tanh()),
    ),
    "swish": (True, lambda x: x * x.sigmoid()),
    "in place": (True, lambda x: functional.relu(x, inplace=True)),
    "quick": (False, lambda x: x * torch.sigmoid(1.702 * x)),
    "other cubic": (False, lambda x: 0.5 * x * (1 + torch.tanh(cubic(x, 0.0447)))),
    "clipped": (False, lambda x: x.clamp(max=1e7) * x.sigmoid()),
    "used twice": (False, lambda x: functional.gelu(x) + x),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    is_known, activate = ACTIVATIONS[name]
    words = fused(Computes(lambda m, x: activate(m.up(x)), up=nn.Linear(WIDTH, 24)))
    assert ("activation" in words["up"]) == is_known


def centred(x, axis=-1):
    return x - x.mean(axis, keepdim=True)


def rms(x, axis=-1):
    return (x.pow(2).mean(axis, keepdim=True) + 0.1).sqrt()


NORMS = {
    "rms": (True, lambda m, x: m.w * (x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 0.1))),
    "offset": (True, lambda m, x: x / rms(x) * (1 + m.w)),
    "rms with a bias": (True, lambda m, x: x / rms(x) * m.w + m.b),
    "layer": (True, lambda m, x: m.w * (centred(x) / rms(centred(x))) + m.b),
    "over tokens": (True, lambda m, x: m.w * (centred(x, 1) / rms(centred(x, 1), 1)) + m.b),
    "centred across": (True, lambda m, x: centred(x, 1) / rms(centred(x, 1)) * m.w),
    "modulated": (True, lambda m, x: functional.layer_norm(x, [WIDTH]) * (1 + x[:, :1]) + m.b),
    "variance": (
        True,
        lambda m, x: centred(x) * (x.var(-1, unbiased=False, keepdim=True) + 0.1).rsqrt(),
    ),
    "unbiased": (False, lambda m, x: centred(x) * (x.var(-1, keepdim=True) + 0.1).rsqrt()),
    "eps outside": (False, lambda m, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1)),
    "of another": (False, lambda m, x: x / rms(x + 1) * m.w),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name):
    is_known, norm = NORMS[name]
    assert (fused(Computes(norm, w=vector(), b=vector())).get("") == "norm") == is_known


def halves(x):
    a, b = x.chunk(2, -1)
    return torch.cat([-b, a], -1)


def pairs(x):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([-b, a], -1).flatten(-2)


def by_members(x, angles, join):
    a, b = (x[..., ::2], x[..., 1::2]) if join is torch.stack else x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return join([a * cos - b * sin, b * cos + a * sin], -1).flatten(2)


def turned(x, angles, rotate):
    return x * angles.cos() + rotate(x) * angles.sin()


ROPES = {
    "halves": (True, lambda x, t: turned(x, torch.cat([t, t], -1), halves)),
    "pairs": (True, lambda x, t: turned(x, t.repeat_interleave(2, -1), pairs)),
    "members": (True, lambda x, t: by_members(x, t, torch.cat)),
    "members of pairs": (True, lambda x, t: by_members(x, t, torch.stack)),
    "partial": (
        True,
        lambda x, t: torch.cat([turned(x[..., :8], t[:, :4].repeat(1, 2), halves), x[..., 8:]], -1),
    ),
    "two angles for a pair": (False, lambda x, t: turned(x, torch.cat([t, 2 * t], -1), halves)),
    "tables for halves": (False, lambda x, t: turned(x, torch.cat([t, t], -1), pairs)),
    "other sign": (False, lambda x, t: turned(x, t.repeat(1, 2), lambda x: halves(x.flip(-1)))),
}


@pytest.mark.parametrize("name", ROPES)
def test_rope(name):
    is_known, rope = ROPES[name]

    def forward(m, x):
        return rope(m.q(x), torch.arange(x.shape[1])[:, None] * m.rates)

    words = fused(Computes(forward, q=nn.Linear(WIDTH, WIDTH), rates=vector(WIDTH // 2)))
    assert ("rope" in words.get("", "")) == is_known


def heads(x):
    return x.view(*x.shape[:2], -1, WIDTH // HEADS).transpose(1, 2)


def flat(q, k, v, seen, bias):
    batch, _, length, _ = q.shape
    scores = torch.bmm(q.flatten(0, 1) * 0.3, k.flatten(0, 1).transpose(1, 2))
    scores = (scores.view(batch, HEADS, length, length) + bias).view(-1, length, length)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


def in_place(q, k, v, seen, bias):
    scores = q @ k.mT
    scores += bias
    scores /= 2
    return scores.masked_fill_(~seen, -1e9).float().softmax(-1).type_as(v) @ v


def by_einsum(q, k, v, seen, bias):
    weights = torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1)
    return torch.einsum("b h i j, b h j d -> b i h d", [weights, v])


def with_weights(q, k, v, seen, bias):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def grouped(q, k, v, seen, bias):
    k, v = (x[:, :1, None].expand(-1, -1, HEADS, -1, -1).flatten(1, 2) for x in (k, v))
    return functional.scaled_dot_product_attention(q * 0.5, k, v, seen | True)


LOWEST = torch.finfo(torch.float32).min
ATTENTIONS = {
    "plain": (True, lambda q, k, v, seen, bias: (q @ k.mT / 3 + bias).softmax(-1) @ v),
    "where": (True, lambda q, k, v, seen, _: torch.where(seen, q @ k.mT, LOWEST).softmax(-1) @ v),
    "capped": (True, lambda q, k, v, _, bias: ((q @ k.mT / 5).tanh() * 2 + bias).softmax(-1) @ v),
    "one key head": (True, lambda q, k, v, *_: (q @ k[:, :1].mT).softmax(-1) @ v[:, :1]),
    "einsum": (True, by_einsum),
    "large scores": (
        True,
        lambda q, k, v, seen, _: torch.where(seen, -1e9, (9 * q) @ k.mT * 9).softmax(-1) @ v,
    ),
    "flat": (True, flat),
    "in place": (True, in_place),
    "grouped": (True, grouped),
    "with weights": (False, with_weights),
    "over queries": (False, lambda q, k, v, *_: (q @ k.mT).softmax(-2) @ v),
    "mild filler": (
        False,
        lambda q, k, v, seen, _: (q @ k.mT).masked_fill(seen, -2).softmax(-1) @ v,
    ),
    "capped bias": (False, lambda q, k, v, _, bias: ((q @ k.mT + bias).tanh() * 2).softmax(-1) @ v),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name):
    is_known, attend = ATTENTIONS[name]

    def inputs(batch, length):
        seen = torch.rand(batch, 1, length, length) < 0.6  # some rows see nothing
        return torch.randn(batch, length, WIDTH), seen, torch.randn(HEADS, length, length)

    def forward(m, x, seen, bias):
        return attend(heads(m.q(x)), heads(m.k(x)), heads(m.v(x)), seen, bias)

    layers = {name: nn.Linear(WIDTH, WIDTH, bias=name != "k") for name in "qkv"}
    words = fused(Computes(forward, **layers), inputs)
    assert (words[""] == "attention") == is_known
    assert {words[name] for name in "qkv"} == {"linear, packed, joined"}


EPILOGUES = {
    "with residual": lambda m, x: m.a(x) + x,
    "with residual and scale": lambda m, x: x + (m.a(x) + m.w) * m.w,
    "with activation and residual": lambda m, x: (m.a(x.flatten(0, 1)).view_as(x) + x).relu(),
    "with activation and gate": lambda m, x: functional.silu(m.b(x)) * m.a(x) + x,
    "with gate": lambda m, x: m.b(x) * m.a(x),
    "with activation": lambda m, x: m.a(x).relu() * m.w + x,
    "joined": lambda m, x: torch.add(m.a(x), m.b(x), alpha=2),
}


@pytest.mark.parametrize("words", EPILOGUES)
def test_epilogues(words):
    layers = dict(a=nn.Linear(WIDTH, WIDTH), b=nn.Linear(WIDTH, WIDTH))
    assert (
        fused(Computes(EPILOGUES[words], w=vector(), **layers))["a"] == f"linear, packed, {words}"
    )


def test_an_addend_that_broadcasts_the_result_or_lies_across_it():
    fused(Computes(lambda m, x: m.a(x[:, :1]) + x, a=nn.Linear(WIDTH, WIDTH)))
    square = Computes(lambda m, x: m.a(x).mT + m.w, a=nn.Linear(WIDTH, WIDTH), w=vector())
    fused(square, lambda batch, _: [torch.randn(batch, WIDTH, WIDTH)])


def trained_norm(kind, channels):
    norm = kind(channels)
    for tensor in norm.weight, norm.bias, norm.running_mean:
        tensor.data.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


@pytest.mark.parametrize(
    "options",
    [dict(padding=1), dict(padding="same", dilation=2), dict(padding=1, groups=4, bias=False)],
    ids=str,
)
@pytest.mark.parametrize(
    ("conv", "norm"), [(nn.Conv2d, nn.BatchNorm2d), (nn.Conv1d, nn.BatchNorm1d)]
)
def test_convolutions_take_their_batch_norms(conv, norm, options):
    def forward(m, x):
        y = m.norm(m.conv(x))
        y += x
        return m.last(y.relu_())

    def inputs(batch, length):
        return [torch.randn(batch, 4, length, *[6] * (conv is nn.Conv2d))]

    parts = dict(conv=conv(4, 4, 3, **options), norm=trained_norm(norm, 4), last=conv(4, 6, 1, 2))
    words = fused(Computes(forward, **parts), inputs)
    assert words["conv"] == "convolution, packed, with activation and residual and scale"
    assert words["norm"] == "folded"


def test_a_batch_norm_after_a_shuffle():
    def forward(m, x):
        return m.norm(m.conv(x).unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2))

    model = Computes(forward, conv=nn.Conv2d(4, 8, 1), norm=trained_norm(nn.BatchNorm2d, 8))
    assert fused(model, lambda batch, size: [torch.randn(batch, 4, size, 3)])["norm"] == "folded"


def test_a_round_trip_through_a_narrow_type_is_kept():
    model = htt.freeze(Computes(lambda m, x: m.a(x).bfloat16().float(), a=nn.Linear(WIDTH, WIDTH)))
    result = model(torch.randn(3, WIDTH))
    assert result.equal(result.bfloat16().float())


def test_a_constant_that_reuses_its_parts():
    def forward(m, x):
        factor = m.w
        for _ in range(40):
            factor = factor * factor.cos()
        return x * factor

    fused(Computes(forward, w=nn.Parameter(torch.tensor(0.3))))


def test_a_batch_norm_over_another_axis_is_not_folded():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), trained_norm(nn.BatchNorm1d, WIDTH))
    assert "1" not in fused(model, lambda batch, _: [torch.randn(batch, WIDTH, WIDTH)])


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_transformer(norm_first):
    layer = nn.TransformerDecoderLayer(WIDTH, HEADS, 24, batch_first=True, norm_first=norm_first)
    words = fused(layer, lambda batch, length: [torch.randn(batch, n, WIDTH) for n in (length, 3)])
    assert words["self_attn"].startswith("attention")
