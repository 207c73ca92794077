/* The patches under a block of results, which are the rows of a convolution's product.
 *
 * The pixels under them are staged once, as words and with their padding. There each patch is a few
 * runs. The tile reads runs of whole words in place, and others are copied into rows. */
#ifndef HT_CONV_PATCHES_H
#define HT_CONV_PATCHES_H

#include "conv/layer.h"

/* Moves `pixel` on to the next wanted result before `end`, and returns how many lie together. */
int64_t ht_next_wanted(const ht_layer *layer, int64_t *pixel, int64_t end);

/* Where the tile reads patches. */
typedef enum ht_patch_source {
    HT_COPIED_ROWS,
    HT_STAGED_PIXELS,
    HT_BORROWED_PIXELS /* x itself, which is words and needs no padding */
} ht_patch_source;

/* Under strict math the batch has no say, as only lent patches turn a sum of -0 into 0. */
ht_patch_source ht_choose_patch_source(const ht_layer *layer, ht_words kind, ht_math math,
                                       bool may_borrow);

/* The runs that a patch is lent as: its lines, or else its taps. */
static inline int64_t ht_runs_in_patch(const ht_layer *layer)
{
    return layer->down.taps * (layer->across.dilation == 1 ? 1 : layer->across.taps);
}

/* One worker's. */
typedef struct ht_patches {
    const ht_layer *layer;
    ht_patch_source source;
    int64_t height, width, depth; /* of an image with its padding */
    int64_t capacity;             /* in pixels; 0 where none are staged */
    char *pixels;
    int64_t group, runs;
    ht_row_reader reader;
    int64_t cleared; /* how many pixels have a spare channel of zero, which staging leaves alone */
    ht_range staged; /* counted through all the padded images */
    int32_t *starts, *run_starts;
    uint64_t *used;

} ht_patches;

void ht_lay_out_patches(ht_patches *patches, const ht_layer *layer, ht_patch_source source,
                        int64_t block_rows, ht_words widest, ht_arena *arena);
/* Makes a block of results ready to be copied or lent. */
void ht_stage_patches(ht_patches *patches, int target, ht_words kind, int64_t group,
                      ht_range results);
/* One row, [tap][channel], for each result. Rows need a cache line to spare. */
void ht_copy_patches(const ht_patches *patches, const ht_row_reader *reader, void *to,
                     ht_range results);
/* Appends them to a block where they lie. */
void ht_lend_patches(const ht_patches *patches, ht_row_block *block, ht_range results);
/* Points the block's `next` at the lines that the following `results` are the first to meet, if
 * they are one run of memory. */
void ht_find_next_pixels(const ht_layer *layer, ht_row_block *block, ht_range results);

#endif
