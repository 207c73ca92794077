"""What an accelerated module does in place of its own forward pass.

Each class here is mixed into a module's class. The module stays the same object, with the same
parameters and hooks, and reads its weights at every call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._types import Math
from ._attention import TORCH_ATTENTION, attention_with_math
from ._convolution import convolve, result_size
from ._linear import linear
from ._routes import has_kernel, needs_gradient
from ._state import refuse_codes


class Layer(nn.Module):
    halftile_kind: ClassVar[str]
    halftile_weights: ClassVar[tuple[str, ...]] = ()  # the parameters that may be quantized
    halftile_math: Math

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _new_layer, type(self).__bases__, self.__getstate__()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **more: Any) -> None:
        refuse_codes(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **more)


@cache
def _mixed_class(layer: type, stock: type) -> type[Layer]:
    """It keeps the stock name, by which transformers and torch.fx know modules."""
    return type(stock.__name__, (layer, stock), {"__module__": stock.__module__})


def _new_layer(layer: type, stock: type) -> Layer:
    return object.__new__(_mixed_class(layer, stock))


def mix_in(module: Any, layer: type, math: Math) -> None:
    if not isinstance(module, Layer):
        module.__class__ = _mixed_class(layer, module.__class__)
    vars(module)["halftile_math"] = math


class Linear(Layer):
    halftile_kind = "linear"
    halftile_weights = ("weight",)
    is_transposed: ClassVar[bool] = False

    def forward(self, input: Tensor) -> Tensor:
        found: dict[str, Any] = self._parameters
        try:  # a tenth of the cost of asking the module
            weight, bias = found["weight"], found["bias"]
        except KeyError:  # pruning, for one, makes them plain attributes
            weight, bias = self.weight, self.bias
        return linear(input, weight, bias, self.halftile_math, self.is_transposed)


class TransposedLinear(Linear):
    """GPT-2's `Conv1D`."""

    is_transposed = True


class Convolution(Layer):
    halftile_kind = "convolution"

    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        if (
            has_kernel(input, weight, bias)
            and not needs_gradient(input, weight, bias)
            and weight.ndim - 1 <= input.ndim <= weight.ndim
        ):
            is_batch = input.ndim == weight.ndim
            out = _convolve_batch(self, input if is_batch else input[None], weight, bias)
            if out is not None:
                return out if is_batch else out[0]
        return super()._conv_forward(input, weight, bias)  # type: ignore[misc]


def _convolve_batch(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """None for shapes that are empty or wrong, which are PyTorch's to answer."""
    stride, dilation, groups = layer.stride, layer.dilation, layer.groups
    if isinstance(layer.padding, str) or layer.padding_mode != "zeros":
        padding = layer._reversed_padding_repeated_twice
    else:
        padding = [side for side in layer.padding[::-1] for _ in range(2)]
    if not len(stride) == len(dilation) == len(padding) // 2 == x.ndim - 2:
        return None
    sizes = result_size(x, weight, stride, padding, dilation)
    if x.shape[1] != weight.shape[1] * groups or min(*sizes, *x.shape, *weight.shape) <= 0:
        return None
    if layer.padding_mode != "zeros":
        x, padding = functional.pad(x, padding, layer.padding_mode), [0] * len(padding)
    return convolve(x, weight, bias, stride, padding, dilation, groups, layer.halftile_math)


class _Reroute(TorchFunctionMode):
    def __init__(self, math: Math) -> None:
        self.math = math

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is TORCH_ATTENTION:
            return attention_with_math(self.math, *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


class CallsAttention(Layer):
    """A module that calls PyTorch's `scaled_dot_product_attention` itself."""

    halftile_kind = "attention"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Reroute(self.halftile_math):
            return super().forward(*args, **kwargs)


class MultiheadAttention(Layer):
    halftile_kind = "attention"

    def forward(
        self: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> Any:
        inputs = query, key, value
        if (
            need_weights
            or not _is_plain_multihead(self, *inputs)
            or not _masks_fit(self, query, key, key_padding_mask, attn_mask, is_causal)
        ):
            options = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            return super().forward(*inputs, *options)
        math, order = self.halftile_math, (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        q, k, v = (
            linear(x, weight, bias, math).unflatten(-1, (self.num_heads, -1)).permute(order)
            for x, weight, bias in zip(inputs, self.in_proj_weight.chunk(3), biases)
        )
        causal = is_causal and key_padding_mask is None  # the mask is then only its picture
        mask = None if causal else _added_mask(q, key_padding_mask, attn_mask)
        heads = attention_with_math(math, q, k, v, mask, is_causal=causal)
        merged = heads.permute((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3)).flatten(2)
        return linear(merged, self.out_proj.weight, self.out_proj.bias, math), None


def _is_plain_multihead(layer: Any, query: Tensor, key: Tensor, value: Tensor) -> bool:
    batch = 0 if layer.batch_first else 1
    return (
        layer.in_proj_weight is not None
        and layer.bias_k is None
        and not (layer.add_zero_attn or (layer.training and layer.dropout))
        and has_kernel(query, key, value, layer.in_proj_weight)
        and query.ndim == key.ndim == 3
        and query.shape[batch] == key.shape[batch]
        and key.shape == value.shape
    )


def _masks_fit(
    layer: Any,
    query: Tensor,
    key: Tensor,
    padding: Tensor | None,
    mask: Tensor | None,
    causal: bool,
) -> bool:
    batch, axis = query.shape[0 if layer.batch_first else 1], 1 if layer.batch_first else 0
    scores = query.shape[axis], key.shape[axis]
    return (
        all(m is None or m.dtype in (torch.bool, query.dtype) for m in (padding, mask))
        and (padding is None or padding.shape == (batch, scores[1]))
        and (
            not causal
            if mask is None
            else mask.shape in (scores, (batch * layer.num_heads, *scores))
        )
    )


def _added_mask(q: Tensor, padding: Tensor | None, mask: Tensor | None) -> Tensor | None:
    """In these two masks, True hides."""
    masks = [] if padding is None else [padding[:, None, None]]
    if mask is not None:
        masks.append(mask if mask.ndim == 2 else mask.unflatten(0, q.shape[:2]))
    added = [torch.where(m, -torch.inf, 0.0) if m.dtype is torch.bool else m for m in masks]
    return sum(added[1:], added[0]) if added else None


class EncoderLayer(Layer):
    """`nn.TransformerEncoderLayer`, whose fused path would pass its sublayers by."""

    halftile_kind = "encoder layer"

    @property
    def activation_relu_or_gelu(self) -> int:
        return 0
