/* What linear, matmul and conv2d all come down to: for each batch,
 *
 *     result[rows][columns] = x[rows][depth] times the transpose of w[columns][depth]
 *
 * A task multiplies a block of rows by a band of w, and writes that part of the result. No sum
 * depends on where the blocks begin or end. */
#ifndef HT_MATMUL_GEMM_H
#define HT_MATMUL_GEMM_H

#include "conv/patches.h"
#include "matmul/packing.h"
#include "matmul/result.h"

typedef struct ht_few_rows_plan {
    enum {
        HT_DECODING_LOOPS,

        HT_COLUMN_TILES
    } kernel;
    bool holds_x;   /* as f32, or else the kernel reads it where it lies */
    int64_t slices; /* of the depth, that tasks share out */
} ht_few_rows_plan;

typedef struct ht_product {
    int64_t batches, rows, columns, depth;
    /* One of these. The batches of x follow each other as rows, here and in the result; those of a
     * layer are its groups, which follow each other as rows of w and columns of the result. */
    const ht_tensor *x;
    const ht_layer *layer;
    const ht_weights *w;
    ht_result *result;
    ht_math math;

    /* The plan. */
    int target, workers;
    bool few_rows, x_is_bf16;
    ht_patch_source patch_source;
    ht_panel_use use;
    ht_words kind;
    bool lends_x; /* to the kernel, where it lies; otherwise a worker holds a block as words */
    bool x_is_far, result_is_far;
    int64_t block_rows, blocks, slab, part_depth, set_panels;
    /* The panels past the bands are cut finer, so that workers finish together. */
    int64_t band_panels, tail_pieces, tasks, tasks_in_turn;
    int64_t width, bands; /* of columns, in a task */
    int64_t sums_pitch;
    size_t worker_bytes;
    ht_few_rows_plan few;
} ht_product;

static inline const ht_tensor *ht_x_of(const ht_product *product)
{
    return product->layer ? product->layer->x : product->x;
}

/* Whether the rows of each batch of x are evenly spaced. */
static inline bool ht_has_even_rows(const ht_product *product)
{
    const ht_tensor *x = product->x;
    return x->rank == 2 || x->shape[x->rank - 2] % product->rows == 0;
}

/* Small products would notice the time that a division takes. */
static inline int64_t ht_parts_of(int64_t count, int64_t most)
{
    return count <= most ? 1 : ht_ceil_div(count, most);
}

/* Of the words of one panel that are multiplied at a time. */
static inline int64_t ht_part_bytes(const ht_product *product)
{
    int shift = product->kind != HT_F32_WORDS;
    return ((ht_min(product->depth, product->part_depth) + shift) >> shift) * product->sums_pitch *
           4;
}

/* The words in which operands of these types and scales are best multiplied. */
ht_words ht_choose_words(const ht_product *product, int target, const ht_tensor *w);

/* For arithmetic that would take one thread so long. */
int ht_workers_for_product(const ht_call *call, const ht_product *product, double nanoseconds);

/* For a result that is not empty. Reserve the plan's workers and their bytes, and then run it. */
void ht_plan_product(const ht_call *call, ht_product *product);
size_t ht_product_worker_bytes(const ht_product *planned);
void ht_run_product(const ht_call *call, const ht_product *product);

#endif
