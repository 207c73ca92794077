/* Copies patches out of staged pixels. */
#pragma once

#include "matmul/loader.h"

typedef struct ht_gather_kernels {
    /* To rows `pitch` bytes apart, from rows that are `step` apart, whatever their row_starts. It
     * may read and write up to a vector too much. */
    void (*gather_runs)(char *to, int64_t pitch, int64_t rows, const char *from, int64_t step,
                        const ht_runs *runs);
} ht_gather_kernels;
HT_DECLARE_KERNELS(ht_gather_kernels);
