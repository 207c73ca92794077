/* Turns pairs of channels by the angles of two tables. */
#pragma once

#include "core/kernels.h"
#include "formats/rows.h"

typedef struct ht_rope_steps {
    int64_t out, x, cos, sin; /* in bytes */
    uint64_t position;        /* in the random stream */
} ht_rope_steps;

/* The first and the second members of the pairs have the same types and pitches. Where they are
 * interleaved, the first of `to` and of `x` holds both. */
typedef struct ht_rotation {
    bool interleaved;
    ht_destination to[2];
    ht_rows x[2], cos, sin;
    int64_t heads; /* each row stands for this many, as a token does for its heads */
    ht_rope_steps head_steps;
} ht_rotation;

typedef struct ht_rope_kernels {
    void (*turn)(const ht_rotation *rotation);
} ht_rope_kernels;
HT_DECLARE_KERNELS(ht_rope_kernels);
