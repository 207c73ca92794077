"""Every architecture that can be built tiny does what it did before, once accelerated or frozen."""

import contextlib
import copy
import inspect

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import architectures
import halftile.torch as htt
from architectures import Unavailable

pytestmark = pytest.mark.filterwarnings("ignore")


def cases(names, sample):
    marks = {name: () if name in sample else pytest.mark.exhaustive for name in names}
    assert marks.keys() >= set(sample)
    return [pytest.param(name, marks=mark) for name, mark in marks.items()]


def tensors_in(output):
    return [leaf.detach() for leaf in tree_leaves(output) if torch.is_tensor(leaf)]


def assert_alike(got, expected, where, has_strides=True):
    assert len(got) == len(expected), where
    for ours, stock in zip(got, expected):
        assert (type(ours), ours.dtype, ours.shape) == (type(stock), stock.dtype, stock.shape), (
            where
        )
        assert ours.stride() == stock.stride() or not has_strides, where
        assert ours.isfinite().equal(stock.isfinite()), where
        ours, stock = (t.double().nan_to_num(0, 0, 0) for t in (ours, stock))
        assert (ours - stock).norm() <= 1e-3 * stock.norm() + 1e-6, where


@torch.no_grad()
def call(model, inputs):
    torch.manual_seed(0)
    return tensors_in(model(**copy.deepcopy(inputs)))


def seen_by_hooks(model, inputs):
    """Each module's output, as it was at that moment."""
    seen = []

    def look(name):
        def hook(module, args, output):
            tensors = tensors_in(output)
            seen.append((name, [t.stride() for t in tensors], [t.clone() for t in tensors]))

        return hook

    handles = [module.register_forward_hook(look(name)) for name, module in model.named_modules()]
    call(model, inputs)
    for handle in handles:
        handle.remove()
    return seen


def outline(model):
    """All that a program can ask of it without calling it."""
    modules = {
        name: (type(m), inspect.signature(m.forward), vars(m).keys() - {"_halftile"})
        for name, m in model.named_modules()
    }
    configs = [getattr(m, "config", None) for m in model.modules()]
    return modules, [(repr(c), getattr(c, "_attn_implementation", None)) for c in set_of(configs)]


def set_of(things):
    return {id(thing): thing for thing in things}.values()


def assert_alike_when_frozen(model, inputs):
    """Also on half the batch, where the stock model takes that."""
    calls, frozen = [inputs], htt.freeze(copy.deepcopy(model))
    with contextlib.suppress(Exception):
        call(model, half := {name: tensor[:1] for name, tensor in inputs.items()})
        calls.append(half)
    for given in *calls, inputs:
        assert_alike(call(frozen, given), call(model, given), "frozen", has_strides=False)
    assert not any("tracing raised" in why for why in htt.report(frozen).left.values())


def check(build, name):
    try:
        model, inputs = build(name)
    except Unavailable as reason:
        pytest.skip(f"stock: {reason}")
    assert_alike_when_frozen(model, inputs)
    expected, stock_seen, before = call(model, inputs), seen_by_hooks(model, inputs), outline(model)
    htt.accelerate(model)
    assert_alike(call(model, inputs), expected, "the result")
    seen = seen_by_hooks(model, inputs)
    assert [each[:2] for each in seen] == [each[:2] for each in stock_seen]
    for (where, _, ours), (_, _, stock) in zip(seen, stock_seen):
        assert_alike(ours, stock, where)
    assert outline(model) == before

    report = htt.report(model)
    holders = {name for name, m in model.named_modules() if [*m.parameters(recurse=False)]}
    assert holders <= report.replaced.keys() | report.left.keys()
    layers = {name for name, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    assert layers <= report.replaced.keys()


SAMPLE = ["bart", "bert", "bit", "deberta-v2", "fastspeech2_conformer", "gemma3_text"]
SAMPLE += ["gemma4_text", "llama4_text", "mamba", "qwen3_next", "siglip", "whisper"]


@pytest.mark.parametrize("kind", cases(architectures.TRANSFORMERS, SAMPLE))
def test_transformers(kind):
    check(architectures.callable_transformer, kind)


@pytest.mark.parametrize(
    "family",
    cases(architectures.timm_families(), ["convnext", "efficientnet", "vision_transformer"]),
)
def test_timm(family):
    check(architectures.tiny_timm, family)


@pytest.mark.parametrize(
    "name", cases(architectures.diffusers_models(), ["AutoencoderKL", "UNet2DConditionModel"])
)
def test_diffusers(name):
    check(architectures.tiny_diffuser, name)
