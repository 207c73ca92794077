/* The patches under a block of results, which are the rows of a convolution's product. */
#ifndef HT_OPS_PATCHES_H
#define HT_OPS_PATCHES_H

#include "ops/layer.h"

/* Moves `pixel` on to the next wanted result before `end`, and returns how many lie together. */
int64_t ht_next_wanted(const ht_layer *layer, int64_t *pixel, int64_t end);

/* Lines that are slow to read, such as NCHW's, or that have few channels, are read once for all
 * their taps. */
size_t ht_line_cache_bytes(const ht_layer *layer);
void ht_clear_line_cache(const ht_layer *layer, void *cache);

/* One row, [tap][channel], for each of `count` results from row-major `pixel` on. Rows need a
 * cache line to spare. */
void ht_read_patches(const ht_layer *layer, ht_row_reader reader, void *to, int64_t group,
                     int64_t pixel, int64_t count, void *cache);

#endif
