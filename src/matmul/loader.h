/* The block of x that a worker holds as words, so that its next task need not read it again. */
#ifndef HT_MATMUL_LOADER_H
#define HT_MATMUL_LOADER_H

#include "matmul/gemm.h"

typedef struct ht_row_range {
    int64_t batch, first, end;
} ht_row_range;

typedef struct ht_held_rows {
    ht_row_block block;
    bool fits; /* int16 holds all of it */

    const ht_product *product;
    ht_row_range range;
    int64_t start; /* along the depth */
    ht_matrix source;
    uint32_t *words;
    float *scales, *unquantized;
    ht_patches patches;
} ht_held_rows;

/* In words. The padding also keeps rows off one cache set. */
static inline int64_t ht_row_pitch(int64_t depth, ht_words kind)
{
    return ht_round_up(kind == HT_F32_WORDS ? depth : ht_ceil_div(depth, 2), 16) + 16;
}

/* With room for words of the product's kind, and for `widest`. */
void ht_lay_out_rows(ht_held_rows *held, const ht_product *product, ht_words widest,
                     ht_arena *arena);

/* The next rows that are to be computed: moves `row` to them, and returns how many. */
static inline int64_t ht_next_run(const ht_product *product, int64_t *row, int64_t end)
{
    const ht_layer *layer = product->layer;
    return layer && layer->wanted ? ht_next_wanted(layer, row, end) : end - *row;
}

/* Makes the block those of the rows that are wanted, for the slab from `start` on. */
void ht_hold_rows(ht_held_rows *held, ht_row_range range, int64_t start, ht_words kind);

#endif
