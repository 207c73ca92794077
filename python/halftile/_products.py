"""Linear layers, matrix products and convolution."""

from __future__ import annotations

from typing import Any, NoReturn, final

from ._builtin import builtin
from ._quantized import Quantized
from ._scaled import Scaled
from ._types import Activation, DType, Input, Integers, Math, Padding, Pair, Stochastic, T


@final
class Packed:
    """Weights from `pack`: an immutable copy that threads may share. It lives in memory only.

    >>> ht.pack(np.ones((32, 64), np.float16)).shape
    (32, 64)
    """

    __slots__ = ("_handle", "_nbytes", "_shape")

    _handle: object
    _shape: tuple[int, ...]
    _nbytes: int

    def __init__(self) -> None:
        raise TypeError("a Packed is made by halftile.pack")

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights."""
        return self._shape

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return self._nbytes

    def __copy__(self) -> Packed:
        return self

    def __deepcopy__(self, memo: object) -> Packed:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Packed suits only this CPU; pickle the weights, and pack them again")

    def __repr__(self) -> str:
        return f"Packed(shape={self._shape}, nbytes={self._nbytes})"


@builtin
def _pack(
    w: Input | Quantized[Any],
    math: Math,
    compact: bool,
    stride: Pair | None,
    padding: Padding | None,
    dilation: Pair | None,
    groups: int,
) -> tuple[object, tuple[int, ...], int]:
    """The handle, the shape and the bytes."""


def pack(
    w: Input | Quantized[Any],
    *,
    math: Math = "default",
    compact: bool = False,
    stride: Pair | None = None,
    padding: Padding | None = None,
    dilation: Pair | None = None,
    groups: int = 1,
) -> Packed:
    """Prepares `w` once, for `linear`, `grouped_linear` or `conv2d`, whichever takes its rank.

    The options say what the calls will ask for, and a call that asks for something else is
    refused. None, and the default `math`, allow anything. Linear weights keep their values and
    their width. So do `compact` filters, which are slower where a layer has few pixels; depthwise
    ones keep only their values.

    >>> w = ht.pack(np.float16([[1, 2], [3, 4]]))
    >>> ht.linear(np.float16([1, 1]), w)
    array([3., 7.], dtype=float16)
    """
    packed = Packed.__new__(Packed)
    parts = _pack(w, math, compact, stride, padding, dilation, groups)
    packed._handle, packed._shape, packed._nbytes = parts
    return packed


@builtin
def unpack(
    w: Packed,
    *,
    rows: Integers | None = None,
    out: Any = None,
    out_dtype: DType | None = None,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> Any:
    """The values of packed weights, with any scales applied, in `out` or a new NumPy array.

    Its type is that of the weights, or float32 where they are FP8, scaled or quantized. Filters
    that became int16 are refused: with `math="fast"`, pack them as `compact`. `rows` chooses some
    of a matrix, as an embedding does; given as a torch tensor, it makes the result one.

    >>> ht.unpack(ht.pack(np.float16([[1, 2], [3, 4]])))
    array([[1., 2.],
           [3., 4.]], dtype=float16)
    """


@builtin
def linear(
    x: T | Scaled[T],
    w: Input | Quantized[Any] | Packed,
    bias: Input | None = None,
    *,
    output_scale: Input | None = None,
    gate: Input | Quantized[Any] | Packed | None = None,
    gate_bias: Input | None = None,
    add: Input | None = None,
    activation: Activation = None,
    math: Math = "default",
    out: T | None = None,
    out_dtype: DType | None = None,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> T:
    """`activation(x @ w.T + bias + add)`, for `x` `[..., K]` and `w` `[N, K]`.

    A `gate`, which has `w`'s shape and any type, makes that
    `activation(x @ gate.T + gate_bias) * (x @ w.T + bias + add)`, still rounded once.
    Without one, an `output_scale` `[N]` multiplies `x @ w.T`, as a layer scale would.

    `add` broadcasts to the result and sets its default type; `add=out` accumulates.
    `math="fast"` allows block-scaled int16 products, `"int8"` also allows 8-bit rows of `x`, and
    `"strict"` is plain float32 throughout.

    >>> ht.linear(np.float16([[1, 2]]), np.float16([[3, 4], [5, 6]]), np.float16([0.5, 0]))
    array([[11.5, 17. ]], dtype=float16)
    >>> up, gate = np.float16([[3, 4], [5, 6]]), np.float16([[0, 1], [-1, 0]])
    >>> ht.linear(np.float16([1, 2]), up, gate=gate, activation="relu")
    array([22.,  0.], dtype=float16)
    """


@builtin
def grouped_linear(
    x: T | Scaled[T],
    w: Input | Quantized[Any] | Packed,
    experts: Integers,
    bias: Input | None = None,
    *,
    gate: Input | Quantized[Any] | Packed | None = None,
    gate_bias: Input | None = None,
    add: Input | None = None,
    activation: Activation = None,
    math: Math = "default",
    out: T | None = None,
    out_dtype: DType | None = None,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> T:
    """`linear` for each token and each expert that it chose, as `[..., top, N]`.

    `w` and `gate` are `[E, N, K]`, and their biases `[E, N]`. `experts` is `[..., top]`, with
    integers from 0 to E - 1. `x` is `[..., K]`, or `[..., top, K]` with a row for each choice.
    Experts that no token chose are not read.

    >>> w = np.float16([[[1, 0]], [[0, 1]], [[1, 1]]])
    >>> ht.grouped_linear(np.float16([[1, 2], [4, 3]]), w, [[0, 2], [2, 1]])[..., 0]
    array([[1., 3.],
           [7., 3.]], dtype=float16)
    """


@builtin
def matmul(
    a: T | Scaled[T],
    b: Input,
    *,
    math: Math = "default",
    out: T | None = None,
    out_dtype: DType | None = None,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> T:
    """`a @ b`, as `numpy.matmul`. The result is float32 where their types differ.

    >>> ht.matmul(np.float16([[1, 2]]), np.float32([[3], [4]]))
    array([[11.]], dtype=float32)
    """


@builtin
def conv2d(
    x: T | Scaled[T],
    w: Input | Packed,
    bias: Input | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    output_scale: Input | None = None,
    add: Input | None = None,
    activation: Activation = None,
    math: Math = "default",
    out: T | None = None,
    out_dtype: DType | None = None,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> T:
    """`activation(x correlated with w + bias + add)`, as `[N, OH, OW, O]`.

    `x` is `[N, H, W, C]` and `w` is `[O, KH, KW, C / groups]`; pass other orders, such as NCHW, as
    transposed views. `stride`, `dilation` and `padding` are a number or `(height, width)`.
    `padding` may also be `((top, bottom), (left, right))`, `"valid"` for none, or `"same"` for
    `ceil(size / stride)` outputs, with any odd row or column last. An `output_scale` `[O]`
    multiplies the sums before the bias, as a batch norm would.

    >>> x = np.float16([[1, 2], [3, 4]]).reshape(1, 2, 2, 1)
    >>> ht.conv2d(x, np.ones((1, 2, 2, 1), np.float16), padding="same")[0, :, :, 0]
    array([[10.,  6.],
           [ 7.,  4.]], dtype=float16)
    """
