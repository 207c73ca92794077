"""Each private name of torch and transformers does what halftile relies on."""

import pytest
import torch
import transformers
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from halftile.torch import _dispatch, _private

pytestmark = pytest.mark.filterwarnings("ignore")


def within(context):
    def run(question):
        with context():
            return question()

    return run


def through(transform):
    def run(question):
        answers = []
        transform(lambda x: (answers.append(question()), x + 1)[1])
        return answers[0]

    return run


MODES = {
    "is_tracing": through(lambda f: torch.jit._trace.trace(f, torch.ones(1), check_trace=False)),
    "is_in_functorch": through(lambda f: torch.vmap(f)(torch.ones(1))),
    "is_autocasting": within(lambda: torch.autocast("cpu")),
    "has_tangents": within(forward_ad.dual_level),
    "is_profiling": within(torch.profiler.profile),
    "is_intercepted": within(lambda: torch.device("cpu")),
    "count_dispatch_modes": within(lambda: FlopCounterMode(display=False)),
    "has_dispatch_modes": within(lambda: FlopCounterMode(display=False)),
    "function_modes": within(lambda: torch.device("cpu")),
}


@pytest.mark.parametrize("name", MODES)
def test_a_mode_is_seen(name):
    question, layer, x = getattr(_private, name), nn.Identity(), torch.ones(1)
    assert MODES[name](question)
    assert not question()
    is_observer = name not in ("is_autocasting", "is_profiling")
    assert MODES[name](lambda: _private.is_observed(layer, x)) == is_observer


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_is_seen(kind):
    layer, x = nn.Identity(), torch.ones(1)
    own = getattr(layer, f"register_{kind}_hook")
    for register in own, getattr(nn.modules.module, f"register_module_{kind}_hook"):
        with register(print):
            assert _private.is_observed(layer, x)
        assert not _private.is_observed(layer, x)


def test_the_keys_are_spare_and_lie_round_autograd():
    top, autograd, bottom, cpu = (
        _private.key_bits(name).bit_length()
        for name in (_dispatch.TOP_NAME, "AutogradCPU", _dispatch.BOTTOM_NAME, "CPU")
    )
    assert top > autograd > bottom > cpu
    assert not _private.is_key_on(_dispatch.TOP)
    for name in _dispatch.TOP_NAME, _dispatch.BOTTOM_NAME:
        assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::normal_", name)


def test_autograd_restores_the_keys_after_each_node():
    x, seen = torch.ones(1, requires_grad=True), []
    last = (first := x.sin()).cos()
    last.grad_fn.register_prehook(lambda _: _private.turn_key(_dispatch.TOP, True))
    last.grad_fn.register_hook(lambda *_: seen.append(_private.is_key_on(_dispatch.TOP)))
    first.grad_fn.register_prehook(lambda _: seen.append(_private.is_key_on(_dispatch.TOP)))
    last.backward()
    assert seen == [True, False]


def test_control_flow_passes_the_key():
    for name in "cond", "flex_attention":
        assert not getattr(torch.ops.higher_order, name).non_fallthrough_keys.has(_dispatch.TOP)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("GROUPED_MM", "self mat2 offs bias out_dtype"),
        ("FLASH_ATTENTION", "query key value dropout_p is_causal attn_mask scale"),
        (
            "MULTIHEAD_ATTENTION",
            "query key value embed_dim num_head qkv_weight qkv_bias proj_weight proj_bias mask "
            "need_weights average_attn_weights mask_type",
        ),
        (
            "ENCODER_LAYER",
            "src embed_dim num_heads qkv_weight qkv_bias proj_weight proj_bias use_gelu norm_first "
            "eps norm_weight_1 norm_bias_1 norm_weight_2 norm_bias_2 ffn_weight_1 ffn_bias_1 "
            "ffn_weight_2 ffn_bias_2 mask mask_type",
        ),
    ],
)
def test_an_operator_has_these_arguments(name, arguments):
    assert [each.name for each in getattr(_private, name)._schema.arguments] == arguments.split()


def test_the_stock_functions():
    assert _private.STOCK_LINEAR is functional.linear
    assert _private.STOCK_CONV2D is functional.conv2d
    assert _private.STOCK_ATTENTION is functional.scaled_dot_product_attention
    assert _private.STOCK_ADDMM is torch.addmm
    assert set(_private.CONV_METHODS) <= vars(nn.Conv2d).keys()


def test_tensors_and_the_cpu():
    x = torch.ones(2, 2)
    assert _private.view_base(x) is _private.view_base(x.t()) is x
    with torch.enable_grad():
        _private.set_grad_enabled(False)
        assert not torch.is_grad_enabled()
    assert _private.has_amx() in (False, True)


def test_a_modules_state():
    layer, weight = nn.Linear(1, 1, bias=False), torch.full((1, 1), 3.0)
    assert vars(layer).keys() - _private.MODULE_STATE == {"training", "in_features", "out_features"}
    assert _private.own_parameters(layer) == {"weight": layer.weight, "bias": None}
    assert _private.with_parameters(layer, {"weight": weight, "bias": None})(weight) == 9
    assert layer.weight is not weight
    assert not _private.holds_at_most_a_weight(layer)
    del layer.bias
    assert _private.holds_at_most_a_weight(layer)
    assert not _private.has_stored_state(layer)
    assert _private.has_stored_state(nn.BatchNorm1d(1))


def test_every_call_of_a_module_is_wrapped(monkeypatch):
    monkeypatch.setattr(nn.Module, "_call_impl", nn.Module._call_impl)
    monkeypatch.setattr(nn.Module, "compile", nn.Module.compile)
    _private.wrap_module_calls(lambda call: lambda module, x: call(module, x) + 1)
    assert nn.Sequential(nn.Identity())(0) == 2


def test_no_graph_starts_at_an_uncompiled_function():
    @_private.uncompiled
    def is_traced(x):
        return x + torch.compiler.is_dynamo_compiling()

    assert torch.compile(is_traced, backend="eager")(torch.zeros(1)) == 0
    assert torch.compile(lambda x: is_traced(x), backend="eager")(torch.zeros(1)) == 1


def test_a_compiled_call_is_known_between_its_graphs():
    @torch.compile(backend="eager")
    def call(x):
        seen.append(ask())
        return x + 1

    seen = []
    ask = _private.uncompiled(lambda: _private.frame_compiler(), callees_too=False)
    call(torch.zeros(1))
    assert seen[0] is not None
    assert ask() is None


def test_the_attention_implementation_of_one_config():
    config = transformers.LlavaConfig(attn_implementation="eager")
    _private.set_attention_implementation(config, "sdpa")
    names = map(_private.attention_implementation, (config, config.text_config, None))
    assert list(names) == ["sdpa", "eager", None]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.data, torch.Tensor.numpy])
def test_a_write_is_seen_in_a_watched_view_and_moves_nothing(mode, alias):
    with mode():
        x = torch.ones(2)
        view, address = x[:1], x.data_ptr()
        _private.watch_writes(view)
        assert x.sum() == 2
        assert _private.is_unwritten(view)
        alias(x)[0] = 0
        assert not _private.is_unwritten(view)
        assert (view.item(), x.data_ptr()) == (0, address)


def test_memory_that_cannot_be_watched_counts_as_written():
    x = torch.frombuffer(bytearray(8), dtype=torch.float32)
    _private.watch_writes(x)
    assert not _private.is_unwritten(x)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_the_steps_and_the_cache_of_continuous_batching(tiny, kind, monkeypatch):
    from transformers.generation.continuous_batching.cache import PagedAttentionCache
    from transformers.generation.continuous_batching.model_runner import ModelRunner

    def wrap_step(stock):
        return lambda *args: (steps.append(_private.layer_groups(args[2])), stock(*args))

    def wrap_update(stock):
        def update(cache, key, value, layer, kwargs):
            found = ((g, _private.cached_pages(g, cache, layer, kwargs)) for g in steps[-1])
            ((group, pages),) = (each for each in found if each[1])
            _private.write_to_cache(stock, cache, key, value, layer, dict(kwargs))
            for stored, new in zip(pages, (key, value)):
                assert stored.shape[1] == group.page == 4
                assert stored.flatten(0, 1)[group.written].equal(new[0].transpose(0, 1))
            lists = group.q_starts, group.kv_starts, group.positions
            seen.append((*(each.tolist() for each in lists), len(group.read), group.window))
            return stock(cache, key, value, layer, kwargs)

        return update

    steps, seen = [], []
    for owner, name in (ModelRunner, "compute_batch"), (PagedAttentionCache, "update"):
        method = getattr(owner, name)
        is_ours = method.__globals__["__name__"].startswith("halftile")
        monkeypatch.setattr(owner, name, method.__wrapped__ if is_ours else method)
    _private.wrap_batching(wrap_step, wrap_update)
    sizes = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=4, max_batch_tokens=8)
    tiny(kind).generate_batch([[5, 6, 7]], transformers.GenerationConfig(max_new_tokens=2), sizes)
    windows = [4 if kind == "gemma2" else None, None]
    prompt, token = ([0, 3], [0, 3], [0, 1, 2], 0), ([0, 1], [0, 4], [3], 4)
    assert seen == [(*step, window) for step in (prompt, token) for window in windows]


def test_a_function_without_overrides_shows_a_mode_its_parts():
    seen = []

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **kwargs or {})

    x, parts = torch.ones(2, 1, 4), nn.MultiheadAttention(4, 2)
    weights = parts.in_proj_weight, None, None, None, False, 0.0, parts.out_proj.weight, None
    with Mode():
        _private.without_overrides(functional.multi_head_attention_forward)(x, x, x, 4, 2, *weights)
    assert "linear" in seen and "multi_head_attention_forward" not in seen


def test_what_a_tracer_asks_of_operators_and_tensors():
    aten, x = torch.ops.aten, torch.ones(2, 0)
    assert _private.is_mutating(aten.add_) and not _private.is_mutating(aten.add.Tensor)
    assert _private.storage_key(x) == _private.storage_key(x[1]) != _private.storage_key(y := x + 1)
    assert _private.map_tensors_in(torch.Tensor, len, {"y": [y, 3]}) == {"y": [2, 3]}


def test_the_hooks_that_collect_outputs(tiny):
    model, seen = tiny("llama"), []
    model.model.norm.register_forward_hook(lambda *_: seen.append(_private.is_collecting_outputs()))
    for is_asked in True, False:
        model(torch.ones(1, 2, dtype=torch.long), output_hidden_states=is_asked)
    assert seen == [True, False] and _private.has_foreign_hooks(model.model.norm)
    layer = model.model.layers[0]
    assert _private.has_hooks(layer) and not _private.has_foreign_hooks(layer)
