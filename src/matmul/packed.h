/* The inside of packed weights. */
#pragma once

#include "matmul/packing.h"

#include <halftile/products.h>

/* The codes and the scales follow it in the same allocation. */
struct ht_packed {
    ht_allocator allocator;
    size_t bytes;
    int target, rank; /* the second is that of the tensor that was packed */
    ht_pack_options options;
    ht_weights weights;
};

ht_status ht_check_packed(const ht_call *call, const char *name, const ht_packed *w, int rank,
                          ht_math math);

/* Allocates `header_bytes`, which start with a copy of the header, and runs the packing after them.
 * It leaves `*made` NULL if int16 was tried and cannot hold the values. */
ht_status ht_fill_packed(const ht_call *call, ht_packed **made, const ht_packed *header,
                         size_t header_bytes, ht_packing *packing);

/* The pairs to pack weights as, if an engine for them is fast here; or else HT_NO_FORMAT. */
ht_weight_format ht_pairs_for(const ht_packed *header, bool suit_bf16, bool suit_int16);

/* For a matrix of values, whose codes are to keep their width. */
ht_weight_format ht_same_width_format(const ht_packed *header, const ht_tensor *w);

/* For a linear layer's w [N, K], or experts' [E, N, K], which is not in panels. */
ht_status ht_pack_matrix(ht_call *call, ht_packed **made, const ht_packed *header,
                         const ht_weights *w);
