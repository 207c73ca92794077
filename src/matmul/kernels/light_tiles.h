/* Register tiles for products in which x or w has few rows. They read f32, f16 and bf16 where it
 * lies and prepare little, which also suits products that are small.
 *
 *     dot tiles       lanes run along the sum, so that few columns leave none of them empty
 *     column tiles    each lane has a column of the result
 */
#ifndef HT_MATMUL_KERNELS_LIGHT_TILES_H
#define HT_MATMUL_KERNELS_LIGHT_TILES_H

#include "matmul/kernels/gemm.h"

/* In floats, of the rows that an operand is copied to. */
static inline int64_t ht_copy_pitch(int64_t depth)
{
    return ht_round_up(depth, 32) + 16;
}

/* sums[x->rows][w->rows] = x times the transpose of w. No sum depends on where w begins or ends, so
 * long as column tiles are given whole panels' widths. */
typedef struct ht_light_product {
    float *sums;
    int64_t pitch;
    const ht_matrix *x, *w;
    bool accumulates;
    bool streams;        /* the operand with more rows comes from a far cache, or from memory */
    bool x_is_bf16;      /* exactly; then subnormals may flush */
    ht_words kind;       /* of a packed w. bf16 pairs need such an x, and int16 at most two rows */
    int64_t panel_bytes; /* 0 unless w is packed */
    float *copies;       /* for the rows of x, and in dot tiles then for those of w */
    void *panel_scratch; /* HT_PANEL_WORDS_BYTES, for column tiles */
} ht_light_product;

typedef struct ht_column_tile_kernels {
    void (*multiply)(const ht_light_product *product);
} ht_column_tile_kernels;
HT_DECLARE_KERNELS(ht_column_tile_kernels);

/* The next part of `left`, such that none is much smaller than the others. */
static inline int64_t ht_next_share(int64_t left, int64_t most)
{
    if (left <= most)
        return left;
    if (left <= 2 * most)
        return (left + 1) / 2;
    return left <= 3 * most - 3 ? (left + 2) / 3 : most;
}

#endif
