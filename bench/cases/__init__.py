"""The tables of cases. A family is what one run of well under a minute can take."""

from collections.abc import Callable

from ..case import Group
from . import attention, calls, convolution, growth, layers, linear, streaming, subnormals

FAMILIES: dict[str, Callable[[], list[Group]]] = {
    "attention-gaussian": attention.gaussian,
    "attention-real": attention.real,
    "attention-f32": attention.f32,
    "attention-shapes": attention.shapes,
    "attention-cache": attention.cache,
    "linear-few": linear.few_rows,
    "linear-between": linear.between,
    "linear-many": linear.many_rows,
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
