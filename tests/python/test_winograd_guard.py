"""Data whose sums over channels grow as fast as they can, held to the promise with no allowance
for the errors of plain f32."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import halftile as ht


def assert_within_promise(x, w):
    x, w = x.astype(np.float16), w.astype(np.float16)
    patches = sliding_window_view(x[0].astype(np.float64), w.shape[1:]).reshape(-1, w[0].size)
    filters = w.reshape(len(w), -1).astype(np.float64)
    exact = patches @ filters.T
    sizes = np.outer(np.sqrt((patches**2).mean(axis=1)), np.linalg.norm(filters, axis=1))
    for weights in (w, ht.pack(w)):
        error = np.abs(ht.conv2d(x, weights).reshape(exact.shape) - exact)
        assert (error <= 2**-11 * np.abs(exact) + 2**-12 * sizes).all()


@pytest.mark.parametrize("period", [1, 3])
@pytest.mark.parametrize("spoiled", [slice(0), slice(31, None, 32)])
def test_channels_that_repeat(period, spoiled):
    random = np.random.default_rng(0)
    x = np.tile(random.choice([-1.1, 1.1], (1, 30, 30, period)), 512)[..., :512]
    w = np.tile(random.standard_normal((32, 3, 3, period)), 512)[..., :512]
    w[..., spoiled] = random.standard_normal(w[..., spoiled].shape)
    assert_within_promise(x, w)


@pytest.mark.parametrize("channels", [33, 128, 1024])
@pytest.mark.parametrize("contrast", [2.5, 10, 60])
def test_patches_that_miss_a_filter_which_their_neighbours_match(channels, contrast):
    random = np.random.default_rng(0)
    pattern = random.standard_normal(channels)
    x = random.choice([-1, 1], (1, 30, 30, 1)) * pattern
    w = random.standard_normal((64, 3, 3, 1)) * pattern
    w[..., 0] = 0
    quiet = np.ix_(*[np.arange(30) % 8 < 3] * 2)
    x[0][quiet] = np.eye(channels)[0] * np.linalg.norm(pattern) * np.sqrt(0.75 / contrast)
    assert_within_promise(x, w)
