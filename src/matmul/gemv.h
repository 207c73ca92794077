/* The routes for products in which x or w has few rows, so that the other operand is read once. */
#ifndef HT_MATMUL_GEMV_H
#define HT_MATMUL_GEMV_H

#include "matmul/gemm.h"

/* Finishes a plan that has its target, its kind of words and a panel's width, if one of the routes
 * suits the product. Returns whether one does. */
bool ht_plan_few_rows(const ht_call *call, ht_product *product);
size_t ht_few_rows_worker_bytes(const ht_product *planned);
void ht_run_few_rows(const ht_call *call, const ht_product *product);

#endif
