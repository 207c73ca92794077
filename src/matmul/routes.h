/* What the plan and the routes of a product share. */
#pragma once

#include "matmul/matmul.h"
#include "matmul/tuning.h"

/* Each completes the plan. `read_once` is w, or x if GEMV swaps them. */
void ht_plan_gemm(const ht_call *call, ht_product *product, const ht_engine *engine);
void ht_plan_gemv(const ht_call *call, ht_product *product, const ht_weight_matrix *read_once,
                  bool swaps);
void ht_plan_sliced(const ht_call *call, ht_product *product);

static inline double ht_bytes_of_weights(const ht_product *product)
{
    const ht_weights *w = product->w;
    return (double)product->columns * (double)(w->format == HT_LOW_BIT_CODES
                                                   ? ht_low_bit_row_bytes(&w->low_bit)
                                                   : ht_code_bytes(w->format, product->depth));
}

/* For a product whose rows each take so many steps against each column. */
int ht_workers_for_product(const ht_call *call, const ht_product *product, int64_t steps);

/* One batch's matrix of weights. */
static inline void ht_place_weights(ht_weight_matrix *matrix, const ht_product *product,
                                    int64_t batch)
{
    ht_place_weight_matrix(matrix, product->w, batch, product->columns,
                           product->batches_are_groups);
}

/* x as the weights of a swapped product. Its loader is an even matrix. */
void ht_place_x_as_weights(ht_weight_matrix *x, const ht_product *product, int64_t batch);

/* Where a batch starts in the result. */
static inline int64_t ht_first_result_row(const ht_product *product, int64_t batch)
{
    return product->batches_are_groups || product->grid.ragged_rows ? 0 : batch * product->rows;
}

/* Of all the batches; a ragged grid may have fewer. */
static inline int64_t ht_result_rows(const ht_product *product)
{
    return product->grid.ragged_rows
               ? product->grid.ragged_rows
               : ht_first_result_row(product, product->batches - 1) + product->rows;
}

static inline int64_t ht_first_result_column(const ht_product *product, int64_t batch)
{
    return product->batches_are_groups ? batch * product->columns : 0;
}
