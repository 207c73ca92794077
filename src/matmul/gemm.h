/* What the files of the GEMM routes share. matmul.h has the loop nest. */
#pragma once

#include "matmul/routes.h"

enum {
    HT_MOST_SET_PANELS = 16,
    HT_MOST_GROUP_ROWS = 8 * HT_TALL_MR
};

/* The most steps in a part of the depth. */
static inline int64_t ht_part_steps(const ht_product *product)
{
    return ht_steps_in(ht_min(product->depth, product->gemm.kc), product->gemm.engine->words);
}

/* In bytes, of rows of words. Short rows lie as close as they came, so that they can be made as
 * one. An odd number of cache lines keeps long ones off one cache set. */
static inline int64_t ht_row_stride(int64_t steps)
{
    return 4 * (steps <= 128 ? steps : ht_round_up(steps, 16) | 16);
}

/* One worker's rows of x. It keeps a block, so that its next task need not load the same again. */
typedef struct ht_gemm_rows {
    ht_row_list held; /* as it was asked for */
    ht_row_list list; /* those of them that are computed */
    ht_row_block block;

    void *words_loader, *values_loader; /* the loader's states; the second gives f32 */
    ht_packed_rows room;                /* where x is made into words */
    int64_t *chosen;
} ht_gemm_rows;

void ht_lay_out_gemm_rows(ht_gemm_rows *x, const ht_product *product, ht_arena *arena);
/* Sets the list, and unless x is packed late, the block. False if they were these rows already. */
bool ht_load_block(ht_gemm_rows *x, const ht_product *product, const ht_row_list *rows,
                   void *staging);
/* Points the tiles at a group of the list's rows, and at a part of their depth. */
void ht_load_group(ht_tiles *tiles, const ht_gemm_rows *x, const ht_product *product, ht_range rows,
                   ht_range depth, void *staging);
/* Cuts a part of the depth where a run of x ends, or a scale group of bf16 pairs. Returns how many
 * pieces there are. */
int64_t ht_cut_pieces(ht_piece *pieces, const ht_runs *runs, ht_range steps, ht_scale_axis groups,
                      int64_t panel_width);

/* Returns the bytes of a worker's scratch. With no `base`, it only measures. */
size_t ht_lay_out_gemm_worker(const ht_product *product, char *base);
void ht_run_gemm(const ht_call *call, const ht_product *product, void *shared_scratch);
