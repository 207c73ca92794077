"""transformers' continuous batching after accelerate, against the same models without it."""

import copy
import subprocess
import sys
import weakref
from collections import Counter
from functools import partial
from gc import collect

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.generation.continuous_batching import cache, input_outputs
from transformers.generation.continuous_batching.cache_allocators import full_attention
from transformers.integrations import eager_paged

import halftile.torch as htt
from halftile import _attention
from halftile.torch import _private, _sdpa_function
from halftile.torch._deferred import Deferred
from halftile.torch._sequences import Sequences
from models import CLOSE, pair

LENGTHS = 1, 3, 11, 22, 6
NEW_TOKENS = 6
LAYERS = 2
# A window of 6 fills a page and a half.
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "mixtral": {},
    "mistral": dict(sliding_window=6),
    "gemma2": dict(sliding_window=6),
    "gpt_oss": dict(sliding_window=6),
}


@pytest.fixture(autouse=True)
def without_collections(monkeypatch):
    """A manager that stops collects all garbage, which takes far longer than these models do."""
    monkeypatch.setattr("gc.collect", lambda *_: 0)


@pytest.fixture
def routes(monkeypatch):
    """Counts the calls of attention on sequences, and the gathers from the cache."""
    counts, attention, select = Counter(), _attention.attention, torch.index_select
    compute = Deferred.__torch_function__

    def attend(*args, **options):
        counts.update({"pages", "kv_starts"} & options.keys())
        return attention(*args, **options)

    def gather(x, *args):
        counts.update(["gathers"] * (x.ndim == 3))
        return select(x, *args)

    def use(function, *args):
        counts.update(["uses"] * (function is not torch.Tensor.untyped_storage))
        return compute(function, *args)

    monkeypatch.setattr(_attention, "attention", attend)
    monkeypatch.setattr(torch, "index_select", gather)
    monkeypatch.setattr(Deferred, "__torch_function__", staticmethod(use))
    return counts


def requests(lengths=LENGTHS):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, 96, (n,), generator=generator).tolist() for n in lengths]


def settings(sequences=1, **options):
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1)
    if sequences > 1:
        generation.update(do_sample=True, num_return_sequences=sequences)
    options = dict(page_size=4, num_blocks=64, max_batch_tokens=64, seed=0) | options
    batching = transformers.ContinuousBatchingConfig(
        return_logprobs=True, auto_switch_to_flash=False, **options
    )
    return dict(generation_config=generation, continuous_batching_config=batching)


def answers(results):
    assert [(r.error, len(r.generated_tokens)) for r in results] == [(None, NEW_TOKENS)] * len(
        results
    )
    return [(r.generated_tokens, torch.tensor(r.logprobs)) for r in results]


def batch(model, prompts=None, **options):
    """Each request's tokens and their log probabilities. All requests start in one step."""
    prompts = prompts or requests()
    manager = model.init_continuous_batching(**settings(**options))
    manager.add_requests(prompts, max_new_tokens=NEW_TOKENS)
    manager.start()
    try:
        results = [manager.get_result(timeout=60) for _ in prompts * options.get("sequences", 1)]
    finally:
        manager.stop()
    return answers(sorted(results, key=lambda result: result.request_id))


def compare(ours, stock, routes, *args, **options):
    """Leaves in `routes` what the accelerated model did."""
    expected = batch(stock, *args, **options)
    assert set(routes) <= {"gathers"}
    routes.clear()
    assert_close(batch(ours, *args, **options), expected, **CLOSE)


@pytest.mark.parametrize("kind", FAMILIES)
def test_prompts_are_packed_and_tokens_attend_in_the_cache(tiny, kind, routes):
    model = tiny(kind, **FAMILIES[kind])
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.data.normal_(0, 2)
    ours, stock = pair(model)
    compare(ours, stock, routes)
    assert routes == {"kv_starts": LAYERS, "pages": LAYERS * (NEW_TOKENS - 1)}
    assert ours.config._attn_implementation == stock.config._attn_implementation
    said = Counter(htt.report(ours).replaced.values())
    is_eager = kind in ("gemma2", "gpt_oss")
    assert said["attention, in continuous batching" if is_eager else "attention"] == LAYERS


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_generate_batch(tiny, kind, mode, routes):
    with mode():
        results = (m.generate_batch(requests(), **settings()) for m in pair(tiny(kind)))
        assert_close(*(answers(each.values()) for each in results), **CLOSE)
    assert routes["pages"] >= LAYERS * (NEW_TOKENS - 1)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss"])
@pytest.mark.parametrize("chunk", [2, 5, 16])
def test_prompts_in_chunks(tiny, kind, chunk, routes):
    compare(*pair(tiny(kind, **FAMILIES[kind])), routes, max_batch_tokens=chunk)
    assert routes["pages"] >= LAYERS * (NEW_TOKENS - 1)
    # Only a chunk that would overwrite its own window is gathered.
    assert (routes["gathers"] > 0) == (kind != "llama")


def test_a_shared_prefix(tiny, routes):
    prefix, *ends = requests([13, 2, 7, 1])
    (ours, stock), seen = pair(tiny("llama")), []
    ours.model.embed_tokens.register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    compare(ours, stock, routes, [prefix + end for end in ends], max_batch_tokens=15)
    steps = seen[seen.index(15) :]  # transformers may first call the model to find its shapes
    assert sum(steps) < 3 * len(prefix) + 3 * NEW_TOKENS
    assert routes == {"kv_starts": LAYERS, "pages": LAYERS * (len(steps) - 1)}


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("options", [dict(sequences=2), dict(num_blocks=8)], ids=str)
def test_forked_and_evicted_requests(tiny, kind, options, routes):
    compare(*pair(tiny(kind, **FAMILIES[kind])), routes, **options)
    assert routes["pages"] >= LAYERS * (NEW_TOKENS - 1)


def test_latents_are_gathered_and_then_packed(tiny, routes):
    compare(*pair(tiny("deepseek_v3")), routes)
    assert routes == {"kv_starts": LAYERS * NEW_TOKENS}


def test_a_model_that_works_on_the_caches_keys(routes):
    sizes = dict(hidden_size=32, intermediate_size=32, num_key_value_heads=2, kv_channels=8)
    config = transformers.JetMoeConfig(vocab_size=96, num_hidden_layers=LAYERS, **sizes)
    config.initializer_range = 0.2
    compare(*pair(transformers.JetMoeForCausalLM(config).eval()), routes)
    assert routes["uses"] > 0
    assert (routes["kv_starts"], routes["pages"]) == (LAYERS * NEW_TOKENS, 0)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_lose_no_more_than_stock(tiny, kind, dtype, routes):
    def logits(model):
        """The tokens are forced, so that a near tie cannot part the runs."""

        def force(module, args, out):
            seen.append(out.float())
            return torch.zeros_like(out).index_fill(-1, torch.tensor(len(seen) + 3), 1)

        seen = []
        model.lm_head.register_forward_hook(force)
        batch(model)
        return torch.cat(seen[1:], 1)

    ours, stock = pair(tiny(kind, dtype, **FAMILIES[kind]))
    exact = logits(copy.deepcopy(stock).float())
    assert (logits(ours) - exact).norm() < 1.25 * (logits(stock) - exact).norm()
    assert routes["pages"] == LAYERS * (NEW_TOKENS - 1)


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_step_is_left_to_its_graphs(tiny):
    torch.compiler.reset()
    ours, stock = pair(tiny("llama", num_hidden_layers=1))
    compiled = transformers.CompileConfig(backend="eager", mode=None, fullgraph=False, dynamic=True)
    got = batch(
        ours, requests([3, 2, 5]), decode_compile_config=compiled, kv_padding_interval_size=32
    )
    assert_close(got, batch(stock, requests([3, 2, 5])), **CLOSE)


def test_a_skipped_layer(tiny, routes):
    compare(*pair(tiny("llama"), skip="layers.0"), routes)
    assert routes == {"kv_starts": 1, "pages": NEW_TOKENS - 1, "gathers": 2 * (NEW_TOKENS - 1)}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("through", ["copy", "itself", "data"])
def test_a_mask_that_a_hook_changes_is_applied(tiny, through, mode, routes):
    def show_the_first_key(module, args, options):
        if (mask := options["attention_mask"]) is not None:
            options["attention_mask"] = mask = mask.clone() if through == "copy" else mask
            (mask.data if through == "data" else mask)[..., 0] = 0
        return args, options

    models = pair(tiny("llama"))
    for model in models:
        model.model.layers[1].register_forward_pre_hook(show_the_first_key, with_kwargs=True)
    with mode():
        compare(*models, routes)
    assert (routes["kv_starts"], routes["pages"]) == (1, NEW_TOKENS - 1)


def test_a_mask_that_is_changed_through_an_array_from_an_earlier_step(tiny, routes):
    def show_the_first_key(arrays, module, args, options):
        if (mask := options["attention_mask"]) is not None:
            if not arrays:
                arrays.append(torch.empty(0).set_(mask.untyped_storage()).numpy())
            steps = [4 * stride for stride in mask.stride()]
            np.lib.stride_tricks.as_strided(arrays[0], mask.shape, steps)[..., 0] = 0

    models = pair(tiny("llama"))
    for model in models:
        hook = partial(show_the_first_key, [])
        model.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
    compare(*models, routes)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_is_read_once_a_step(tiny, mode, monkeypatch):
    reads, explain = [], Sequences.explain
    monkeypatch.setattr(Sequences, "explain", lambda *args: reads.append(1) or explain(*args))
    with mode():
        batch(htt.accelerate(tiny("llama")))
    assert len(reads) == NEW_TOKENS


def test_a_mask_that_is_built_otherwise_is_applied(tiny, routes, monkeypatch):
    def narrow(**options):
        build(**options | dict(sliding_window=3))

    build = input_outputs.build_attention_mask
    monkeypatch.setattr(input_outputs, "build_attention_mask", narrow)
    compare(*pair(tiny("llama")), routes)
    assert set(routes) == {"gathers"}


@pytest.mark.parametrize("window", [None, 3])
def test_every_entry_of_the_mask_is_checked(window, monkeypatch):
    monkeypatch.setattr("halftile.torch._sequences.ROWS_AT_ONCE", 2)
    q_starts, kv_starts = [0, 1, 1, 5, 7], [0, 3, 5, 9, 13]
    mask = torch.full((1, 1, 7, 13), torch.finfo(torch.float32).min)
    input_outputs.build_attention_mask(mask, q_starts, kv_starts, window or 1)
    sequences = Sequences(torch.tensor(q_starts), torch.tensor(kv_starts), window)
    assert sequences.explain(mask)
    assert not sequences.explain(mask[..., 1:])
    for place in range(mask.numel()):
        assert not sequences.explain(mask.put(torch.tensor(place), torch.tensor(-1.0)))


def test_slots_that_are_not_whole_pages_have_no_table():
    sequences, at = Sequences(torch.tensor([0, 1]), torch.tensor([0, 3]), None), torch.tensor([2])
    assert sequences.page_table(torch.tensor([6, 7, 2]), 2, at).tolist() == [[3, 1]]
    for slots in [6, 7, 3], [7, 6, 2], [6, 9, 2]:
        assert sequences.page_table(torch.tensor(slots), 2, at) is None


@pytest.mark.parametrize(
    "kind", [cache.PagedAttentionCache, full_attention.FullAttentionCacheAllocator]
)
def test_a_patched_cache_gives_plain_keys_and_is_heeded(tiny, kind, routes, monkeypatch):
    def update(*args, **options):
        keys, values = stock(*args, **options)
        assert type(keys) is torch.Tensor
        return keys, values.flip(-1)

    models, stock = pair(tiny("llama")), kind.update
    monkeypatch.setattr(kind, "update", update)
    compare(*models, routes)
    assert (routes["kv_starts"], routes["pages"]) == (LAYERS * NEW_TOKENS, 0)


def test_a_registered_function_is_given_plain_keys(tiny, routes, monkeypatch):
    def own(module, query, key, *args, **options):
        seen.add(type(key))
        return stock(module, query, key, *args, **options)

    models, seen = pair(tiny("llama")), set()
    stock = transformers.AttentionInterface()["sdpa"]
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", own)
    compare(*models, routes)
    assert seen == {torch.Tensor}


@pytest.mark.parametrize("through", ["hook", "patch"])
def test_eager_attention_still_gives_its_weights(tiny, through, routes):
    def watch(model):
        def forward(*args, **options):
            out = stock(*args, **options)
            seen.append(out[1])
            return out

        attention, seen = model.model.layers[0].self_attn, []
        if through == "hook":
            attention.register_forward_hook(lambda module, args, out: seen.append(out[1]))
        else:
            stock, attention.forward = attention.forward, forward
        return seen

    models = pair(tiny("gpt_oss"))
    got, expected = map(watch, models)
    compare(*models, routes)
    assert routes["pages"] == (1 if through == "hook" else LAYERS) * (NEW_TOKENS - 1)
    assert_close([weights.clone() for weights in got], expected, **CLOSE)


@pytest.mark.parametrize(("home", "name"), [(torch, "matmul"), (torch.nn.functional, "softmax")])
def test_eager_attention_heeds_a_patch_of_torch(tiny, home, name, routes, monkeypatch):
    models, stock = pair(tiny("gemma2")), getattr(home, name)
    monkeypatch.setattr(home, name, lambda x, *args, **options: stock(2 * x, *args, **options))
    compare(*models, routes)


def test_weights_that_are_kept_do_not_keep_the_cache(tiny):
    def forward(*args, **options):
        out = stock(*args, **options)
        kept.append(out[1])
        caches.append(weakref.ref(options["cache"]))
        return out

    model, kept, caches = htt.accelerate(tiny("gemma2")), [], []
    attention = model.model.layers[0].self_attn
    stock, attention.forward = attention.forward, forward
    batch(model)
    collect()
    assert caches
    assert all(reference() is None for reference in caches)


def test_a_function_that_applied_the_soft_cap_would_be_known():
    def capping(module, q, k, v, mask, scaling, softcap=None):
        return (q @ k.mT).clamp(max=softcap or torch.inf).softmax(-1) @ v, None

    assert _sdpa_function._ignores_softcap(eager_paged.eager_paged_attention_forward)
    assert not _sdpa_function._ignores_softcap(capping)


def test_a_cache_of_another_make_is_left_to_transformers(tiny, routes, monkeypatch):
    def register(allocator, *args):
        stock(allocator, *args)
        del allocator._kv_page_views

    kind = full_attention.FullAttentionCacheAllocator
    stock = kind.register_cache_tensor
    monkeypatch.setattr(kind, "register_cache_tensor", register)
    compare(*pair(tiny("llama")), routes)
    assert (routes["kv_starts"], routes["pages"]) == (LAYERS * NEW_TOKENS, 0)
    assert _private.layer_groups({"cache": object()}) == []


def test_a_deferred_tensor_is_computed_once_and_takes_writes():
    made = []
    x = Deferred(lambda: made.append(1) or torch.ones(2), (2,), torch.float32)
    assert not made
    x += 1
    assert torch.cat(tensors=[x, x]).tolist() == [2] * 4
    assert (x.numpy().tolist(), made) == ([2, 2], [1])


def test_an_unpickled_model_needs_no_call_of_accelerate(tiny, tmp_path):
    torch.save(htt.accelerate(tiny("gemma2")), tmp_path / "model")
    script = f"""if True:
        import torch, transformers as t
        model = torch.load({str(tmp_path / "model")!r}, weights_only=False)
        sizes = t.ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=8)
        model.generate_batch([[5, 6]], t.GenerationConfig(max_new_tokens=2), sizes)
        import halftile.torch as htt
        assert "in continuous batching" in str(htt.report(model))
    """
    subprocess.run([sys.executable, "-c", script], check=True)
