/* Reads the indices and lengths that callers give. */
#pragma once

#include "core/common.h"

#include <string.h>

/* A row of int32 or int64, at any alignment. */
typedef struct ht_integers {
    const char *data;
    int64_t stride; /* in bytes */
    bool is_wide;
} ht_integers;

static inline int64_t ht_integer(const ht_integers *row, int64_t index)
{
    int64_t wide;
    int32_t narrow;
    if (row->is_wide)
        return memcpy(&wide, row->data + index * row->stride, sizeof wide), wide;
    return memcpy(&narrow, row->data + index * row->stride, sizeof narrow), narrow;
}
