"""The families of quantized checkpoints. In those of FP8, a value is its code times its scale."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..quantized.blocks import FP8_TYPES, Blocks, count_blocks, unscaled
from ..quantized.groups import Groups
from ..quantized.packed import PACKED_SUFFIX, ZERO_SUFFIX, take_packed
from ..quantized.state import (
    BLOCK_SUFFIX,
    CODES_SUFFIX,
    GROUPS_SUFFIX,
    JOINS_SUFFIX,
    SCALE_SUFFIX,
    take_groups,
    take_joined,
)
from ..quantized.storage import Leaf, Storage
from .packed_form import PackedForm, read_form

Block: TypeAlias = tuple[int, int]
# The blocks that the config allows a layer's scales to stand for, given its name and its scales.
Fp8Scheme: TypeAlias = Callable[[str, Tensor], list[Block]]
Scheme: TypeAlias = Fp8Scheme | PackedForm

WHOLE = -1
PER_TENSOR, PER_ROW, MX = (WHOLE, WHOLE), (1, WHOLE), (1, 32)
SCALE_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e8m0fnu)
PACKED_WEIGHT = f".weight{PACKED_SUFFIX}"
WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
SCALES = re.compile(r"(weight|proj)_scale|scale_(inv|weight)|(^|\.)scales?$|zero_point$")
# These serve quantized activations and caches, where ours stay in the model's type.
UNUSED = re.compile(
    r"(^|[._])(input|activation|output|q|k|v|kv|prob)_(scale|scale_ub|global_scale|zero_point)$"
    r"|\.qscale_act$"
)


def _refuse(reason: str) -> ValueError:
    return ValueError(f"from_pretrained: {reason}")


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise _refuse(str(error)) from None


def _block(value: Any) -> Block:
    sides = value.split("x") if isinstance(value, str) else value
    if (
        not isinstance(sides, list | tuple)
        or len(sides) != 2
        or not all(str(side).isdecimal() and int(side) > 0 for side in sides)
    ):
        raise _refuse(f"the block size must be two positive integers, not {value!r}")
    return int(sides[0]), int(sides[1])


def _always(*blocks: Block) -> Fp8Scheme:
    return lambda name, scale: list(blocks)


def _compressed_block(group: dict[str, Any]) -> Block:
    weights = group["weights"]
    match weights.get("strategy"):
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_ROW
        case "group":
            return _block([1, weights.get("group_size")])
        case "block":
            return _block(weights.get("block_structure"))
        case other:
            raise _refuse(f"unknown compressed-tensors strategy {other!r}")


def _rank(target: str, name: str) -> int:
    """As in compressed-tensors, a name beats a pattern, which beats a class."""
    if target.startswith("re:"):
        return 2 if re.match(target[3:], name) else 0
    return 3 if target == name else int(target[:1].isupper())


def _compressed_tensors(config: dict[str, Any]) -> Scheme:
    if config.get("transform_config"):
        raise _refuse("the checkpoint has a transform_config, which halftile does not apply")
    groups = [g for g in (config.get("config_groups") or {}).values() if g.get("weights")]
    if any(
        (g["weights"].get("type"), g["weights"].get("num_bits")) != ("float", 8) for g in groups
    ):
        with _refusing():
            return read_form(groups, config.get("format"))
    targets = [(target, _compressed_block(g)) for g in groups for target in g.get("targets", ())]

    def blocks(name: str, scale: Tensor) -> list[Block]:
        best = max((_rank(target, name) for target, _ in targets), default=0)
        return [block for target, block in targets if _rank(target, name) == best]

    return blocks


def _modelopt(config: dict[str, Any]) -> Scheme:
    match config.get("quant_algo"):
        case "MXFP8":
            return _always(MX)
        case "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" | "FP8_PB_WO":
            block = _block(config.get("weight_block_size") or [config.get("group_size") or 128] * 2)
            return lambda name, scale: [block] if scale.ndim == 4 else [PER_TENSOR, PER_ROW]
        case other:
            raise _refuse(f"unknown ModelOpt algorithm {other!r}; halftile opens FP8 and MXFP8")


def read_scheme(config: dict[str, Any]) -> Scheme:
    """From a `quantization_config`, or the contents of ModelOpt's own file."""
    try:
        return _read_scheme(config)
    except (AttributeError, TypeError) as error:
        raise _refuse(f"the quantization config has a value of the wrong kind: {error}") from None


def _read_scheme(config: dict[str, Any]) -> Scheme:
    config = config.get("quantization", config)
    method = config.get("quant_method", "modelopt" if "quant_algo" in config else None)
    match str(getattr(method, "value", method)).lower():
        case "fp8":
            block = config.get("weight_block_size")
            return _always(PER_TENSOR if block is None else _block(block))
        case "mxfp8":
            return _always(_block(config.get("weight_block_size") or MX))
        case "fbgemm_fp8":
            return _always(PER_ROW)
        case "compressed-tensors":
            return _compressed_tensors(config)
        case "modelopt":
            return _modelopt(config)
        case _:
            raise _refuse(f"unknown quantization scheme {method!r}")


def _covers(scale: Tensor, grid: tuple[int, ...]) -> bool:
    """Makers add and drop axes of size 1, but none transposes."""
    if scale.ndim == len(grid):
        return scale.shape == grid
    return scale.squeeze().shape == tuple(size for size in grid if size != 1)


def _attach(key: str, codes: Tensor, scale: Tensor, scheme: Fp8Scheme) -> Blocks:
    if scale.dtype is torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    if scale.dtype not in SCALE_TYPES:
        raise _refuse(f"the scales of {key} are {scale.dtype}, not one of {SCALE_TYPES}")
    if not scale.float().isfinite().all():
        raise _refuse(f"the scales of {key} are not finite")
    if codes.ndim < 2 or not codes.numel():
        raise _refuse(f"{key} is FP8 with shape {list(codes.shape)}, which is not a matrix's")
    found, grids = {}, []
    for sides in scheme(key.removesuffix(".weight"), scale):
        sizes = (size if side == WHOLE else side for side, size in zip(sides, codes.shape[-2:]))
        block = (*[1] * (codes.ndim - 2), *sizes)
        grids.append(count_blocks(codes.shape, block))
        if _covers(scale, grids[-1]):
            found[tuple(map(min, block, codes.shape))] = Blocks(
                codes, scale.reshape(grids[-1]), block
            )
    if len(found) != 1:
        raise _refuse(
            f"{key} is {list(codes.shape)} with scales {list(scale.shape)}, but the config asks "
            f"for scales {' or '.join(str(list(grid)) for grid in grids) or 'on no layer'}"
        )
    return found.popitem()[1]


def _take_scale(tensors: dict[str, Tensor], key: str) -> Tensor:
    if key.endswith(".weight"):
        names = [key.removesuffix("weight") + name for name in WEIGHT_SCALES]
    else:  # a stack of experts
        names = [f"{key}_scale_inv", f"{key}_scale", f"{key}_weight_scale"]
    present = [name for name in names if name in tensors]
    if len(present) != 1:
        raise _refuse(
            f"{key} is FP8, and needs exactly one scale ({names[0]} or {names[1]}), "
            f"but has {present or 'none'}"
        )
    zero_point = tensors.pop(f"{key}_zero_point", None)
    if zero_point is not None and zero_point.float().any():
        raise _refuse(f"{key} has a zero point, which halftile does not apply")
    return tensors.pop(present[0])


def _take_from_state_dict(tensors: dict[str, Tensor], key: str) -> Leaf:
    """`torch.save` writes this form, and so does transformers for a partly accelerated model."""
    tensors.pop(key, None)
    if key + GROUPS_SUFFIX in tensors:
        with _refusing():
            return take_groups(tensors, key)
    names = [key + suffix for suffix in (CODES_SUFFIX, SCALE_SUFFIX, BLOCK_SUFFIX)]
    if missing := [name for name in names if name not in tensors]:
        raise _refuse(f"{names[0]} comes without {missing[0]}")
    codes, scale, block = map(tensors.pop, names)
    return _attach(key, codes, scale, _always(_block(block.flatten().tolist()[-2:])))


def take_weights(tensors: dict[str, Tensor], scheme: Scheme | None) -> dict[str, Storage]:
    """Takes the quantized weights and all that belongs to them out of a checkpoint's tensors."""
    weights: dict[str, Storage] = {}
    for key in [k.removesuffix(JOINS_SUFFIX) for k in tensors if k.endswith(JOINS_SUFFIX)]:
        if f"{key}.0{CODES_SUFFIX}" in tensors:
            tensors.pop(key, None)
            weights[key] = take_joined(tensors, key, partial(_take_from_state_dict, tensors))
    for key in [k.removesuffix(CODES_SUFFIX) for k in tensors if k.endswith(CODES_SUFFIX)]:
        if tensors[key + CODES_SUFFIX].dtype in FP8_TYPES or key + GROUPS_SUFFIX in tensors:
            weights[key] = _take_from_state_dict(tensors, key)
    return {**weights, **_take_by_scheme(tensors, scheme)}


def _take_unscaled(tensors: dict[str, Tensor], keys: list[str]) -> dict[str, Blocks]:
    """A model that was only cast to FP8 has its values as codes."""
    if packed := next((key for key in tensors if key.endswith(PACKED_WEIGHT)), None):
        raise _refuse(f"there is {packed}, but the checkpoint does not name its scheme")
    if keys and (scale := next(filter(SCALES.search, tensors), None)):
        raise _refuse(
            f"{keys[0]} is FP8 and there is {scale}, but the checkpoint does not name its scheme"
        )
    return {key: unscaled(tensors.pop(key)) for key in keys}


def _take_packed(tensors: dict[str, Tensor], key: str, form: PackedForm) -> Groups:
    has_zero = key + ZERO_SUFFIX in tensors
    with _refusing():
        w = take_packed(tensors, key)
    found = PackedForm(w.format, w.group, has_zero)
    if found != PackedForm(form.format, form.group_of(w), form.has_zero):
        raise _refuse(f"{key} is {found}, but the config asks for {form}")
    return w


def _take_by_scheme(tensors: dict[str, Tensor], scheme: Scheme | None) -> Mapping[str, Leaf]:
    for key in list(filter(UNUSED.search, tensors) if scheme else ()):
        layer = key.rpartition(".")[0]
        has_weight = f"{layer}.weight" in tensors or layer + PACKED_WEIGHT in tensors
        if has_weight or key.endswith("_zero_point"):
            del tensors[key]
    keys = [k for k, t in tensors.items() if t.dtype in FP8_TYPES and not k.endswith("_zero_point")]
    if scheme is None:
        return _take_unscaled(tensors, keys)
    weights: dict[str, Leaf]
    if isinstance(scheme, PackedForm):
        keys = [k.removesuffix(PACKED_SUFFIX) for k in tensors if k.endswith(PACKED_WEIGHT)]
        weights = {k: _take_packed(tensors, k, scheme) for k in keys}
    else:
        weights = {k: _attach(k, tensors.pop(k), _take_scale(tensors, k), scheme) for k in keys}
    for key in tensors:
        layer, _, name = key.rpartition(".")
        if name.startswith("weight_") and re.search("scale|packed|zero_point|g_idx", name):
            raise _refuse(
                f"{key} is no part of a weight that halftile reads; the scheme is unknown"
            )
        if f"{layer}.weight" in weights and name != "bias":
            raise _refuse(f"{key} would change what {layer}.weight means; the scheme is unknown")
    return weights
