"""Low-precision neural-network kernels, on NumPy arrays, PyTorch tensors and DLPack tensors.

Every tensor of values may be float32, float16, bfloat16 or one of four FP8 types, in any mix and
with any strides. Arithmetic is float32 or better, and a result is rounded once.

Operations that return a tensor share four options:

    out         the tensor to write; otherwise a new array, or a torch tensor if the first input is
    out_dtype   its type; otherwise the first input's, or float32 where that is FP8 or Scaled
    stochastic  a Stream, or True for a freshly seeded one, to round stochastically
    saturate    what becomes of a value too large for the type; see cast

>>> import numpy as np, halftile as ht
>>> w = ht.quantize(np.float32([[1, 2], [4, 7]]), "float8_e4m3fn")
>>> ht.linear(np.float16([1, 1]), w)
array([ 3., 11.], dtype=float16)
"""

from . import _native
from ._attention import (
    AttentionReport,
    append_kv,
    attention,
    merge_attention,
    merge_block,
    softmax_block,
)
from ._elementwise import cast, layer_norm, quantize, reduce, rms_norm, rope, scaled_add
from ._products import Packed, conv2d, grouped_linear, linear, matmul, pack, unpack
from ._quantized import Quantized
from ._scaled import Scaled
from ._settings import available_isas, get_num_threads, isa, release_scratch, set_num_threads
from ._stream import Stream

__all__ = [
    "AttentionReport",
    "Packed",
    "Quantized",
    "Scaled",
    "Stream",
    "append_kv",
    "attention",
    "available_isas",
    "cast",
    "conv2d",
    "get_num_threads",
    "grouped_linear",
    "isa",
    "layer_norm",
    "linear",
    "matmul",
    "merge_attention",
    "merge_block",
    "pack",
    "quantize",
    "reduce",
    "release_scratch",
    "rms_norm",
    "rope",
    "scaled_add",
    "set_num_threads",
    "softmax_block",
    "unpack",
]
__version__ = _native.version

_native.set_classes(Scaled, Quantized, Stream, Packed, AttentionReport)
