/* The route for products that are narrow or small: tiles of dots along the rows of x and of w. */
#ifndef HT_OPS_DOTTED_PRODUCT_H
#define HT_OPS_DOTTED_PRODUCT_H

#include "ops/product.h"

/* For an `x`, not a layer. These stand for ht_plan_product, if the route suits, and ht_run_product.
 */
bool ht_plan_dotted_product(const ht_call *call, ht_product *product);
void ht_run_dotted_product(const ht_call *call, const ht_product *product);

#endif
