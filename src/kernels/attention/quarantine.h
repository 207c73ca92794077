/* A weight of 0 times NaN or infinity is NaN, so a hidden value could reach the result through the
 * product. Values that are not finite are set to 0 for it, and then added to the sums of just those
 * queries that see them. */
#ifndef HT_KERNELS_ATTENTION_QUARANTINE_H
#define HT_KERNELS_ATTENTION_QUARANTINE_H

#include "kernels/attention/queries.h"

/* Rows are padded with zeros to whole vectors. */
static inline bool all_finite(const float *values, int64_t count)
{
    i32v top = {0};
    for (int64_t i = 0; i < count; i += LANES)
        top = max_int(top, (i32v)absolute(load(values + i)));
    return !any(less_int(splat_int(INFINITY_BITS - 1), top));
}

/* Returns whether it found any, and only then sets `tainted` for each key. */
static inline bool quarantine_values(bool *tainted, float *values, int64_t pitch, int64_t keys)
{
    if (all_finite(values, keys * pitch))
        return false;
    for (int64_t key = 0; key < keys; key++, values += pitch) {
        tainted[key] = !all_finite(values, pitch);
        for (int64_t i = 0; i < pitch; i += LANES)
            store(values + i, blend(is_finite(load(values + i)), load(values + i), splat(0)));
    }
    return true;
}

/* A bit for each of up to 64 queries whose score for a key is not hidden. */
static inline uint64_t witnesses(const float *scores, int64_t query_stride, int64_t queries)
{
    uint64_t seen = 0;
    for (int64_t query = 0; query < queries; query++)
        seen |= (uint64_t)(scores[query * query_stride] != -INFINITY) << query;
    return seen;
}

static __attribute__((noinline, unused)) void release_value(float *sums, int64_t query_stride,
                                                            int64_t channel_stride,
                                                            const ht_matrix *v, int64_t key,
                                                            uint64_t seen)
{
    float value[HT_MAX_HEAD_SIZE];
    ht_matrix row = ht_matrix_rows(v, key, 1);
    MATRIX.read(value, 0, &row);
    for (int64_t channel = 0; channel < row.columns; channel++)
        for (uint64_t left = isfinite(value[channel]) ? 0 : seen; left; left &= left - 1)
            sums[__builtin_ctzll(left) * query_stride + channel * channel_stride] += value[channel];
}

#endif
