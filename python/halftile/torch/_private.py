"""Every private name of torch and transformers that this package uses.

Any release may change them, so tests/python/torch/test_private.py checks what each must do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import reduce, wraps
from importlib import import_module
from inspect import signature
from operator import or_
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad, profiler
from torch.nn.modules import module as _modules
from torch.overrides import has_torch_function_unary
from torch.utils._pytree import tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])

_C: Any = torch._C
_aten: Any = torch.ops.aten

# Modes

is_tracing: Callable[[], bool] = _C._is_tracing
is_autocasting: Callable[[], bool] = _C._is_any_autocast_enabled  # on any device
is_in_functorch: Callable[[], bool] = _C._are_functorch_transforms_active
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled  # much quicker than no_grad


def has_tangents() -> bool:
    """Whether forward-mode derivatives are being taken."""
    return forward_ad._current_level >= 0


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def has_dispatch_modes() -> bool:
    """Not counting the one that checks a compiled graph's first run, and changes nothing."""
    return count_dispatch_modes() > 0 and any(
        type(mode).__name__ != "_AnalyzeCustomOpInputOutputMode"
        for mode in torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    )


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


# The dispatcher

dispatch_key: Callable[[str], Any] = _C._parse_dispatch_key
is_key_on: Callable[[Any], bool] = _C._dispatch_tls_is_dispatch_key_included  # for this thread
turn_key: Callable[[Any, bool], None] = _C._dispatch_tls_set_dispatch_key_included


def key_bits(*names: str) -> int:
    """As in the `raw_repr` of a set of keys."""
    return reduce(or_, (_C.DispatchKeySet(dispatch_key(name)).raw_repr() for name in names))


def pass_through_control_flow(key: Any) -> None:
    """`torch.cond`, `flex_attention` and their like dispatch in Python, and refuse a new key."""
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(key)


def is_intercepted() -> bool:
    """Whether a global hook, a mode or a transform would see a module's operators."""
    return bool(
        _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _C._is_torch_function_mode_enabled()
        or count_dispatch_modes()
        or forward_ad._current_level >= 0
        or is_in_functorch()
        or is_tracing()
    )


def without_overrides(function: Any) -> FunctionType:
    """A copy of one of torch's Python functions that does not offer its own call to a mode."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


# Operators

GROUPED_MM = _aten._grouped_mm.default
FLASH_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
MULTIHEAD_ATTENTION = _aten._native_multi_head_attention.default
ENCODER_LAYER = _aten._transformer_encoder_layer_fwd.default

# What these public names hold, unless a program has patched them.
STOCK_LINEAR = _C._nn.linear
STOCK_ATTENTION = _C._nn.scaled_dot_product_attention
STOCK_CONV2D = _C._VariableFunctions.conv2d
STOCK_ADDMM = _C._VariableFunctions.addmm
STOCK_MATMUL = _C._VariableFunctions.matmul


def is_mutating(operator: object) -> bool:
    """For one of `torch.ops`: whether it may write to a tensor, or talk to other processes."""
    if isinstance(operator, torch._ops.OpOverloadPacket):
        return any(is_mutating(getattr(operator, name)) for name in operator.overloads())
    is_overload = isinstance(operator, torch._ops.OpOverload)
    return is_overload and (operator._schema.is_mutable or "c10d" in operator.namespace)  # type: ignore[attr-defined]


def storage_key(tensor: Tensor) -> int:
    """The same for tensors that share memory, even none."""
    return tensor.untyped_storage()._cdata


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def watch_writes(tensor: Tensor) -> None:
    """Marks its memory as copy-on-write. With no other owner, a write only removes the mark.

    A version counter would miss inference mode, `.data` and NumPy.
    """
    with suppress(RuntimeError):  # as for pinned memory, which then always counts as written
        torch._lazy_clone(tensor)


def is_unwritten(tensor: Tensor) -> bool:
    """Whether nothing has asked to write its memory since `watch_writes`.

    A NumPy array writes without asking, and leaves the memory unresizable. Only an address or a
    DLPack tensor that was taken before the mark can write unseen.
    """
    return _C._is_cow_tensor(tensor) and tensor.untyped_storage().resizable()


def has_amx() -> bool:
    """Whether the CPU has Intel's matrix units, and the system lets this process use them."""
    return torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


# Subclasses of Tensor

TO_COPY = _aten._to_copy.default
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl


def new_wrapper(kind: type, shape: Sequence[int], complaint: str, **options: Any) -> Any:
    """A tensor with no memory. Code that reaches for it gets the `complaint`, not a crash."""
    tensor: Tensor = Tensor._make_wrapper_subclass(kind, shape, **options)
    with _C.DisableTorchFunctionSubclass():
        _C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, complaint)
    return tensor


map_tensors_in: Callable[[type, Callable[[Any], Any], Any], Any] = tree_map_only


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[index] if index < len(args) else kwargs.get(formal.name)
        for index, formal in enumerate(operator._schema.arguments)
        if formal.alias_info is not None and formal.alias_info.is_write
    ]


# Modules

MODULE_STATE = frozenset(vars(nn.Module())) - {"training"}  # the attributes that all modules have
# Those that a call without gradients reads.
READ_MODULE_STATE = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
CONV_METHODS = "forward", "_conv_forward"  # all that a call of nn.Conv2d runs


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """A tenth of the cost of asking the module for each."""
    return module._parameters


def holds_at_most_a_weight(module: nn.Module) -> bool:
    """No other parameter, buffer or module, nor a place for one."""
    parameters = module._parameters
    return len(parameters) == ("weight" in parameters) and not (module._buffers or module._modules)


def has_stored_state(module: nn.Module) -> bool:
    """Whether it has saved buffers or packed weights, as quantized layers do for parameters."""
    saved = dict(module.named_buffers(recurse=False)).keys() - module._non_persistent_buffers_set
    return (
        bool(saved)
        or "_packed_params" in module._modules
        or any(isinstance(value, torch.ScriptObject) for value in vars(module).values())
    )


def with_parameters(module: nn.Module, parameters: dict[str, Any]) -> nn.Module:
    """A shallow copy that has other parameters."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters=parameters)
    return twin


def is_observed(module: nn.Module, x: Tensor) -> bool:
    """Whether a hook, a mode or a transform would see `module(x)` run. One frame, for speed."""
    own = module.__dict__
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
        or has_torch_function_unary(x)
        or count_dispatch_modes()
        or forward_ad._current_level >= 0
        or is_in_functorch()
        or is_tracing()
    )


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_load_hook(module: nn.Module, hook: Callable[..., None]) -> bool:
    return any(getattr(h, "hook", None) is hook for h in module._load_state_dict_pre_hooks.values())


def prepend_load_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    hooks: Any = module._load_state_dict_pre_hooks
    hooks.move_to_end(module.register_load_state_dict_pre_hook(hook).id, last=False)


def is_assigning(metadata: dict[str, Any]) -> bool:
    """From what a hook is given: whether `load_state_dict` was called with `assign=True`."""
    return metadata.get("assign_to_params_buffers", False)


def wrap_module_calls(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wraps the method that runs a module's hooks and its `forward`."""
    # torch.compile passes by whichever method it found when it was imported.
    dynamo = import_module("torch._dynamo")
    nn.Module._call_impl = wrap(nn.Module._call_impl)  # type: ignore[method-assign]

    # No graph starts in PyTorch's own modules, so torch.compile adds a frame round their calls.
    # It knows those by their file, and the wrapper is in another.
    needs_frame = getattr(dynamo.OptimizedModule, "_should_wrap_module_call_impl", None)
    stock_compile = nn.Module.compile

    @wraps(stock_compile)
    def compile(module: Any, *args: Any, **kwargs: Any) -> None:
        stock_compile(module, *args, **kwargs)
        if needs_frame is not None and needs_frame(module._call_impl):
            call = dynamo.external_utils.wrap_inline(module._call_impl)
            module._compiled_call_impl = torch.compile(call, *args, **kwargs)

    nn.Module.compile = compile  # type: ignore[method-assign, assignment]


# torch.compile

# Not None within a compiled call, even between its graphs.
frame_compiler: Callable[[], object] = _C._dynamo.eval_frame.get_eval_frame_callback


def as_harmless(function: Callable[..., object], *args: object) -> None:
    """Traces a side effect that will be undone. `torch.cond` and `checkpoint` refuse any other."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)


def uncompiled(function: Function, *, callees_too: bool = True) -> Function:
    """torch.compile starts no graph at this function, but may trace it as part of one.

    Unlike `torch.compiler.disable`, it adds nothing to a call.
    """
    assert isinstance(function, FunctionType)
    frames = _C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if callees_too else default)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


# Optimizers

# `torch.compiler.disable`, without importing the compiler until the first call.
never_traced = _disable_dynamo


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Its indices and values, which unlike the public calls' need not be coalesced."""
    return tensor._indices(), tensor._values()


def leave_unscaling_to_the_scaler(optimizer: Any) -> None:
    """`GradScaler` would otherwise expect an optimizer with `fused=True` to unscale gradients."""
    optimizer._step_supports_amp_scaling = False


# transformers


def find_file(name: str, file: str, **hub_options: Any) -> str | None:
    """In a folder or on the hub. None if it is not there."""
    from transformers.utils.hub import cached_file

    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub_options)


def as_if_loaded(module: nn.Module) -> Any:
    """A copy without memory, in the state in which `from_pretrained` calls `initialize_weights`."""

    def loaded(tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        empty: Any = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        empty = nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty
        empty._is_hf_initialized = True
        return empty

    twin = with_parameters(module, {name: loaded(t) for name, t in module._parameters.items()})
    vars(twin).update(
        _buffers={name: loaded(t) for name, t in module._buffers.items()},
        _modules={n: m if m is None else as_if_loaded(m) for n, m in module._modules.items()},
        _is_hf_initialized=False,
    )
    return twin


_CAPTURING = "transformers.utils.output_capturing"


def has_foreign_hooks(module: nn.Module) -> bool:
    """Other than those by which `output_hidden_states` and the like collect outputs."""
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return any(getattr(hook, "__module__", None) != _CAPTURING for hook in hooks)


def is_collecting_outputs() -> bool:
    """Whether those hooks would now do anything."""
    return bool(import_module(_CAPTURING)._active_collector.get())


def keys_not_to_save(model: Any) -> Iterable[str]:
    return model._keys_to_ignore_on_save or ()


def saves_only_an_adapter(model: Any) -> bool:
    return model._hf_peft_config_loaded


def attention_implementation(config: object) -> str | None:
    return getattr(config, "_attn_implementation", None)


def set_attention_implementation(config: Any, name: str) -> None:
    """Of this config alone: the public setter also reaches those inside it."""
    config._attn_implementation_internal = name


# transformers' continuous batching

_BATCHING = "transformers.generation.continuous_batching"
_UPDATE_ARGUMENTS = ["self", "key_states", "value_states", "layer_idx", "kwargs"]
_NO_ROWS = torch.empty(0, dtype=torch.int64, device="cpu")


def _is_from_batching(function: object) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(_BATCHING)


def wrap_batching(wrap_step: Callable[[Any], Any], wrap_update: Callable[[Any], Any]) -> None:
    """Wraps the method that runs the model on a batch, and the one by which layers use the cache.

    It leaves either alone if it is not as expected.
    """
    try:
        runner = import_module(f"{_BATCHING}.model_runner").ModelRunner
        cache = import_module(f"{_BATCHING}.cache").PagedAttentionCache
        step, update = runner.compute_batch, cache.update
    except (ImportError, AttributeError):
        return
    if [*signature(step).parameters] == ["self", "model", "batch_data"]:
        runner.compute_batch = wrap_step(step)
    is_stock = _is_from_batching(getattr(update, "__wrapped__", None))  # by torch.compiler.disable
    if is_stock and [*signature(update).parameters] == _UPDATE_ARGUMENTS:
        cache.update = wrap_update(update)


class LayerGroup(NamedTuple):
    """What a step gives the layers of one type."""

    inputs: dict[str, Any]
    allocator: Any
    mask: Tensor
    q_starts: Tensor
    kv_starts: Tensor
    positions: Tensor  # of the queries
    window: int | None
    page: int  # its tokens
    read: Tensor  # the cache's row for each old key, among all keys; empty if there are none
    written: Tensor  # its row for each new key


def layer_groups(inputs: dict[str, Any]) -> list[LayerGroup]:
    """From the model's arguments for a step. Empty if they are not as expected."""
    try:
        masks = inputs["attention_mask"]
        groups = [
            LayerGroup(
                inputs,
                allocator,
                masks[kind] if isinstance(masks, dict) else masks,
                inputs["cu_seq_lens_q"],
                inputs["cu_seq_lens_k"][kind],
                inputs["position_ids"][0],
                getattr(allocator, "sliding_window", None),
                allocator.tokens_per_page,
                inputs["read_index"][allocator.index],
                inputs["write_index"][allocator.index],
            )
            for kind, allocator in inputs["cache"].cache_allocators.items()
        ]
        return [group for group in groups if group.mask.is_cpu]
    except (AttributeError, LookupError, TypeError):
        return []


def cached_pages(
    group: LayerGroup, cache: Any, layer: int, options: dict[str, Any]
) -> tuple[Tensor, Tensor] | None:
    """Where a call of `cache.update` would gather keys and values: [pages, page, heads, size] each.

    None for a layer of another group, for latents, and if the call would do anything else.
    """
    inputs, allocator = group.inputs, group.allocator
    try:
        if (
            cache.layer_to_allocator[layer] is not allocator
            or options["read_index"] is not inputs["read_index"]
            or options["write_index"] is not inputs["write_index"]
            or options["block_table"] is not None
            or not _is_from_batching(allocator.update)
        ):
            return None
        return allocator._kv_page_views[layer]
    except (AttributeError, LookupError):
        return None


def write_to_cache(
    update: Any, cache: Any, key: Tensor, value: Tensor, layer: int, options: dict[str, Any]
) -> None:
    """All that `update` does but the gather, which it skips if there are no old keys."""
    read = options["read_index"]
    try:
        options["read_index"] = [_NO_ROWS] * len(read)
        update(cache, key, value, layer, options)
    finally:
        options["read_index"] = read
