/* Work across the lanes: many horizontal sums at once, for two shuffles each, and a test
 * that sums are finite. */
#pragma once

#include "core/common.h"
#include "simd/simd.h"

/* Goes on from pairs of vectors that round 0 of fold_lanes has joined, and overwrites them. */
INLINE f32v sum_each_pair(f32v pairs[LANES / 2])
{
    UNROLLED_FOR (round, __builtin_ctz(LANES / 2))
        UNROLLED_FOR (i, LANES / 4 >> round)
            pairs[i] = fold_lanes(pairs[2 * i], pairs[2 * i + 1], round + 1);
    return pairs[0];
}

/* Lane i is the sum of the lanes of vectors[i]. */
INLINE f32v sum_each(const f32v vectors[LANES])
{
    f32v pairs[LANES / 2];
    UNROLLED_FOR (i, LANES / 2)
        pairs[i] = fold_lanes(vectors[2 * i], vectors[2 * i + 1], 0);
    return sum_each_pair(pairs);
}

/* The same for the first `count`, with the same bits. It overwrites the others. */
INLINE f32v sum_each_of(f32v vectors[LANES], int64_t count)
{
    if (count == 1) {
        UNROLLED_FOR (round, __builtin_ctz(LANES))
            vectors[0] = fold_lanes(vectors[0], vectors[0], round);
        return vectors[0];
    }
    for (int64_t i = count; i < LANES; i++)
        vectors[i] = vectors[0];
    return sum_each(vectors);
}

INLINE bool are_finite(const float *sums, int64_t pitch, int64_t rows, int64_t columns)
{
    i32v top = {0};
    int64_t whole = columns / LANES * LANES;
    for (int64_t row = 0; row < rows; row++, sums += pitch) {
        for (int64_t column = 0; column < whole; column += LANES)
            top = max_int(top, (i32v)absolute(load(sums + column)));
        if (whole < columns)
            top = max_int(top, (i32v)absolute(load_first(sums + whole, columns - whole)));
    }
    return !any(less_int(splat_int(INFINITY_BITS - 1), top));
}
