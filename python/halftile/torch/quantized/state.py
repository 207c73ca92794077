"""Quantized weights in a `state_dict`, as plain tensors.

PyTorch would copy codes under the weight's own key into an unquantized model as if they were
values. So that key holds an empty tensor, which no such model accepts, and the codes lie beside it.
A weight of several pieces has them under `weight.0`, `weight.1` and so on, and its outline under
`weight_joins`. Integer and 4-bit weights are described by `weight_groups`, and their tensors have
the inputs last.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .._private import has_load_hook, is_assigning, prepend_load_hook
from .adapters import keep_adapters_plain
from .blocks import BLOCK, FP8_TYPES, Blocks, count_blocks, unscaled
from .groups import FORMATS, Groups, as_operand, naming
from .packed import PACKED_SUFFIX, take_packed
from .storage import Joined, Leaf, Storage, assemble, outline
from .tensor import VALUE_TYPES, QuantizedTensor, has_codes, quantized_parameter

Place: TypeAlias = tuple[nn.Module, str]  # a module, and the name of a tensor in it

CODES_SUFFIX, SCALE_SUFFIX = "_codes", "_scale_inv"
BLOCK_SUFFIX, GROUPS_SUFFIX, JOINS_SUFFIX = "_block", "_groups", "_joins"
SUFFIXES = {
    "codes": CODES_SUFFIX,
    "scale": SCALE_SUFFIX,
    "zero": "_zero",
    "tensor_scale": "_tensor_scale",
}


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Its parameters and buffers, under each name that they have."""
    kinds = module.named_parameters, module.named_buffers
    return [pair for named in kinds for pair in named(recurse=False, remove_duplicate=False)]


def find_places(model: nn.Module) -> dict[int, list[Place]]:
    """Where each parameter and buffer is held, by its id: to hold it would keep it in memory."""
    places = defaultdict(list)
    for module in model.modules():
        for name, tensor in own_tensors(module):
            places[id(tensor)].append((module, name))
    return dict(places)


def store_weight(places: list[Place], stored: Storage) -> None:
    """Makes `stored` the values of the parameter that is in these places."""
    weight = quantized_parameter(stored, getattr(*places[0]).dtype)
    for module, name in places:
        setattr(module, name, weight)
        _teach_layer(module)


def _teach_layer(module: nn.Module) -> None:
    if not has_load_hook(module, gather_weights):
        module.register_state_dict_post_hook(_split_weights)
        module.register_load_state_dict_pre_hook(gather_weights)


def _pieces(key: str, stored: Storage) -> dict[str, Leaf]:
    if isinstance(stored, Leaf):
        return {key: stored}
    return {f"{key}.{index}": leaf for index, leaf in enumerate(stored.leaves())}


def _weights(module: nn.Module, prefix: str) -> Iterator[tuple[str, QuantizedTensor]]:
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(weight, QuantizedTensor):
            yield prefix + name, weight


def split_weight(key: str, weight: QuantizedTensor) -> dict[str, Tensor]:
    state = {key: torch.empty(0, dtype=weight.dtype, device=weight.device)}
    if isinstance(weight.stored, Joined):
        state[key + JOINS_SUFFIX] = torch.tensor(outline(weight.stored), device="cpu")
    for name, piece in _pieces(key, weight.stored).items():
        if isinstance(piece, Groups):
            form = FORMATS.index(piece.format), *piece.form[1:]
            state[name + GROUPS_SUFFIX] = torch.tensor(form, device="cpu")
            piece = piece.transpose(piece.axis, piece.codes.ndim - 1)
        else:
            state[name + BLOCK_SUFFIX] = torch.tensor(piece.form[0], device="cpu")
        state |= {name + SUFFIXES[part]: tensor for part, tensor in piece.tensors.items()}
    return state


def _split_weights(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for name, own in module.named_parameters(recurse=False, remove_duplicate=False):
        key, weight = prefix + name, getattr(own, "quantized", own)  # of a frozen one
        # keep_vars=True asks for the parameter itself.
        if isinstance(weight, QuantizedTensor) and state.get(key, own) is not own:
            state.update(split_weight(key, weight) if has_codes(weight) else {key: weight.data})


def _without_repeats(scale: Tensor, like: Blocks) -> Tensor:
    """`save_pretrained` may repeat each scale over smaller blocks. Others come back as given."""
    if scale.ndim != len(like.shape) or not scale.numel():
        return scale
    sides = tuple(max(size // count, 1) for size, count in zip(like.shape, scale.shape))
    axes = list(zip(like.shape, like.block, sides))
    if any(size % side or (own % side and own < size) for size, own, side in axes):
        return scale
    firsts = scale.float()[tuple(slice(0, None, -(-own // side)) for _, own, side in axes)]
    own_scale = firsts.to(like.scale.dtype)
    if own_scale.shape != like.scale.shape:
        return scale
    repeated = Blocks(like.codes, own_scale.float(), like.block).refine(sides).scale
    return own_scale if repeated.equal(scale.float()) else scale


def _narrowed(name: str, codes: Tensor) -> Tensor:
    """Programs cast a whole `state_dict` to another type, which leaves the codes' values alone."""
    for dtype in FP8_TYPES:
        if (narrow := codes.to(dtype)).to(codes.dtype).equal(codes):
            return narrow
    raise RuntimeError(f"halftile.torch: {name} comes with scales, but does not hold FP8 codes")


def take_groups(state: dict[str, Any], name: str) -> Groups:
    """Raises a ValueError for parts that do not belong together."""
    if state[name + GROUPS_SUFFIX].is_floating_point():
        raise ValueError(f"{name}{GROUPS_SUFFIX} was cast; cast only floating-point tensors")
    form = state.pop(name + GROUPS_SUFFIX).tolist()
    parts = {part: state.pop(name + end) for part, end in SUFFIXES.items() if name + end in state}
    if not parts.keys() >= {"codes", "scale"}:
        raise ValueError(f"the codes and scales of {name} must come together")
    rank = parts["codes"].ndim
    if len(form) != 4 or form[0] not in range(len(FORMATS)) or form[1] not in range(rank):
        raise ValueError(f"{name}{GROUPS_SUFFIX} is {form}, which this release does not know")
    format, axis, columns, group = form
    rows = Groups(format=FORMATS[format], axis=rank - 1, columns=columns, group=group, **parts)
    if rows.codes.is_cpu:
        with naming(name, rows.format):
            as_operand(*rows.arguments())
    return rows.transpose(axis, rank - 1)


def _take_piece(state: dict[str, Any], name: str, like: Leaf | None) -> Leaf:
    """A checkpoint's forms are read too. FP8's has the blocks of a weight `like` this one."""
    try:
        if name + GROUPS_SUFFIX in state:
            return take_groups(state, name)
        if name + PACKED_SUFFIX in state:
            return take_packed(state, name)
    except ValueError as error:
        raise RuntimeError(f"halftile.torch: {error}") from None
    return _take_blocks(state, name, like if isinstance(like, Blocks) else None)


def _take_blocks(state: dict[str, Any], name: str, like: Blocks | None) -> Blocks:
    """An FP8 checkpoint has the codes under the name itself, and no block."""
    codes = state.pop(name + CODES_SUFFIX, state.pop(name, None))
    scale, given = state.pop(name + SCALE_SUFFIX, None), state.pop(name + BLOCK_SUFFIX, None)
    if codes is None or scale is None:
        raise RuntimeError(f"halftile.torch: the codes and scales of {name} must come together")
    if not codes.is_floating_point():
        raise RuntimeError(f"halftile.torch: {name} comes without {name}{GROUPS_SUFFIX}")
    if codes.dtype not in FP8_TYPES:
        codes = _narrowed(name, codes)
    if given is not None:
        block = tuple(given.tolist())
    elif like is not None:
        block, scale = like.block, _without_repeats(scale, like)
    else:
        raise RuntimeError(f"halftile.torch: {name} comes without {name}{BLOCK_SUFFIX}")
    shape = tuple(codes.shape) if like is None else like.shape
    grid = count_blocks(shape, block)
    if (codes.shape, scale.shape) != (shape, grid):
        raise RuntimeError(
            f"halftile.torch: {name} is {list(codes.shape)} with scales {list(scale.shape)}, "
            f"but must be {list(shape)} with scales {list(grid)}"
        )
    return Blocks(codes, scale, block)


def _has_scales(state: dict[str, Any], name: str) -> bool:
    return name + CODES_SUFFIX in state or name + SCALE_SUFFIX in state


def take_joined(state: dict[str, Any], key: str, take_piece: Callable[[str], Leaf]) -> Storage:
    joins = state.pop(key + JOINS_SUFFIX).tolist()
    return assemble(iter(joins), (take_piece(f"{key}.{index}") for index in count()))


def take_weight(state: dict[str, Any], key: str, weight: Tensor) -> QuantizedTensor | None:
    """Takes the codes and scales for `weight` out of `state`. None if it has none."""
    dtype = getattr(state.get(key), "dtype", None)
    own = weight.stored if has_codes(weight) else None
    if key + JOINS_SUFFIX in state:
        stored = take_joined(state, key, lambda name: _take_piece(state, name, None))
    elif isinstance(own, Joined) and _has_scales(state, f"{key}.0"):  # stored without its outline
        names = iter(_pieces(key, own))
        stored = own.map(lambda like: _take_piece(state, next(names), like))
    elif _has_scales(state, key) or key + PACKED_SUFFIX in state:
        block = (1,) * (weight.ndim - 2) + BLOCK
        usual = Blocks(weight, torch.empty(count_blocks(weight.shape, block)).float(), block)
        stored = _take_piece(state, key, own if isinstance(own, Blocks) else usual)
    else:
        return None
    return QuantizedTensor(stored, dtype if dtype in VALUE_TYPES else weight.dtype)


def _quantized(state: dict[str, Any], key: str, weight: QuantizedTensor) -> Storage:
    """The state's plain values for the weight."""
    given = state[key].detach()
    if given.dtype in FP8_TYPES:  # it was cast, which needs no scales
        layer = key[: key.rfind(".") + 1]
        for name in state:
            if name.startswith(layer) and "scale" in name.removeprefix(layer):
                raise RuntimeError(
                    f"halftile.torch: {key} is FP8 and comes with {name}, but its codes and "
                    f"{key}{SCALE_SUFFIX} must come together; open it with from_pretrained"
                )
        return unscaled(given)
    if weight.holds(given):
        return weight.stored
    values = given.to("cpu", torch.float32)
    return weight.stored.map_values(lambda leaf, share: leaf.quantize(share), values)


def gather_weights(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """Gives each of the module's own quantized weights codes to load."""
    assigns = is_assigning(metadata)
    for key, weight in _weights(module, prefix):
        if (given := take_weight(state, key, weight)) is not None:
            state[key] = given
            if not (has_codes(weight) or assigns) and given.shape == weight.shape:
                weight.data = given.to(weight).clone()
        elif has_codes(weight) and _is_plain_for(weight, state.get(key)):
            takes_as_is = assigns and state[key].dtype not in FP8_TYPES
            if not takes_as_is:
                state[key] = QuantizedTensor(_quantized(state, key, weight), weight.dtype)


def _is_plain_for(weight: Tensor, given: object) -> bool:
    """PyTorch reports a wrong shape."""
    return (
        isinstance(given, Tensor)
        and not (has_codes(given) or given.is_meta)
        and given.shape == weight.shape
    )


def _load_exactly(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """For the state of a model that had other weights quantized than this one has."""
    if not any(key.endswith((SCALE_SUFFIX, PACKED_SUFFIX)) for key in state):
        return
    for name, weight in model.named_parameters(remove_duplicate=False):
        key = prefix + name
        if not isinstance(weight, QuantizedTensor):
            is_wide = weight.dtype in VALUE_TYPES and weight.ndim >= 2
            if is_wide and (given := take_weight(state, key, weight)) is not None:
                state[key] = given.dequantize()
        elif _is_plain_for(weight, state.get(key)) and state[key].dtype in VALUE_TYPES:
            weight.data.copy_(state[key].detach())


def _teach_layers(model: nn.Module, *_: object) -> None:
    """A weight may have moved to a new layer, as it does for a parametrization."""
    for module in model.modules():
        if any(_weights(module, "")):
            _teach_layer(module)


def teach_model(model: nn.Module) -> None:
    """What a layer cannot do, as it sees only itself and its own part of a `state_dict`."""
    keep_adapters_plain(model)
    if not has_load_hook(model, _load_exactly):
        _teach_layer(model)  # now, since it cannot get hooks while they run
        model.register_state_dict_pre_hook(_teach_layers)
        model.register_load_state_dict_pre_hook(_teach_layers)
        prepend_load_hook(model, _load_exactly)  # before gather_weights, if it is one layer
