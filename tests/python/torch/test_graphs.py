"""What torch.compile, torch.export, torch.fx and the profiler see of an accelerated model."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import halftile.torch as htt
from models import mlp, pair


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("weights", [None, "float8_e4m3fn"])
@torch.no_grad()
def test_only_a_strict_export_holds_halftiles_operators(weights, strict):
    model, (x, other) = htt.accelerate(mlp(), weights=weights), torch.randn(2, 3, 12)
    program = torch.export.export(model, (x,), strict=strict)
    assert_close(program.module()(other), model(other))
    assert any("halftile" in str(node.target) for node in program.graph.nodes) == strict


@torch.no_grad()
def test_a_symbolic_trace():
    (ours, stock), x = pair(mlp()), torch.randn(3, 12)
    assert_close(torch.fx.symbolic_trace(ours)(x), stock(x))


class Block(nn.Module):
    """Calls attention as timm's models do."""

    def __init__(self):
        super().__init__()
        self.patches, self.qkv = nn.Conv1d(3, 16, 2), nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.qkv(self.patches(x).mT).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


@torch.no_grad()
def test_the_profiler_sees_the_operators():
    (ours, stock), x = pair(Block()), torch.randn(2, 3, 7)
    with torch.profiler.profile() as profile:
        assert_close(ours(x), stock(x))
    names = {event.name for event in profile.events()}
    assert {"halftile::linear", "halftile::convolution", "halftile::attention"} <= names


@pytest.mark.skipif(torch.__version__ < "2.14", reason="cannot trace unflatten in a function mode")
@pytest.mark.parametrize("weights", [None, "float8_e4m3fn"])
def test_compiling_gives_one_graph_of_the_operators(weights, calls):
    torch.compiler.reset()
    model = htt.accelerate(Block(), weights=weights)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        for x in torch.randn(2, 3, 7), torch.randn(4, 3, 9):
            assert torch.equal(compiled(x), model(x))
    assert calls == {"linear": 4, "conv2d": 4, "attention": 4}
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(f(x).square().sum(), x) for f in (compiled, model)))


def test_the_operators_are_registered_rightly():
    x, w, image = torch.randn(2, 4, 6), torch.randn(5, 6), torch.randn(2, 4, 6, 6)
    ops = torch.ops.halftile
    torch.library.opcheck(ops.linear, (x.clone().requires_grad_(), w, w[:, 0], "default"))
    geometry = [1, 2], [1, 0, 2, 1], [1, 1], 1
    torch.library.opcheck(ops.convolution, (image, image, None, *geometry, False, "default"))
    torch.library.opcheck(ops.convolution, (image, image, None, *geometry, True, "default"))
    q = image.transpose(1, 2)
    torch.library.opcheck(ops.attention, (q, q, q, None, True, None, None, None, "default"))
