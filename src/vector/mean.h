/* A mean of values that fit a type fits it too, but its rounding errors may not. */
#pragma once

#include "simd/simd.h"

/* Above the relative error of a mean in f32, and under what rounds to the largest f16 anyway. */
#define F32_MEAN_ERROR 0x1p-12F

/* Magnitudes that are above `largest` by less than the share `error` become it. */
INLINE f32v pull_back(f32v x, float largest, float error)
{
    f32v size = absolute(x);
    size = blend(less(size - largest, splat(largest * error)), min(size, splat(largest)), size);
    return (f32v)((u32v)size | ((u32v)x & SIGN_BIT));
}
