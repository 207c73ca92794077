/* The inside of packed weights. */
#ifndef HT_MATMUL_PACKED_H
#define HT_MATMUL_PACKED_H

#include "conv/filter_survey.h"
#include "matmul/packing.h"

#include <halftile/products.h>

/* The panels, filters and scales follow it in the same allocation. */
struct ht_packed {
    ht_allocator allocator;
    size_t bytes;
    int target, rank;
    int64_t shape[4]; /* as filters */
    ht_pack_options options;
    ht_weights weights;
    ht_filter_survey survey;
    const float *winograd; /* NULL where the transform does not suit them */
};

/* `rank` is 2 for a linear layer, and 4 for a convolution. */
ht_status ht_check_packed(const ht_call *call, const ht_packed *w, int rank, ht_math math);

#endif
