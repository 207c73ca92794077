"""Weights that accelerate has quantized."""

import copy

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import halftile.torch as htt
from checkpoints import as_in_a_checkpoint
from halftile.torch.quantized.blocks import Blocks
from halftile.torch.quantized.groups import Groups
from models import CLOSE, FORMS, assert_same_model, mlp, quantized_pair, saved_and_loaded

FP8 = "float8_e4m3fn"


@pytest.fixture
def layer():
    """With partial blocks, whose scales differ."""
    layer = nn.Linear(200, 300)
    layer.weight.data[128:] *= 3
    layer.weight.data[:, 128:] *= 5
    return htt.accelerate(layer, weights=FP8)


@pytest.fixture(params=FORMS)
def any_layer(request):
    layer = nn.Linear(224, 300)
    layer.weight.data *= 1 + torch.arange(300)[:, None] / 50 + torch.arange(224) / 30
    return htt.accelerate(layer, **FORMS[request.param])


def values(layer):
    state = layer.state_dict()
    scale = state["weight_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    return state["weight_codes"].float() * scale[:300, :200]


def test_it_holds_one_byte_a_weight():
    layer = nn.Linear(256, 128, dtype=torch.bfloat16)
    before = layer.weight.detach().float()
    htt.accelerate(layer, weights=FP8)
    assert (layer.weight.dtype, layer.weight.requires_grad) == (torch.bfloat16, False)
    assert layer.weight.nbytes == 256 * 128 + 2 * 4
    assert layer.state_dict()["weight_codes"].dtype is torch.float8_e4m3fn
    assert 0 < (layer.weight - before).norm() < 2**-5 * before.norm()


def test_it_sees_its_codes_times_their_scales(layer):
    assert layer.weight.equal(values(layer))


def test_results_and_gradients_are_those_of_its_values(any_layer, calls):
    layer, x, grad = any_layer, torch.randn(3, 224, requires_grad=True), torch.randn(3, 300)
    outs = layer(x), x.double() @ layer.weight.dequantize().double().T + layer.bias
    results = ([out, *torch.autograd.grad(out, [x, layer.bias], grad)] for out in outs)
    for got, exact in zip(*results):
        assert (got - exact).norm() < 1e-6 * exact.norm()
    assert calls["linear"] == 2


WAYS_TO_RUN = {
    "as it is": lambda layer: layer,
    "copied": copy.deepcopy,
    "saved": lambda layer: saved_and_loaded(layer, weights_only=False),
    "in float64": lambda layer: layer.double(),
    "compiled": lambda layer: torch.compile(layer, backend="aot_eager"),
}


@pytest.mark.parametrize("way", WAYS_TO_RUN)
def test_a_weight_that_asks_for_a_gradient_gets_it(any_layer, way):
    torch.compiler.reset()
    layer = WAYS_TO_RUN[way](any_layer.requires_grad_())
    layer.bias.requires_grad_(False)
    x, grad = (torch.randn(3, size, dtype=layer.weight.dtype) for size in (224, 300))
    for use in layer, lambda x: x @ layer.weight.T, lambda x: x @ layer.weight.dequantize().T:
        layer.zero_grad()
        use(x).backward(grad)
        assert_close(layer.weight.grad, grad.T @ x)


@pytest.mark.parametrize("weights", [FP8, "int4"])
@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss", "mixtral"])
def test_every_weight_of_a_model_gets_its_gradient(tiny, prompts, kind, weights):
    def gradients(model):
        ids = prompts["input_ids"][:1]
        model.requires_grad_()(ids, labels=ids).loss.backward()
        return {name: p.grad for name, p in model.named_parameters()}

    assert_close(*map(gradients, quantized_pair(tiny(kind), weights)), **CLOSE)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, htt.optim.AdamW])
def test_an_optimizer_cannot_step_it(layer, kind):
    before = values(layer)
    layer.requires_grad_()(torch.ones(200)).sum().backward()
    with pytest.raises((RuntimeError, TypeError), match="a quantized weight"):
        kind(layer.parameters()).step()
    assert torch.equal(values(layer), before)


USES = {
    "sum": lambda w: w.sum(0),
    "rows": lambda w: w[100:290],
    "inside a block": lambda w: w[130:140, 5:7],
    "steps": lambda w: w[::3, -1],
    "nothing": lambda w: w[5:5],
    "element": lambda w: w[299][150],
    "reshape": lambda w: w.t().reshape(-1, 50)[7],
    "chunks": lambda w: torch.cat(w.chunk(3)[::-1], 1),
    "stack": lambda w: torch.stack([w[:50], w[150:200]], 1).transpose(0, 1)[1, 10:],
    "stack of joined": lambda w: torch.stack([torch.cat([w[200:], w[:70]])] * 2, -1)[150:, :, 1],
    "list": lambda w: torch.tensor(w[:2].tolist()),
    "transposed stack": lambda w: torch.stack([w[:50], w[150:200]]).transpose(-2, -1)[1, 10:],
    "chosen of a stack": lambda w: torch.stack(w.chunk(5))[torch.tensor([3, -1, 0, 3])],
    "mixed": lambda w: torch.cat([w, torch.ones(1, 224)]),
    "product": lambda w: torch.ones(2, 3, 300) @ w,
    "linear": lambda w: nn.functional.linear(torch.ones(2, 224), w[50:], torch.ones(250)),
    "joined rows": lambda w: torch.ones(2, 224) @ torch.cat([w[200:], w[:70]]).t(),
    "joined columns": lambda w: torch.ones(2, 170) @ torch.cat([w[200:], w[:70]]),
    "lookup": lambda w: nn.functional.embedding(torch.tensor([7, 200]), w),
    "chosen rows": lambda w: w[torch.tensor([[7, -1], [0, 7]])],
    "chosen columns": lambda w: w.t()[torch.tensor([7, -1])],
    "numpy": lambda w: torch.tensor(w.detach().double().numpy()),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES)
def test_code_that_reads_the_weight_sees_its_values(any_layer, use, mode):
    weight, plain = any_layer.weight, any_layer.weight.dequantize()
    with mode():
        assert_close(USES[use](weight) + 0, USES[use](plain), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("weights", [FP8, "nvfp4"])
@torch.no_grad()
def test_no_expert_is_expanded(tiny, prompts, monkeypatch, weights, implementation):
    ours, stock = quantized_pair(tiny("qwen3_moe", num_hidden_layers=1), weights)
    ours.set_experts_implementation(implementation)
    for kind in Blocks, Groups:
        monkeypatch.setattr(kind, "values", None)
    assert_same_model(ours, stock, prompts)


def move_to_a_new_layer(model):
    new = nn.Linear(12, 20, bias=False)
    new.weight, model[0] = model[0].weight, new


@pytest.mark.parametrize(
    "move", [move_to_a_new_layer, lambda model: nn.utils.parametrizations.weight_norm(model[0])]
)
def test_the_state_of_a_weight_that_has_moved(move):
    saved, ours = (htt.accelerate(mlp(), weights=FP8) for _ in range(2))
    move(saved), move(ours)
    ours.load_state_dict(safetensors.torch.load(safetensors.torch.save(saved.state_dict())))
    assert torch.equal(ours(x := torch.randn(12)), saved(x))


@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_a_plain_state_dict_is_quantized(form):
    layer, new, x = nn.Linear(224, 300), nn.Linear(224, 300), torch.randn(224)
    htt.accelerate(layer, **FORMS[form])(x)
    layer.load_state_dict(new.state_dict())
    assert torch.equal(layer(x), htt.accelerate(new, **FORMS[form])(x))


@torch.no_grad()
def test_a_power_of_two_scales_it_exactly(any_layer):
    any_layer.bias, x = None, torch.randn(224)
    expected, size = any_layer(x), any_layer.weight.nbytes
    any_layer.weight.mul_(8).data.div_(2)
    assert torch.equal(any_layer(x), 4 * expected) and any_layer.weight.nbytes == size


@torch.no_grad()
def test_a_model_that_rescales_its_weights(prompts):
    config = transformers.RwkvConfig(
        vocab_size=96, hidden_size=32, num_hidden_layers=3, rescale_every=1
    )
    stock = transformers.RwkvForCausalLM(config)
    for weight in stock.parameters():
        weight.normal_(0, 0.3)
    ours, stock = quantized_pair(stock)
    assert FP8 in htt.report(ours).replaced["rwkv.blocks.2.attention.output"]
    for training in False, True, False:
        logits = (model.train(training)(prompts["input_ids"]).logits for model in (ours, stock))
        assert_close(*logits, **CLOSE)


def test_gradients_pass_a_weight_that_was_quantized_in_inference_mode():
    layer, x = nn.Linear(4, 2), torch.ones(4, requires_grad=True)
    with torch.inference_mode():
        htt.accelerate(layer, weights=FP8)
    layer(x).sum().backward()
    assert_close(x.grad, layer.weight.sum(0))


def test_it_is_not_quantized_twice(layer):
    before, model = values(layer), nn.Sequential(nn.Linear(4, 4), layer)
    with pytest.raises(ValueError, match=r"1\.weight is float8_e4m3fn already"):
        htt.accelerate(model, weights="float8_e5m2")
    assert "0" not in htt.report(model).replaced
    htt.accelerate(model, weights="float8_e5m2", skip="1")
    htt.accelerate(model, weights=FP8, skip="0")
    assert htt.report(model).replaced == {"0": "linear, float8_e5m2", "1": f"linear, {FP8}"}
    assert torch.equal(values(layer), before)


def test_an_earlier_data_can_be_put_back(layer):
    x = torch.randn(200)
    expected, old = layer(x), layer.weight.data
    layer.weight.data = torch.zeros(300, 200)
    assert torch.equal(layer(x), layer.bias)
    layer.weight.data = old
    assert torch.equal(layer(x), expected)


def test_other_libraries_get_no_memory_to_write_to(layer):
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.numpy().fill(0)
    with pytest.raises(BufferError, match="dequantize"):
        torch.from_dlpack(layer.weight)
    plain = nn.Linear(200, 300)
    plain.weight.data = layer.weight.data  # which PyTorch does not let a subclass see
    with pytest.raises(RuntimeError, match="dequantize"):
        plain.weight + 0


def test_its_address_tells_tied_weights_from_others(layer):
    others = layer.weight.data, layer.weight.clone()
    assert [other.data_ptr() == layer.weight.data_ptr() for other in others] == [True, False]


def test_it_moves_to_shared_memory(layer):
    x = torch.randn(200)
    expected = layer(x)
    assert not layer.weight.is_shared()
    layer.share_memory()
    assert layer.weight.is_shared()
    assert all(layer.state_dict()[key].is_shared() for key in ("weight_codes", "weight_scale_inv"))
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("other_form", ["fp8", "int4"])
def test_the_state_dict_restores_the_same_bits(any_layer, assign, other_form):
    state = safetensors.torch.load(safetensors.torch.save(any_layer.state_dict()))
    other, x = htt.accelerate(nn.Linear(224, 300), **FORMS[other_form]), torch.randn(224)
    other.load_state_dict(state, assign=assign)
    assert torch.equal(other(x), any_layer(x)) and other.weight.nbytes == any_layer.weight.nbytes


def test_codes_under_the_weights_own_key_restore_the_same_bits(layer):
    state = as_in_a_checkpoint(layer.state_dict())
    assert {key: t.shape for key, t in state.items()} == {
        "weight": (300, 200),
        "bias": (300,),
        "weight_scale_inv": (3, 2),
    }
    other = htt.accelerate(nn.Linear(200, 300), weights=FP8)
    other.load_state_dict(state)
    assert torch.equal(values(other), values(layer))


@pytest.mark.parametrize("options", [{}, dict(strict=False), dict(strict=False, assign=True)])
def test_an_unquantized_model_never_takes_codes_for_values(any_layer, options):
    state, other = any_layer.state_dict(), nn.Linear(224, 300)
    before = other.weight.clone()
    files = saved_and_loaded(state), safetensors.torch.load(safetensors.torch.save(state))
    for given in state, *files:
        with pytest.raises(RuntimeError, match="size mismatch for weight"):
            other.load_state_dict(given, **options)
    assert torch.equal(other.weight, before)


def test_other_blocks_on_the_same_grid_are_not_mistaken(layer):
    scale = 2.0 ** torch.arange(6.0).view(3, 2)
    codes, block = torch.ones(300, 200).to(torch.float8_e4m3fn), torch.tensor([100, 100])
    changes = dict(weight_codes=codes, weight_scale_inv=scale, weight_block=block)
    layer.load_state_dict(layer.state_dict() | changes)
    assert_close(layer.weight.dequantize(), torch.kron(scale, torch.ones(100, 100)))


@pytest.mark.parametrize("weights", [None, FP8])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_weights_that_were_only_cast_to_fp8_load(weights, dtype):
    state = {key: t.to(dtype) for key, t in nn.Linear(200, 300).state_dict().items()}
    layer, x = htt.accelerate(nn.Linear(200, 300), weights=weights), torch.randn(200)
    layer.load_state_dict(state)
    assert layer.weight.equal(state["weight"].float())
    assert_close(layer(x), state["weight"].float() @ x + state["bias"].float())


def test_a_state_dict_that_was_cast_keeps_its_scales(layer):
    state = {k: t.float() if t.is_floating_point() else t for k, t in layer.state_dict().items()}
    other = htt.accelerate(nn.Linear(200, 300), weights=FP8)
    other.load_state_dict(state)
    assert torch.equal(values(other), values(layer))
    with pytest.raises(RuntimeError, match="does not hold FP8 codes"):
        other.load_state_dict(state | {"weight_codes": torch.rand(300, 200)})


def test_codes_need_their_scales(layer):
    state = layer.state_dict()
    scale = state.pop("weight_scale_inv")
    with pytest.raises(RuntimeError, match="must come together"):
        layer.load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match="comes with weight_scale,"):
        layer.load_state_dict(dict(weight=state["weight_codes"], weight_scale=scale), strict=False)
    with pytest.raises(RuntimeError, match=r"with scales \[2, 3\]"):
        layer.load_state_dict(state | {"weight_scale_inv": scale.T})
    with pytest.raises(RuntimeError, match=r"with scales \[75, 25\]"):
        layer.load_state_dict(as_in_a_checkpoint(state) | {"weight_scale_inv": torch.rand(75, 25)})


@torch.no_grad()
def test_changing_the_type_keeps_the_codes_and_scales(any_layer, calls):
    layer, before, x = any_layer, copy.deepcopy(any_layer), torch.randn(224)
    for dtype in torch.bfloat16, torch.float16, torch.float64, torch.float32:
        assert layer.to(dtype)(x.to(dtype)).dtype is dtype
    assert layer.weight.equal(before.weight) and layer.weight.nbytes == before.weight.nbytes
    assert calls["linear"] == 3
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x), before.bfloat16()(x.bfloat16()))
    assert layer.to("meta")(x.to("meta")).is_meta


VIEWS = {
    "an offset": (lambda w: (w[:4, :4], w[3:7, :4]), []),
    "a transposed part": (lambda w: (w[2:6, 2:6].T, w), []),
    "rows apart": (lambda w: (w[:4], w[4:]), ["a", "b"]),
    "columns apart": (lambda w: (w[:, :4], w[:, 4:]), ["a", "b"]),
}


@pytest.mark.parametrize("hold", [nn.Parameter, nn.Buffer])
@pytest.mark.parametrize("name", VIEWS)
def test_weights_are_tied_if_they_share_an_element(name, hold):
    split, expected = VIEWS[name]
    a, b = split(torch.randn(8, 8, dtype=torch.bfloat16))
    model = nn.ModuleDict(dict(a=nn.Linear(1, 1), b=nn.Linear(1, 1)))
    del model.b.weight
    model.a.weight, model.b.weight = nn.Parameter(a), hold(b)
    kinds = htt.report(htt.accelerate(model, weights=FP8)).replaced
    quantized = [name for name, kind in kinds.items() if FP8 in kind]
    assert quantized == expected[: 2 if hold is nn.Parameter else 1]


def test_heads_and_tied_weights_stay(tiny):
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("a", "b", "c", "d", "lm_head")})
    model.b.weight = model.a.weight
    model.c.weight.data = model.a.weight.data
    kinds = htt.report(htt.accelerate(model, weights=FP8)).replaced
    assert [name for name, kind in kinds.items() if FP8 in kind] == ["d"]
    for tied in False, True:
        model = htt.accelerate(tiny("llama", tie_word_embeddings=tied), weights=FP8)
        kinds = htt.report(model).replaced
        assert [name for name, kind in kinds.items() if kind == "linear"] == ["lm_head"]
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
