"""Attention, fused and in parts."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, TypedDict, Unpack, overload

from ._builtin import builtin
from ._scaled import Scaled
from ._types import DType, Input, Integers, Layout, Math, Number, Pages, Stochastic, T


@dataclass
class AttentionReport:
    """Counts the multiply-adds of the calls that it is passed to, by the arithmetic that did them.

    >>> report = ht.AttentionReport()
    >>> x = np.ones((64, 64), np.float32)
    >>> out = ht.attention(x, x, x, math="strict", report=report)
    >>> report.int16_products, report.f32_products > 0
    (0, True)
    """

    int16_products: int = 0
    f32_products: int = 0
    bf16_products: int = 0

    @property
    def fast_share(self) -> float:
        """The part of the work that was done on pairs of int16 or bf16, from 0 to 1."""
        fast = self.int16_products + self.bf16_products
        return fast / max(fast + self.f32_products, 1)

    def _add(self, int16_products: int, f32_products: int, bf16_products: int) -> None:
        with _counting:
            self.int16_products += int16_products
            self.f32_products += f32_products
            self.bf16_products += bf16_products


# Threads may share a report. A fork waits for the lock, so that no child finds it held.
_counting = threading.Lock()
os.register_at_fork(
    before=_counting.acquire, after_in_parent=_counting.release, after_in_child=_counting.release
)


if TYPE_CHECKING:

    class _Options(TypedDict, Generic[T], total=False):
        scale: Number | None
        mask: Input | None
        causal: bool
        q_offset: Integers | Literal["end"] | None
        kv_lengths: Integers | None
        q_starts: Integers | None
        kv_starts: Integers | None
        pages: Pages | None
        window: Sequence[int | None] | None
        softcap: Number | None
        sinks: Input | None
        math: Math
        report: AttentionReport | None
        out: T | None
        out_dtype: DType | None
        stochastic: Stochastic
        saturate: bool | None


@overload
def attention(  # type: ignore[overload-overlap]
    q: T | Scaled[T],
    k: Input,
    v: Input,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options[T]],
) -> T: ...
@overload
def attention(  # type: ignore[overload-overlap]
    q: T | Scaled[T],
    k: Input,
    v: Input,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Options[T]],
) -> tuple[T, T]: ...
@overload
def attention(
    q: T | Scaled[T], k: Input, v: Input, *, return_lse: bool, **options: Unpack[_Options[T]]
) -> T | tuple[T, T]: ...
@builtin
def attention(
    q: T | Scaled[T],
    k: Input,
    v: Input,
    *,
    scale: Number | None = None,
    mask: Input | None = None,
    causal: bool = False,
    q_offset: Integers | Literal["end"] | None = None,
    kv_lengths: Integers | None = None,
    q_starts: Integers | None = None,
    kv_starts: Integers | None = None,
    pages: Pages | None = None,
    window: Sequence[int | None] | None = None,
    softcap: Number | None = None,
    sinks: Input | None = None,
    return_lse: bool = False,
    math: Math = "default",
    report: AttentionReport | None = None,
    out: T | None = None,
    out_dtype: DType | None = None,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> T | tuple[T, T]:
    """`softmax(scores) @ v`, without ever holding the scores.

    `q` is `[..., Hq, L, D]`, `k` is `[..., Hkv, S, D]` and `v` is `[..., Hkv, S, Dv]`. Query head
    `h` uses key head `h // (Hq / Hkv)`. Scores are `scale * q·k`, then
    `softcap * tanh(score / softcap)`, then the mask. A row that sees no key is zero. `k` and `v`
    may be a Scaled of int8 or FP8, and `v` may be a slice of `k`, as in latent attention.

    Args:
        scale: by default `1 / sqrt(D)`; zero and negative are legal.
        mask: broadcasts to `[..., Hq, L, S]`. Boolean, where True attends, or added, where only
            -inf hides.
        causal: hides the keys after each query's position.
        q_offset: query `i` stands at key position `i + q_offset`. An integer (0 is PyTorch's
            top-left), one for each batch entry, or "end" for the last query at the last valid key.
            `causal` and `window` need it when `L != S` or there are `kv_lengths`.
        kv_lengths: the valid keys of each batch entry. Nothing past them is read.
        q_starts: for sequences that lie end to end in `q` `[Hq, L, D]`, their `B + 1` offsets from
            0 to `L`. The mask and the results have the same rows. Positions and lengths count
            within each sequence.
        kv_starts: likewise for `k` `[Hkv, S, D]`, `v` and the mask's columns.
        pages: `[B, most pages]`, for `k` `[P, Hkv, page, D]`. Key `j` of sequence `b` is row
            `j % page` of page `pages[b, j // page]`. Entries past `kv_lengths` may hold anything.
        window: `(before, after)` keeps the keys within those distances; None is unbounded.
        sinks: `[Hq]`, one more score for each head, which has no value.
        return_lse: also returns the natural log of the denominator, float32 `[..., Hq, L]`.
        math: "strict" is plain float32; "fast" allows the int16 route for any result type.
        report: counts the work by its route.

    >>> q, k = np.zeros((2, 1), np.float16), np.zeros((3, 1), np.float16)
    >>> ht.attention(q, k, np.float16([[3], [6], [12]]), causal=True, q_offset="end").ravel()
    array([4.5, 7. ], dtype=float16)
    """


@builtin
def append_kv(
    k_cache: Input,
    v_cache: Input | None,
    k: Input,
    v: Input | None,
    *,
    kv_lengths: Integers | None = None,
    q_starts: Integers | None = None,
    kv_starts: Integers | None = None,
    pages: Pages | None = None,
    given_scales: bool = False,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> None:
    """Writes each sequence's new keys and values into the caches, as its last ones.

    `k` and `v` are laid out as `q` is in `attention`, and the caches as its `k` and `v`. The first
    four options are those of the call to `attention` that follows, so `kv_lengths` counts the new
    tokens. `v_cache` and `v` may both be None. Two new tokens for one place are refused, but it is
    for the caller to copy a shared page before it grows.

    A cache that is a Scaled gets the codes and scales of `quantize`. Scales that tokens or heads
    share cannot be chosen, and need `given_scales`, which uses them as they stand.

    >>> cache = ht.quantize(np.zeros((3, 1, 2, 2), np.float32), "int8", block=(1, -1))
    >>> new = np.float32([[[[254, -2]]]])  # the third key of a sequence, on its second page
    >>> ht.append_kv(cache, None, new, None, pages=[[2, 0]], kv_lengths=[3])
    >>> cache.data[0, 0, 0], cache.scale[0, 0, 0]
    (array([127,  -1], dtype=int8), array([2.], dtype=float32))
    """


@builtin
def merge_attention(
    outs: Sequence[T | Scaled[T]],
    lses: Sequence[Input],
    *,
    out: T | None = None,
    out_dtype: DType | None = None,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> tuple[T, T]:
    """Joins results of `attention` over disjoint sets of keys, and returns `(out, lse)`.

    If there are sinks, exactly one of the parts must have had them.

    >>> outs, lses = [np.float16([[2]]), np.float16([[6]])], [np.float32([0]), np.float32([0])]
    >>> ht.merge_attention(outs, lses)[0]
    array([[4.]], dtype=float16)
    """


@builtin
def softmax_block(
    scores: T | Scaled[T],
    *,
    scale: Number,
    keys: int | None = None,
    layout: Layout = "rows",
    out: T | None = None,
    out_dtype: DType | None = None,
    stochastic: Stochastic = None,
    saturate: bool | None = None,
) -> tuple[T, T, T]:
    """The IPU's first stage of attention: `(weights, row_max, row_sum)` for a block of scores.

    Over the first `keys` columns, `row_max = max(scale * scores)`,
    `weights = exp(scale * scores - row_max)` and `row_sum` is their sum. A score of -inf hides its
    key. With `layout="panels"`, scores and weights are `[ceil(columns / 16), rows, 16]`.

    >>> ht.softmax_block(np.float16([[3, 3, 99]]), scale=0.5, keys=2)
    (array([[1., 1., 0.]], dtype=float16), array([1.5], dtype=float32), array([2.], dtype=float32))
    """


@builtin
def merge_block(
    acc: T,
    acc_max: T,
    acc_sum: T,
    values: Input,
    row_max: Input,
    row_sum: Input,
    *,
    first: bool,
    last: bool,
    layout: Layout = "rows",
) -> T:
    """The IPU's second stage: folds one block into the running state in place, and returns `acc`.

    `values` is the block's weights times its `v`, in `layout`. `acc` `[rows, Dv]`, `acc_max` and
    `acc_sum` `[rows]` are float32. With `first` they are not read, and with `last` `acc` is
    divided by `acc_sum`.

    >>> acc, acc_max, acc_sum = (np.empty(shape, np.float32) for shape in [(1, 2), 1, 1])
    >>> values, row_max, row_sum = np.float16([[2, 6]]), np.float32([1.5]), np.float32([2])
    >>> ht.merge_block(acc, acc_max, acc_sum, values, row_max, row_sum, first=True, last=True)
    array([[1., 3.]], dtype=float32)
    """
