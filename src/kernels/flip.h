/* Copies or transposes elements of one, two or four bytes as they are. */
#ifndef HT_KERNELS_FLIP_H
#define HT_KERNELS_FLIP_H

#include "kernels/rows.h"
#include "kernels/table.h"

typedef struct ht_flip_kernels {
    /* `from` is `rows` x `columns`, and `to` has its type. Copying is for short rows. */
    void (*copy)(const ht_rows *to, const ht_rows *from, int64_t rows, int64_t columns);
    void (*flip)(const ht_rows *to, const ht_rows *from, int64_t rows, int64_t columns);
    int64_t fewest_columns; /* that flip takes quicker than a gather does */
} ht_flip_kernels;
HT_DECLARE_KERNELS(ht_flip_kernels);

#endif
