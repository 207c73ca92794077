/* The tuned numbers of convolution, measured on Zen 5. They may change a sum's order, but never
 * make it follow the thread count. */
#pragma once

#include "matmul/engines/engine.h"
#include "matmul/tuning.h"

/* What the routes accept. */
enum {
    HT_MOST_DEPTHWISE_CHANNELS = 16, /* of a group */
    HT_FEWEST_WINOGRAD_CHANNELS = 6  /* and as many filters */
};

/* When a call packs or transforms filters that ht_pack has not. */
enum {
    HT_MOST_UNPACKED_ROWS = 6 * HT_MC,
    HT_MOST_FUSED_TILES = 150 /* up to which each of Winograd's tasks transforms its own */
};

/* What stays in the caches, in bytes. */
enum {
    HT_DEPTHWISE_SUMS_BYTES = 24 << 10, /* in the first; and a task's weights have as many */
    HT_DEPTHWISE_STAGED_BYTES = 128 << 10,
    HT_WINOGRAD_STAGED_BYTES = 32 << 10,
    HT_NEAR_FILTER_BYTES = 640 << 10 /* of Winograd's, in the second beside a small block */
};

/* Winograd's tasks. */
enum {
    HT_SMALL_TILE_BLOCK = 4 * HT_MR,
    HT_LARGE_TILE_BLOCK = 6 * HT_MR,
    HT_PHASES_NANOSECONDS = 8000 /* for starting and ending them */
};
