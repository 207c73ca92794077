"""Integer and 4-bit matrices as compressed-tensors' packed formats hold them.

    name_packed         integers: int32 [N, words], of codes that count up from the least
                        FP4: uint8 [N, K / 2]
    name_scale          [N, groups]
    name_shape          integers: N and K
    name_zero_point     int32 [words, groups], packed along N
    name_global_scale   NVFP4: [1], by which the scales are divided

The codes' bytes are halftile's own, so a file's are read where they lie.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._quantized import Quantized
from .groups import FP4, Groups, from_operand, naming

PACKED_SUFFIX = "_packed"
ZERO_SUFFIX = "_zero_point"
SUFFIXES = (PACKED_SUFFIX, "_scale", "_shape", ZERO_SUFFIX, "_global_scale", "_g_idx")


def _as_words(codes: Tensor) -> Tensor:
    spare = -codes.shape[1] % 4
    whole = (pad(codes, (0, spare)) if spare else codes).contiguous()
    return whole.flatten().view(torch.int32).view(len(codes), -1)


def _unsigned(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8) ^ 128 if codes.dtype is torch.int8 else codes


def _in_pairs(codes: Tensor) -> Tensor:
    """Two to a byte along the last axis, the first in the low half."""
    codes = pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., ::2] | codes[..., 1::2] << 4


def split_packed(name: str, w: Groups, dtype: torch.dtype) -> dict[str, Tensor]:
    """`dtype` is the model's. A reader computes in the scales' type, so that is no narrower."""
    if w.format in FP4:
        scale = w.scale.view(torch.float8_e4m3fn) if w.format == "nvfp4" else w.scale
        parts = {PACKED_SUFFIX: w.codes.contiguous()}
    else:
        scale = w.scale.to(torch.promote_types(w.scale.dtype, dtype))
        parts = {PACKED_SUFFIX: _as_words(_unsigned(w.codes))}
        parts["_shape"] = torch.tensor(w.shape, device="cpu")
    parts["_scale"] = scale.clone(memory_format=torch.contiguous_format)
    if w.zero is not None:
        zero = _in_pairs(w.zero.t()) if w.format == "int4" else _unsigned(w.zero.t())
        parts[ZERO_SUFFIX] = _as_words(zero).t().contiguous()
    if w.tensor_scale is not None:
        parts["_global_scale"] = w.tensor_scale.reciprocal().reshape(1)
    return {name + suffix: tensor for suffix, tensor in parts.items()}


def _narrowest(scale: Tensor) -> Tensor:
    """Undoes what `split_packed` did for a wider model."""
    if scale.dtype in (torch.float32, torch.float64):
        for dtype in torch.bfloat16, torch.float16:
            if (narrow := scale.to(dtype)).to(scale.dtype).equal(scale):
                return narrow
    return scale.float() if scale.dtype is torch.float64 else scale


def take_packed(tensors: dict[str, Any], name: str) -> Groups:
    """The tensors' types and shapes tell the format. Faulty ones are a ValueError."""
    parts = {f"weight{end}": tensors.pop(name + end) for end in SUFFIXES if name + end in tensors}
    if "weight_scale" not in parts:
        raise ValueError(f"{name}_scale is missing")
    parts["weight_scale"] = _narrowest(parts["weight_scale"])
    with naming(name, "packed"):
        shape = parts.get("weight_shape")
        is_bytes = shape is not None and parts["weight_packed"].nbytes >= shape.prod()
        w = from_operand(Quantized.from_compressed_tensors(**parts, num_bits=8 if is_bytes else 4))
    scales = w.scale.view(FP4[w.format][1]) if w.format in FP4 else w.scale, w.tensor_scale
    if not all(scale is None or scale.float().isfinite().all() for scale in scales):
        raise ValueError(f"the scales of {name} are not finite")
    return w
