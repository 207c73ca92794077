/* A product of so few terms that planning it would take longer than summing them one by one. */
#ifndef HT_OPS_TINY_PRODUCT_H
#define HT_OPS_TINY_PRODUCT_H

#include "ops/product.h"

/* Both are for a product of x that is not planned, and whose result is not empty. */
bool ht_is_tiny_product(const ht_product *product);
void ht_run_tiny_product(const ht_product *product);

#endif
