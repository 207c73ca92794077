"""accelerate on PyTorch's own modules."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import halftile.torch as htt
from models import mlp, pair

TYPES = [torch.float32, torch.float16, torch.bfloat16]


def assert_rounded(got, exact):
    roundoff = max(torch.finfo(got.dtype).eps, 1e-5)
    assert got.shape == exact.shape
    assert (got.double() - exact).norm() <= roundoff * exact.norm()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(12,), (3, 12), (2, 3, 12), (0, 12)])
def test_linear_and_its_gradients(dtype, shape, calls):
    ours, stock = pair(nn.Linear(12, 7, dtype=dtype))
    x, grad = torch.randn(shape, dtype=dtype), torch.randn(*shape[:-1], 7, dtype=dtype)
    results = []
    for layer in ours, stock.double():
        given = x.to(layer.weight.dtype).requires_grad_()
        out = layer(given)
        results.append([out, *torch.autograd.grad(out, [given, *layer.parameters()], grad)])
    for got, exact in zip(*results):
        assert_rounded(got, exact)
    assert calls["linear"] == 3


def test_second_derivatives_and_transforms():
    x = torch.randn(3, 12)

    def derivatives(model):
        def loss(x):
            return model(x).square().sum()

        return (
            torch.autograd.functional.hessian(loss, x, vectorize=True),
            torch.func.jacfwd(loss)(x),
            torch.vmap(torch.func.grad(loss))(x),
        )

    assert_close(*map(derivatives, pair(mlp())))


CONVOLUTIONS = [
    (nn.Conv2d, dict(kernel_size=3, padding=1)),
    (nn.Conv2d, dict(kernel_size=(3, 2), stride=(2, 1), padding=(0, 2), dilation=(1, 2))),
    (nn.Conv2d, dict(kernel_size=(4, 2), padding="same", dilation=(1, 3), groups=2)),
    (nn.Conv2d, dict(kernel_size=1, padding="valid", bias=False)),
    (nn.Conv2d, dict(kernel_size=3, padding=(2, 1), padding_mode="reflect")),
    (nn.Conv2d, dict(kernel_size=4, padding="same", padding_mode="circular", groups=4)),
    (nn.Conv1d, dict(kernel_size=3, stride=2, padding=1)),
    (nn.Conv1d, dict(kernel_size=4, padding="same", dilation=3, groups=4)),
    (nn.Conv1d, dict(kernel_size=3, padding=2, padding_mode="replicate")),
]


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("kind", "options"), CONVOLUTIONS)
@torch.no_grad()
def test_convolutions(kind, options, dtype, calls):
    ours, stock = pair(kind(4, 8, **options, dtype=dtype))
    x = torch.randn(2, 4, *(9, 11)[: ours.weight.ndim - 2], dtype=dtype)
    for given in x, x[0], x[:0]:
        assert_rounded(ours(given), stock.double()(given.double()))
    assert calls["conv2d"] == 2


@pytest.mark.parametrize("of_input", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("of_weight", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("side", [1, 3])
@torch.no_grad()
def test_a_convolution_keeps_pytorchs_layout(of_input, of_weight, side):
    x = torch.randn(2, 4, 6, 6).to(memory_format=of_input)
    got, expected = (m(x) for m in pair(nn.Conv2d(4, 8, side).to(memory_format=of_weight)))
    assert_close(got, expected, check_stride=True)


def test_wrong_inputs_get_pytorchs_errors():
    with torch.no_grad():
        for layer, x in [
            (nn.Linear(4, 2), torch.ones(5)),
            (nn.Linear(4, 2), torch.ones(4).half()),
            (nn.Conv2d(4, 2, 3), torch.ones(1, 5, 3, 3)),
            (nn.Conv2d(4, 2, 3), torch.ones(1, 4, 2, 2)),
            (nn.Conv2d(4, 2, 3), torch.ones(4, 4)),
        ]:
            with pytest.raises(RuntimeError):
                htt.accelerate(layer)(x)


def test_training_follows_pytorchs():
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    x = torch.randn(4, 2, 5, 4)
    assert_close(*map(train, pair(nn.Sequential(nn.Conv2d(2, 2, 3), nn.Flatten(), mlp()))))


CHANGES = {
    "in place": lambda m: m[0].weight.mul_(2),
    "through data": lambda m: m[0].weight.data.mul_(2),
    "through numpy": lambda m: m[0].weight.detach().numpy().fill(0.5),
    "new data": lambda m: setattr(m[0].weight, "data", m[0].weight * 2),
    "new parameter": lambda m: setattr(m[0], "weight", nn.Parameter(m[0].weight * 2)),
    "loaded": lambda m: m.load_state_dict({k: 2 * v for k, v in m.state_dict().items()}),
    "pruned": lambda m: prune.l1_unstructured(m[0], "weight", 0.5),
    "parametrized": lambda m: parametrizations.weight_norm(
        m[0]
    ).parametrizations.weight.original0.mul_(2),
    "hooked": lambda m: m[0].register_forward_hook(lambda _, args, out: -out),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", ["linear", "convolution"])
@torch.no_grad()
def test_a_change_is_seen(change, kind, calls):
    x = torch.randn(2, 4, 4, 4)
    models = pair(nn.Sequential(nn.Linear(4, 3) if kind == "linear" else nn.Conv2d(4, 3, 3)))
    for model in models:
        before = model(x)
        CHANGES[change](model)
        assert not torch.allclose(model(x), before)
    assert_close(*(model(x) for model in models))
    assert calls.total() == 3


@pytest.mark.parametrize("weights", [None, "float8_e4m3fn"])
@pytest.mark.parametrize("kind", ["linear", "convolution"])
@torch.no_grad()
def test_a_parametrized_layer(kind, weights, calls):
    layer = nn.Linear(4, 3) if kind == "linear" else nn.Conv1d(4, 3, 3)
    ours, stock = pair(parametrizations.weight_norm(layer), weights=weights)
    assert htt.report(htt.accelerate(ours)).replaced == {"": kind}
    x = torch.randn(2, 4, 4)
    expected = stock(x)
    assert not calls
    assert_close(ours(x), expected)
    assert_close(copy.deepcopy(ours)(x), expected)
    assert_close(parametrize.remove_parametrizations(ours, "weight")(x), expected)
    assert calls.total() == 3


@torch.no_grad()
def test_it_works_in_place_and_keeps_the_parameters():
    model = mlp()
    before = [(id(p), p.data_ptr()) for p in model.parameters()], list(model.state_dict())
    assert htt.accelerate(htt.accelerate(model)) is model
    assert before == ([(id(p), p.data_ptr()) for p in model.parameters()], list(model.state_dict()))
    assert isinstance(model[0], nn.Linear)


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_what_has_no_kernel_goes_to_pytorch(calls):
    (ours, stock), x = pair(mlp()), torch.randn(3, 12)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(ours(x), stock(x))
    nested = torch.nested.nested_tensor([x, x[:1]])
    assert_close(ours(nested).unbind(), stock(nested).unbind())
    assert_close(ours(x.to_sparse()), stock(x))
    calls.clear()  # the second layer's input was dense
    assert torch.equal(ours.double()(x.double()), stock.double()(x.double()))
    assert ours.float().to("meta")(x.to("meta")).shape == (3, 5)
    assert not calls


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("masks", ["none", "padding", "causal", "both", "per head", "weights"])
@torch.no_grad()
def test_multihead_attention(batch_first, masks, calls):
    models = pair(nn.MultiheadAttention(16, 2, batch_first=batch_first).eval())
    q, kv = (
        x if batch_first else x.transpose(0, 1) for x in torch.randn(3, 11, 16).split([5, 6], 1)
    )
    padding = dict(key_padding_mask=torch.arange(6) >= torch.tensor([[6], [2], [4]]))
    causal = dict(attn_mask=torch.ones(5, 6, dtype=torch.bool).triu(1), is_causal=True)
    options = {
        "padding": padding,
        "causal": causal,
        "both": padding | causal,
        "per head": dict(attn_mask=torch.randn(6, 5, 6)),
    }.get(masks, {})
    assert_close(*(m(q, kv, -kv, need_weights=masks == "weights", **options) for m in models))
    assert calls["attention"] == (masks != "weights")
    assert_close(*(m(q, q, q, need_weights=False) for m in models))


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_transformer_encoder(calls):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    models, x = pair(nn.TransformerEncoder(layer, 2).eval()), torch.randn(2, 5, 16)
    assert_close(*(model(x) for model in models))
    assert calls == {"linear": 8, "attention": 2}
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    assert_close(*(model(x, src_key_padding_mask=padding) for model in models))


def test_skip_and_report():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict(
        dict(
            first=mlp(),
            second=mlp(),
            doubled=Doubled(2, 2),
            volume=nn.Conv3d(1, 1, 1),
            lazy=nn.LazyLinear(2),
        )
    )
    report = htt.report(htt.accelerate(model, skip=["fir*", "2"], weights=torch.float8_e5m2))
    kinds = {"second.0": "linear, float8_e5m2", "doubled": "linear", "lazy": "linear"}
    assert report.replaced == kinds
    assert report.left == {
        **dict.fromkeys(["first.0", "first.2", "second.2"], "it was skipped"),
        "volume": "halftile has no 3-D or transposed convolution",
    }
    assert "replaced 2: linear\nleft first.0, first.2, second.2: it was skipped" in str(report)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(skip="missing"), "skip has 'missing'"),
        (dict(weights="int3"), "weights must be one of"),
        (dict(weights="int4", head="int3"), "head must be one of"),
        (dict(weights="int4", group_size=24), "a multiple of 16, or -1 for whole rows, not 24"),
        (dict(weights="int4", group_size=0), "a multiple of 16"),
        (dict(weights="mxfp4", group_size=64), "mxfp4 has its own"),
        (dict(weights="int8", zero_point=True), "zero_point is for int4"),
        (dict(head=True), "need weights"),
        (dict(math="quick"), "math must be one of"),
        (dict(weights="float8_e4m3fn"), "2.weight is torch.float64"),
    ],
)
def test_a_refused_call_changes_nothing(options, words):
    model = mlp()
    model[2].double()
    with pytest.raises(ValueError, match=words):
        htt.accelerate(model, **options)
    assert not htt.report(model).replaced
