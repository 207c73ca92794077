/* A strip skips only the padding that all its rows share, so rows are grouped by theirs. */
#ifndef HT_OPS_PATCH_ORDER_H
#define HT_OPS_PATCH_ORDER_H

#include <stdint.h>

/* Lists the rows of a block. Each has a bit for each run that it uses. */
void ht_order_patches(int16_t *order, const uint64_t *used, int64_t rows);

#endif
