/* A strip skips only the padding that all its rows share, so rows are grouped by theirs. */
#ifndef HT_OPS_PATCH_ORDER_H
#define HT_OPS_PATCH_ORDER_H

#include "ops/patches.h"

enum {
    HT_WIDEST_SORTED_LINE = HT_BLOCK_ROWS / HT_STRIP_ROWS
};

/* For a layer's `skips_across`. It follows neither the threads nor the batch. */
bool ht_gains_from_skipping_across(const ht_layer *layer, int64_t lanes, bool pairs);

/* Sorts the rows of a lent block, and records their `order`. */
void ht_sort_patches(const ht_patches *patches, ht_row_block *block);

#endif
