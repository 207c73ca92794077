"""What torch.compile, torch.export, torch.fx and the profiler see of an accelerated model."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

import halftile.torch as htt
from models import mlp, pair


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("weights", [None, "float8_e4m3fn", "int4"])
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
@pytest.mark.parametrize("weights", [None, "float8_e4m3fn", "int4"])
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
    weight = htt.accelerate(nn.Linear(6, 6), weights="int4").weight.stored.arguments()
    for transposed in False, True:
        given = x.clone().requires_grad_(), w[0], "default", transposed
        torch.library.opcheck(ops.low_bit_linear, (*given, *weight))
    torch.library.opcheck(ops.dequantize, weight)
    geometry = [1, 2], [1, 0, 2, 1], [1, 1], 1
    torch.library.opcheck(ops.convolution, (image, image, None, *geometry, False, "default"))
    torch.library.opcheck(ops.convolution, (image, image, None, *geometry, True, "default"))
    q = image.transpose(1, 2)
    torch.library.opcheck(ops.attention, (q, q, q, None, True, None, None, None, "default"))


def graphs_of(module, x, in_place):
    """The module's result when it is compiled whole, and the functions that each graph calls."""

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op[:4] == "call"])
        return graph.forward

    torch.compiler.reset()
    graphs, options = [], dict(backend=backend, fullgraph=True)
    if in_place:
        module.compile(**options)
    return (module if in_place else torch.compile(module, **options))(x), graphs


@pytest.mark.skipif(torch.__version__ < "2.16", reason="may compile none of PyTorch's modules")
@pytest.mark.parametrize("build", [mlp, lambda: nn.Linear(12, 3)])
@torch.no_grad()
def test_one_of_pytorchs_modules_compiles_in_place(build):
    models, x = pair(build()), torch.randn(3, 12)
    expected = models[1](x)
    for model, is_ours in zip(models, (True, False)):
        result, (graph,) = graphs_of(model, x, in_place=True)
        assert_close(result, expected)
        assert ("halftile.linear.default" in graph) == is_ours


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("build", [lambda: LlamaRMSNorm(12), lambda: Conv1D(3, 12)])
@torch.no_grad()
def test_a_module_with_a_direct_call_is_compiled(build, in_place):
    (ours, stock), x = pair(build()), torch.randn(3, 12)
    result, graphs = graphs_of(ours, x, in_place)
    assert_close(result, stock(x))
    assert len(graphs) == 1


class Subgraphs(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.first, self.second = run, mlp(), mlp()

    def forward(self, x):
        return self.run(self, x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("skip", [(), "first.2"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_compiling_a_checkpointed_module(is_nested, skip, calls):
    torch.compiler.reset()
    model = Subgraphs(lambda self, x: checkpoint(self.first, x, use_reentrant=False))
    ours, stock = pair(nn.Sequential(model) if is_nested else model, skip=skip)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    x = torch.randn(3, 12, requires_grad=True)
    results = [model(x) for model in (compiled, stock)]
    assert calls["linear"] >= 1
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result.square().sum(), x) for result in results))


@pytest.mark.parametrize("skip", [(), "first.2"])
@torch.no_grad()
def test_a_choice_between_modules(skip):
    torch.compiler.reset()
    model = Subgraphs(lambda self, x: torch.cond(x.sum() > 0, self.first, self.second, (x,)))
    models, x = pair(model, skip=skip), torch.rand(3, 12)
    for given in x, -x:
        assert_close(*(model(given) for model in models))
