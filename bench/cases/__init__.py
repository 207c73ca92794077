"""The tables of cases. A family is what one run of a minute or two can take."""

from collections.abc import Callable

from ..case import Group
from . import attention, calls, convolution, growth, layers, linear, low_bit, streaming, subnormals

FAMILIES: dict[str, Callable[[], list[Group]]] = {
    "attention-gaussian": attention.gaussian,
    "attention-real": attention.real,
    "attention-f32": attention.f32,
    "attention-shapes": attention.shapes,
    "attention-cache": attention.cache,
    "attention-pages": attention.pages,
    "linear-few": linear.few_rows,
    "linear-between": linear.between,
    "linear-many": linear.many_rows,
    "lowbit-int8": low_bit.int8_math,
    "lowbit-fast": low_bit.fast_math,
    "lowbit-default": low_bit.default_math,
    "lowbit-few": low_bit.few_rows,
    "lowbit-between": low_bit.between,
    "lowbit-experts": low_bit.experts,
    "lowbit-gated": low_bit.gated,
    "conv-3x3": convolution.three_by_three,
    "conv-layers": convolution.layers,
    "layers-linear": layers.linear,
    "layers-conv": layers.convolution,
    "streaming-cast": streaming.casts,
    "streaming-arithmetic": streaming.arithmetic,
    "streaming-large": streaming.large,
    "calls": calls.small,
    "threads": calls.threads,
    "subnormals": subnormals.floods,
    "growth": growth.tenfold,
}
