/* Many horizontal sums at once, for two shuffles each. */
#ifndef HT_KERNELS_VECTOR_LANES_H
#define HT_KERNELS_VECTOR_LANES_H

#include "simd/simd.h"

/* Lane i is the sum of the lanes of vectors[i]. */
INLINE f32v sum_each(const f32v vectors[LANES])
{
    f32v sums[LANES / 2];
    UNROLLED_FOR (i, LANES / 2)
        sums[i] = add_neighbours(vectors[2 * i], vectors[2 * i + 1]);
    UNROLLED_FOR (round, __builtin_ctz(LANES / 2))
        UNROLLED_FOR (i, LANES / 4 >> round)
            sums[i] = add_neighbours(sums[2 * i], sums[2 * i + 1]);
    return sums[0];
}

#endif
