"""What an accelerated module does in place of its own forward pass.

Each class here is mixed into a module's class. The module stays the same object, with the same
parameters and hooks, and reads its weights at every call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from .._types import Math
from ._attention import TORCH_ATTENTION, attention_with_math
from ._convolution import convolve_batch
from ._linear import linear
from ._multihead import multihead
from ._routes import has_kernel, needs_gradient


class Layer(nn.Module):
    halftile_kind: ClassVar[str]
    halftile_weights: ClassVar[tuple[str, ...]] = ()  # the parameters that may be quantized
    halftile_math: Math

    def halftile_obstacle(self) -> str | None:
        """Why a later change to the model has left all its work to PyTorch."""
        return None

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _new_layer, type(self).__bases__, self.__getstate__()


@cache
def _mixed_class(layer: type, stock: type) -> type[Layer]:
    """It keeps the stock name, by which transformers and torch.fx know modules."""
    return type(stock.__name__, (layer, stock), {"__module__": stock.__module__})


def _new_layer(layer: type, stock: type) -> Layer:
    return object.__new__(_mixed_class(layer, stock))


def _class_for(module: nn.Module, layer: type) -> type:
    own: type = type(module)
    if not parametrize.is_parametrized(module):
        return _mixed_class(layer, own)
    # PyTorch made this class, and goes back to its first base to remove the parametrizations.
    return type(own.__name__, (_mixed_class(layer, own.__bases__[0]),), dict(vars(own)))


def mix_in(module: Any, layer: type, math: Math) -> None:
    if not isinstance(module, Layer):
        module.__class__ = _class_for(module, layer)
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
            out = convolve_batch(self, input if is_batch else input[None], weight, bias)
            if out is not None:
                return out if is_batch else out[0]
        return super()._conv_forward(input, weight, bias)  # type: ignore[misc]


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
        if not need_weights:
            out = multihead(self, *inputs, key_padding_mask, attn_mask, is_causal)
            if out is not None:
                return out, None
        options = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        return super().forward(*inputs, *options)


class EncoderLayer(Layer):
    """`nn.TransformerEncoderLayer`, whose fused path would pass its sublayers by."""

    halftile_kind = "encoder layer"

    @property
    def activation_relu_or_gelu(self) -> int:
        return 0
