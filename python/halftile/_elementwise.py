"""Casts, quantization, scaled add, the sum of partial results, norms and rope."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, overload

from ._builtin import builtin
from ._quantized import Quantized
from ._scaled import Scaled
from ._types import Activation, DType, Input, Layout, Number, Stochastic, T, Tensor


@builtin
def cast(
    x: T | Scaled[T] | Quantized[T],
    dtype: DType | None = None,
    *,
    out: T | None = None,
    out_dtype: DType | None = None,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> T:
    """`x` rounded in one step to `dtype`, or to the type of `out`.

    Rounding is to nearest, ties to even. With `stochastic`, it is to the upper neighbour with a
    chance equal to the fractional distance. `saturate` says what overflow and infinity become:

        True   both become the largest finite value
        False  both become infinity, or NaN where the type has none
        None   overflow clamps for FP8 only; infinity is never hidden

    >>> ht.cast(np.float32([1.07, 500]), "float8_e4m3fn").tolist()
    [1.125, 448.0]
    """


@overload
def quantize(  # type: ignore[overload-overlap]
    x: T | Scaled[T],
    dtype: Literal["int4", "mxfp4", "nvfp4"],
    *,
    block: Sequence[int] | None = None,
    scale_dtype: DType | None = None,
    zero_point: bool = False,
) -> Quantized[T]: ...


@overload
def quantize(
    x: T | Scaled[T],
    dtype: DType,
    *,
    block: Sequence[int] | None = None,
    scale_dtype: DType | None = None,
    zero_point: Literal[True],
) -> Quantized[T]: ...


@overload
def quantize(x: T | Scaled[T], *, scale: Tensor | None, out: Quantized[T]) -> Quantized[T]: ...


@overload
def quantize(
    x: T | Scaled[T],
    dtype: DType | None = None,
    *,
    block: Sequence[int] | None = None,
    scale: Tensor | float | None = None,
    scale_dtype: DType | None = None,
    zero_point: Literal[False] = False,
    power_of_two: bool = False,
    out: Scaled[T] | None = None,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> Scaled[T]: ...


@builtin
def quantize(
    x: T | Scaled[T],
    dtype: DType | None = None,
    *,
    block: Sequence[int] | None = None,
    scale: Tensor | float | None = None,
    scale_dtype: DType | None = None,
    zero_point: bool = False,
    power_of_two: bool = False,
    out: Scaled[T] | Quantized[T] | None = None,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> Scaled[T] | Quantized[T]:
    """`x` as codes of type `dtype` and their scales. A code is the cast of `x / scale`.

    Unless `scale` is given, a scale is the largest finite `|x|` over the type's largest value, at
    least 2^-126, and with `power_of_two` rounded up to one. It covers the tensor, or a `block` of
    the last two axes, where -1 is the whole axis. It is float32, or rounded up to `scale_dtype`.

    The codes of "int8" run from -127 to 127. A block that holds NaN or infinity gets a scale of
    NaN, and under a given `scale` it is refused.

    `out` may be a slice of a Scaled, which then sets the type and the blocks. A slice that shares
    scales with elements outside it cannot change them, so it needs `scale=out.scale`.

    >>> w = ht.quantize(np.float32([[1, -7], [0, 896]]), "float8_e4m3fn", block=(1, -1))
    >>> w.scale.ravel()
    array([0.015625, 2.      ], dtype=float32)

    "int4", "mxfp4" and "nvfp4" make weights `[N, K]` or `[E, N, K]` into a Quantized, as "int8"
    does with `zero_point`. Each group gets the scale with the least error of several. Integers
    take `block=(1, size)`, by default (1, 32), `scale_dtype`, by default bfloat16, and
    `zero_point`. With `out=w, scale=w.scale`, only the codes of a Quantized are written. No other
    option applies, and NaN and infinity are refused.

    >>> ht.quantize(np.ones((8, 256), np.float32), "int4", block=(1, 128))
    Quantized(int4[8, 256], scale=bfloat16[8, 2])
    """


@builtin
def scaled_add(
    x: T,
    y: Input,
    *,
    a: Number = 1.0,
    b: Number = 1.0,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> T:
    """Sets `x` to `a * x + b * y`, and returns it.

    `y` broadcasts. `a` and `b` are numbers or one-element tensors, and are used as float32. With
    `a=0` the old `x` is not read.

    >>> ht.scaled_add(np.float16([1, 2]), np.float32([8, 16]), b=-0.25)
    array([-1., -2.], dtype=float16)
    """


@builtin
def reduce(
    partials: Sequence[T | Scaled[T]],
    *,
    bias: Input | None = None,
    activation: Activation = None,
    layout: Layout = "rows",
    out: T | None = None,
    out_dtype: DType | None = None,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> T:
    """`activation(sum(partials) + bias)`, for a list or tuple of tensors of one shape.

    `bias` runs along the columns. With `layout="panels"` the partials and the result are
    `[ceil(columns / 16), rows, 16]`, and the length of `bias` is the true width. The result is
    float32 where the types of the partials and the bias differ.

    >>> partials = [np.float16([[1, -4]]), np.float16([[2, 1]])]
    >>> ht.reduce(partials, bias=np.float16([1, 1]), activation="relu")
    array([[4., 0.]], dtype=float16)
    """


@builtin
def layer_norm(
    x: T | Scaled[T],
    weight: Input | None = None,
    bias: Input | None = None,
    *,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    out: T | None = None,
    out_dtype: DType | None = None,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> T:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis.

    `residual` and `weight_offset` are as in rms_norm.

    >>> ht.layer_norm(np.float16([10, 30]))
    array([-1.,  1.], dtype=float16)
    """


@builtin
def rms_norm(
    x: T | Scaled[T],
    weight: Input | None = None,
    *,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    out: T | None = None,
    out_dtype: DType | None = None,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> T:
    """`x / sqrt(mean(x * x) + eps) * weight`, over the last axis.

    >>> ht.rms_norm(np.float16([4, -4]), np.float16([1, 2]))
    array([ 1., -2.], dtype=float16)

    `weight_offset` is added to `weight`, in float32. Gemma's is 1.

    >>> ht.rms_norm(np.float16([4, -4]), np.float16([1, 2]), weight_offset=1)
    array([ 2., -3.], dtype=float16)

    With `residual`, of x's shape and any type, it does `residual += x` and returns the norm of
    that. The bits are those of `scaled_add(residual, x)` and then the norm, so `stochastic` and
    `saturate` apply to the norm alone. `out` may be `x`, or `residual` for a post-norm model.

    >>> stream = np.float32([1, -7])
    >>> ht.rms_norm(np.float16([3, 3]), residual=stream), stream
    (array([ 1., -1.], dtype=float16), array([ 4., -4.], dtype=float32))
    """


@builtin
def rope(
    x: T | Scaled[T],
    cos: Input,
    sin: Input,
    *,
    interleaved: bool = False,
    out: T | None = None,
    out_dtype: DType | None = None,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> T:
    """Rotary position embedding: a pair `(a, b)` becomes `(a * cos - b * sin, b * cos + a * sin)`.

    `x` is `[..., L, D]`. `cos` and `sin` are `[..., L, R / 2]`, and broadcast over its other axes.
    They turn the first R channels, and the rest are copied. Pair i is channels i and i + R / 2, as
    in transformers, whose tables hold each column twice: pass their first halves. With
    `interleaved` it is 2i and 2i + 1, as in GPT-J. `out` may be `x`, or a slice of a cache.

    >>> x = np.float16([[1, 2, 3, 4, 5]])
    >>> cos, sin = np.float32([[0, 1]]), np.float32([[1, 0]])
    >>> ht.rope(x, cos, sin)
    array([[-3.,  2.,  1.,  4.,  5.]], dtype=float16)
    >>> ht.rope(x, cos, sin, interleaved=True)
    array([[-2.,  1.,  3.,  4.,  5.]], dtype=float16)
    """
