/* Copies or transposes elements of one, two or four bytes as they are. */
#pragma once

#include "core/kernels.h"
#include "formats/rows.h"

typedef struct ht_transpose_kernels {
    /* `from` is `rows` x `columns`, and `to` has its type. Copying is for short rows. */
    void (*copy)(const ht_rows *to, const ht_rows *from, int64_t rows, int64_t columns);
    void (*transpose)(const ht_rows *to, const ht_rows *from, int64_t rows, int64_t columns);
} ht_transpose_kernels;
HT_DECLARE_KERNELS(ht_transpose_kernels);
