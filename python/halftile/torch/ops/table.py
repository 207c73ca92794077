"""The operators of PyTorch's that an accelerated module gets halftile's for."""

from __future__ import annotations

import torch

from .._dispatch import replace
from .._private import ENCODER_LAYER, FLASH_ATTENTION, GROUPED_MM, MULTIHEAD_ATTENTION
from . import attention, convolution, encoder, linear, pointwise, products

aten = torch.ops.aten

PRIMITIVES = (
    (aten.mm.default, "products", products.mm),
    (aten.addmm.default, "products", products.addmm),
    (aten.bmm.default, "products", products.bmm),
    (GROUPED_MM, "experts", products.grouped_mm),
    (aten.convolution.default, "convolution", convolution.convolution),
    (FLASH_ATTENTION, "attention", attention.flash_attention),
    (aten.gelu.default, "activation", pointwise.gelu),
)
COMPOSITES = (
    (aten.linear.default, "linear", linear.linear),
    (aten.scaled_dot_product_attention.default, "attention", attention.attention),
    (aten.rms_norm.default, "norm", pointwise.torch_rms_norm),
    (MULTIHEAD_ATTENTION, "attention", encoder.multihead_attention),
    (ENCODER_LAYER, "encoder layer", encoder.encoder_layer),
)


def replace_operators() -> None:
    for table in PRIMITIVES, COMPOSITES:
        for operator, kind, run in table:
            replace(operator, kind, run, is_primitive=table is PRIMITIVES)
