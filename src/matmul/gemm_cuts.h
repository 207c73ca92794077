/* Cuts a product of many rows into tasks. No sum depends on the cuts. */
#ifndef HT_MATMUL_GEMM_CUTS_H
#define HT_MATMUL_GEMM_CUTS_H

#include "matmul/task.h"

/* Sets the blocks, bands, tasks and workers of the plan. */
void ht_cut_product(ht_product *product, int64_t most_rows, int workers);

/* False if the task is empty. */
bool ht_find_cut(ht_product_task *task, const ht_product *product, int64_t number);

#endif
