"""Casts against ml_dtypes, and saturation against gfloat."""

import dataclasses

import gfloat
import numpy as np
import pytest
from gfloat import formats

import halftile as ht
from reference import FP8, NARROW, TYPES, assert_same_bits, largest, wide

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in cast:RuntimeWarning")

_FNUZ = dataclasses.replace(formats.format_info_ocp_e4m3, has_nz=False, num_high_nans=0)
GFLOAT = {
    "float16": formats.format_info_binary16,
    "bfloat16": formats.format_info_bfloat16,
    "float8_e4m3fn": formats.format_info_ocp_e4m3,
    "float8_e5m2": formats.format_info_ocp_e5m2,
    "float8_e4m3fnuz": dataclasses.replace(_FNUZ, name="e4m3fnuz", bias=8),
    "float8_e5m2fnuz": dataclasses.replace(_FNUZ, name="e5m2fnuz", precision=3, bias=16),
}


def every_code(dtype):
    width = 8 * np.dtype(dtype).itemsize
    return np.arange(2**width, dtype=f"uint{width}").view(dtype)


def boundaries(dtype):
    """Each value of the type and each tie, the one before overflow too, with their neighbours."""
    values = np.unique(abs(wide(every_code(dtype))))
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])
    centres = np.float32(np.concatenate([values, (values[:-1] + values[1:]) / 2, [np.inf, 3e38]]))
    around = (centres.view(np.uint32)[:, None] + np.int32([-1, 0, 1])).astype(np.uint32).ravel()
    return np.concatenate([around, around ^ 0x80000000]).view(np.float32)


@pytest.mark.parametrize("dtype", NARROW)
def test_boundaries_and_samples_match_ml_dtypes(dtype, rng):
    samples = rng.integers(0, 2**32, 2**19, dtype=np.uint32).view(np.float32)
    in_range = np.float32(rng.standard_normal(2**18) * 2 ** rng.uniform(-26, 17, 2**18))
    for x in (boundaries(dtype), samples, in_range):
        assert_same_bits(ht.cast(x, dtype, saturate=False), x.astype(dtype))


@pytest.mark.parametrize("target", TYPES)
@pytest.mark.parametrize("source", NARROW)
def test_every_code_matches_ml_dtypes(source, target):
    x = every_code(source)
    assert_same_bits(ht.cast(x, target, saturate=False), x.astype(np.float32).astype(target))


@pytest.mark.parametrize("saturate", [True, False, None])
@pytest.mark.parametrize("dtype", NARROW)
def test_saturation_matches_gfloat(dtype, saturate):
    assert GFLOAT[dtype].max == largest(dtype)
    x = boundaries(dtype)
    clamps = np.isfinite(x) & (dtype in FP8) if saturate is None else saturate
    with np.errstate(all="ignore"):
        on, off = (gfloat.round_ndarray(GFLOAT[dtype], wide(x), sat=sat) for sat in (True, False))
    np.testing.assert_array_equal(
        wide(ht.cast(x, dtype, saturate=saturate)), np.where(clamps, on, off)
    )


def test_float32_saturates_only_on_request():
    x = np.float32([np.inf, -np.inf, np.nan])
    assert_same_bits(ht.cast(x, "float32"), x)
    top = largest("float32")
    assert_same_bits(ht.cast(x, "float32", saturate=True), np.float32([top, -top, np.nan]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", NARROW)
def test_every_float32_matches_ml_dtypes(dtype):
    codes = np.arange(2**18, dtype=np.uint32)
    x = codes.view(np.float32)
    for _ in range(2**32 // len(codes)):
        assert_same_bits(ht.cast(x, dtype, saturate=False), x.astype(dtype))
        codes += len(codes)
    assert codes[0] == 0
