/* Which rows of x and of the result a product's own rows stand for. */
#pragma once

#include "core/common.h"

/* All zero, each row stands for itself. */
typedef struct ht_row_map {
    int64_t first;        /* is added to the row */
    const int64_t *order; /* NULL; or that sum is then looked up here */
} ht_row_map;

static inline int64_t ht_mapped_row(ht_row_map map, int64_t row)
{
    return map.order ? map.order[map.first + row] : map.first + row;
}
