/* What the files of the int8 route share. A task is a block of rows by a band of columns:
 *
 *     make the rows into slices, unless the worker has them already       kernels/slices.h
 *     for each block of 64 columns
 *         multiply                                                        engines/int8.h
 *         if the slices are rounded                                       kernels/slice_guard.h
 *             add a finer slice of each row that is in doubt
 *             mark the sums of those that still are
 *         redo any marked sums in f32, and apply the epilogue */
#pragma once

#include "matmul/engines/int8.h"
#include "matmul/routes.h"

typedef struct ht_sliced_guard {
    ht_guarded_rows errors, finer_errors;
    ht_energies energies;
    ht_probes *probes;
    float *addends;
    int64_t *doubtful;
    /* A row's finer slices are made when it first needs them, and kept as [row][part]. */
    bool *has_finer;
    ht_int8_slice *finer;
    ht_sliced_rows one_row, gathered;
} ht_sliced_guard;

typedef struct ht_sliced_worker {
    const ht_product *product;
    ht_row_list held;
    ht_sliced_rows x;
    float (*values)[HT_PART]; /* of HT_READ_ROWS */
    float *sums, *terms;
    void *scratch;         /* for each kernel in turn */
    ht_sliced_guard guard; /* only for rounded slices */
} ht_sliced_worker;

static inline int64_t ht_parts_in(const ht_product *product)
{
    return ht_ceil_div(product->depth, HT_PART);
}

static inline int64_t ht_first_held_row(const ht_sliced_worker *own)
{
    return ht_first_result_row(own->product, own->held.batch) + own->held.first;
}

void ht_lay_out_slices(ht_sliced_rows *x, ht_arena *arena, const ht_product *product, int64_t rows,
                       int slices);
/* The part that starts at `column`. `errors` and `probes` may be NULL. */
void ht_slice_part(ht_sliced_rows *to, const ht_sliced_worker *own, const ht_row_list *rows,
                   int64_t column, const ht_guarded_rows *errors, const ht_probes *probes);

void ht_lay_out_sliced_guard(ht_sliced_worker *own, ht_arena *arena, int64_t rows);
/* The held rows, for a product with these weights. */
void ht_slice_guarded_rows(ht_sliced_worker *own, const ht_low_bit_window *w);
/* After a block has been multiplied, and its energies measured. */
void ht_guard_block(ht_sliced_worker *own, const ht_low_bit_window *w, const ht_sums *sums);
