/* Many horizontal sums at once, for two shuffles each. */
#ifndef HT_VECTOR_LANES_H
#define HT_VECTOR_LANES_H

#include "core/common.h"
#include "simd/simd.h"

/* Goes on from pairs of vectors that add_neighbours has joined, and spoils them. */
INLINE f32v sum_each_pair(f32v pairs[LANES / 2])
{
    UNROLLED_FOR (round, __builtin_ctz(LANES / 2))
        UNROLLED_FOR (i, LANES / 4 >> round)
            pairs[i] = add_neighbours(pairs[2 * i], pairs[2 * i + 1]);
    return pairs[0];
}

/* Lane i is the sum of the lanes of vectors[i]. */
INLINE f32v sum_each(const f32v vectors[LANES])
{
    f32v pairs[LANES / 2];
    UNROLLED_FOR (i, LANES / 2)
        pairs[i] = add_neighbours(vectors[2 * i], vectors[2 * i + 1]);
    return sum_each_pair(pairs);
}

/* The same for a constant `count`, with the same bits; the other lanes are undefined. */
INLINE f32v sum_first(const f32v *vectors, int count)
{
    f32v sums[LANES];
    UNROLLED_FOR (i, count)
        sums[i] = vectors[i];
    UNROLLED_FOR (round, __builtin_ctz(LANES))
        UNROLLED_FOR (i, ((count - 1) >> (round + 1)) + 1)
            sums[i] = add_neighbours(sums[2 * i], sums[ht_min(2 * i + 1, (count - 1) >> round)]);
    return sums[0];
}

/* The same for the first `count`, with the same bits. It spoils the others. */
INLINE f32v sum_each_of(f32v vectors[LANES], int64_t count)
{
    if (count == 1) {
        UNROLLED_FOR (round, __builtin_ctz(LANES))
            vectors[0] = add_neighbours(vectors[0], vectors[0]);
        return vectors[0];
    }
    for (int64_t i = count; i < LANES; i++)
        vectors[i] = vectors[0];
    return sum_each(vectors);
}

#endif
