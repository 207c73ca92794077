/* The route for products of a few rows, which read their weights once. */
#ifndef HT_OPS_FEW_ROWS_H
#define HT_OPS_FEW_ROWS_H

#include "ops/product.h"

/* Finishes a plan that has its target, its kind of words and a panel's width, if the route suits
 * the product. Returns whether it does. */
bool ht_plan_few_rows(const ht_call *call, ht_product *product);
void ht_run_few_rows(const ht_call *call, const ht_product *product);

#endif
