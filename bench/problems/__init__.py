"""What is computed, apart from who computes it and in which types."""

from .attention import (
    Append,
    Attention,
    HostileAttention,
    LatentAttention,
    PaddedByBias,
    RealAttention,
    Sequences,
    UnevenAttention,
)
from .base import Problem
from .layers import Experts, Gated, Layer, Projection
from .products import Conv, Linear, Matmul
from .streaming import (
    Cast,
    LayerNorm,
    MergeAttention,
    MergeBlock,
    Quantize,
    Reduce,
    ResidualNorm,
    RmsNorm,
    Rope,
    ScaledAdd,
    SoftmaxBlock,
    Streaming,
    activate,
)

__all__ = [
    "Append",
    "Attention",
    "Cast",
    "Conv",
    "Experts",
    "Gated",
    "HostileAttention",
    "LatentAttention",
    "Layer",
    "LayerNorm",
    "Linear",
    "Matmul",
    "MergeAttention",
    "MergeBlock",
    "PaddedByBias",
    "Problem",
    "Projection",
    "Quantize",
    "RealAttention",
    "Reduce",
    "ResidualNorm",
    "RmsNorm",
    "Rope",
    "ScaledAdd",
    "Sequences",
    "SoftmaxBlock",
    "Streaming",
    "UnevenAttention",
    "activate",
]
