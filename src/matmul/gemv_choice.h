/* Which kernel suits a product in which x or w has few rows. */
#ifndef HT_MATMUL_GEMV_CHOICE_H
#define HT_MATMUL_GEMV_CHOICE_H

#include "matmul/gemm.h"

static inline bool ht_has_dense_weight_columns(const ht_weights *w)
{
    return w->in_panels || w->tensor.strides[w->tensor.rank - 2] == 1;
}

/* Sets the product's `few.kernel`, and about how long a batch takes on one thread. Returns false if
 * the tiles for many rows are faster. */
bool ht_choose_few_rows_kernel(ht_product *product, double *nanoseconds);

#endif
