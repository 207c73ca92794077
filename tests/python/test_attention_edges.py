"""Faults that other attention kernels have shipped, at sizes that reach each route."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import halftile as ht
from reference import UNIT, wide

nan, inf = np.nan, np.inf


class Route(NamedTuple):
    """Grows a case of one head and D = 1, without changing its answer."""

    heads: int
    rows: int  # copies of the queries, where position does not matter
    keys: int  # copies of the keys, likewise
    depth: int
    dtype: str
    math: str

    def tensor(self, values, copies=1, heads=1, fills=False):
        """[1, heads, tokens, depth], padded with zeros, or with the value if it `fills`."""
        x = np.zeros((1, heads, len(values) * copies, self.depth), self.dtype)
        x[..., : self.depth if fills else 1] = np.tile(values, copies)[:, None]
        return x

    def attend(self, q, k, v, *, mask=None, scale=1, **options):
        rows, keys = (1, 1) if options else (self.rows, self.keys)
        out, lse = ht.attention(
            self.tensor(q, rows, self.heads),
            self.tensor(k, keys),
            self.tensor(v, keys, fills=True),
            mask=None if mask is None else np.tile(mask, keys),
            scale=scale,
            return_lse=True,
            math=self.math,
            **options,
        )
        return np.moveaxis(wide(out), -1, 0), wide(lse) - math.log(keys)

    def check(self, results, out, lse=None):
        exact = self.dtype == "float32" and self.math != "fast"
        tolerance = 2e-6 if exact else 8 * max(UNIT[self.dtype], UNIT["float16"])
        for got, expected, atol in zip(results, (out, lse), (0, tolerance)):
            if expected is not None:
                expected = np.broadcast_to(expected, got.shape)
                np.testing.assert_allclose(got, expected, rtol=tolerance, atol=atol)


SIZES = [(1, 1, 1, 1), (4, 1, 67, 64), (2, 3, 3, 17), (2, 130, 100, 64)]
ARITHMETIC = [
    ("float32", "default"),
    ("float32", "fast"),
    ("float16", "default"),
    ("float16", "strict"),
    ("bfloat16", "default"),
]
ROUTES = [Route(*size, *arithmetic) for size in SIZES for arithmetic in ARITHMETIC]


@pytest.fixture(params=ROUTES, ids=lambda route: "-".join(map(str, route)))
def route(request):
    return request.param


@pytest.mark.parametrize("mask", [np.array([False, False]), np.float32([-inf, -inf])])
def test_a_row_that_sees_no_key(route, mask):
    route.check(route.attend([0], [0, 0], [2, 6], mask=mask), 0, -inf)


def test_the_lowest_float_is_a_bias(route):
    route.check(route.attend([0], [0, 0], [2, 6], mask=np.float32([-3.4028235e38] * 2)), 4)


def test_the_first_blocks_are_wholly_hidden(route):
    route = route._replace(keys=1)
    results = route.attend([0], [0] * 1030, [9] * 1028 + [2, 6], mask=np.arange(1030) >= 1028)
    route.check(results, 4, math.log(2))


def test_where_the_causal_diagonal_lies(route):
    case = [0, 0], [0, 0, 0], [3, 6, 12]
    route.check(route.attend(*case, causal=True, q_offset=0), [3, 4.5])
    route.check(route.attend(*case, causal=True, q_offset="end"), [4.5, 7])
    with pytest.raises(ValueError, match=r"(?i)q_offset.*end"):
        route.attend(*case, causal=True)


@pytest.mark.parametrize("junk", [nan, inf, -inf])
def test_junk_in_a_hidden_slot(route, junk):
    for hiding in [
        {"mask": np.array([True, True, False])},
        {"mask": np.float16([0, 0, -inf])},
        {"kv_lengths": [2]},
        {"causal": True, "q_offset": 1},
        {"window": (1, 0), "q_offset": 1},
    ]:
        route.check(route.attend([1], [0, 0, junk], [2, 6, junk], **hiding), 4, math.log(2))


@pytest.mark.parametrize("junk", [nan, inf])
def test_junk_that_only_later_rows_see(route, junk):
    out, _ = route.attend([1] * 200, [0] * 200, [3] * 150 + [junk] * 50, causal=True)
    route.check([out[..., :150]], 3)
    route.check([out[..., 150:]], junk)


def test_a_visible_nan_is_not_swallowed(route):
    route.check(route.attend([nan], [1, 2], [2, 6]), nan, nan)
    route.check(route.attend([1], [nan, 2], [2, 6]), nan, nan)
    route.check(route.attend([1], [1, 2], [nan, 6]), nan)
    route.check(route.attend([1], [1, 2], [2, 6], mask=np.float32([nan, 0])), nan, nan)


def test_scores_overflow_f16(route):
    route.check(route.attend([300], [300, 298 if route.dtype == "bfloat16" else 299], [1, 5]), 1)


def test_the_value_sum_overflows_f16(route):
    route.check(route.attend([1], [1] * 4, [40000] * 4), 40000)


@pytest.mark.parametrize("scale", [0, -1])
def test_the_mask_comes_after_the_scale(route, scale):
    route.check(route.attend([1, 1], [0, 0], [2, 6], causal=True, scale=scale), [2, 4])
    masked = route.attend([1], [0, 0], [2, 6], mask=np.float32([0, -inf]), scale=scale)
    route.check(masked, 2)


def test_empty_shapes(route):
    out, lse = route.attend([], [1, 2], [2, 6])
    assert (out.size, lse.size) == (0, 0)
    route.check(route.attend([1], [], []), 0, -inf)
    q, none = route.tensor([1], heads=2), route.tensor([1], heads=0)
    with pytest.raises(ValueError, match="head"):
        ht.attention(q, none, none)


def test_strides_are_honoured(route):
    v = np.tile(np.array([[1, 2], [3, 4]], route.dtype), (route.depth, route.keys)).T
    q, k = (np.zeros((tokens, route.depth), route.dtype) for tokens in (route.rows, len(v)))
    route.check([wide(ht.attention(q, k, v, math=route.math))], [1.5, 3.5] * route.depth)


@pytest.mark.parametrize("width", [1, 17, 64])
@pytest.mark.parametrize("empty", [0, nan])
def test_merging_empty_states(width, empty):
    def merge(*parts):
        outs = [np.full((3, width), out, np.float16) for out, _ in parts]
        out, lse = ht.merge_attention(outs, [np.full(3, lse, np.float32) for _, lse in parts])
        return np.unique(out).item(), np.unique(lse).item()

    assert merge((empty, -inf), (empty, -inf)) == (0, -inf)
    assert merge((5, 1), (empty, -inf)) == merge((empty, -inf), (5, 1)) == (5, 1)
