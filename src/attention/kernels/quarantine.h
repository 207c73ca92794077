/* A weight of 0 times NaN or infinity is NaN, so a hidden value could reach the result through the
 * product. Values that are not finite are set to 0 for it, and then added to the sums of just those
 * queries that see them. */
#pragma once

#include "attention/kernels/queries.h"

/* For values that have been read. Returns whether it found any, and only then sets `tainted` for
 * each key. */
static inline bool quarantine_values(bool *tainted, float *to, int64_t pitch, int64_t keys,
                                     int64_t width)
{
    if (all_finite(to, pitch, keys, width))
        return false;
    for (int64_t key = 0; key < keys; key++, to += pitch) {
        tainted[key] = !all_finite(to, pitch, 1, width);
        for (int64_t i = 0; i < width; i += LANES)
            store(to + i, blend(is_finite(load(to + i)), load(to + i), splat(0)));
    }
    return true;
}

/* What the quarantine took from a key's value, with zeros elsewhere, in whole vectors. */
static inline void read_taint(float taint[HT_MAX_HEAD_SIZE], const ht_attention_task *task,
                              int64_t key)
{
    read_cache(taint, 0, &task->v, key, 1);
    for (int64_t i = 0; i < task->settings->value_depth; i += LANES)
        store(taint + i, blend(is_finite(load(taint + i)), splat(0), load(taint + i)));
}
