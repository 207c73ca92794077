"""Winograd's route gives way where it could not keep the promised accuracy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import halftile as ht


@pytest.mark.parametrize("period", [1, 3, 5])
def test_filters_that_repeat_over_many_channels(period):
    random = np.random.default_rng(0)
    x = np.tile(random.standard_normal((1, 32, 32, period)), 510 // period).astype(np.float16)
    w = np.tile(random.standard_normal((32, 3, 3, period)), 510 // period).astype(np.float16)
    patches = sliding_window_view(x[0].astype(np.float64), w.shape[1:]).reshape(30 * 30, -1)
    filters = w.reshape(32, -1).astype(np.float64)
    exact = patches @ filters.T
    sizes = np.outer(np.sqrt((patches**2).mean(axis=1)), np.linalg.norm(filters, axis=1))
    for weights in (w, ht.pack(w)):
        error = np.abs(ht.conv2d(x, weights).reshape(exact.shape) - exact)
        assert (error <= 2**-11 * np.abs(exact) + 2**-12 * sizes).all()
