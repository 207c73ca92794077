/* Layer norm and RMS norm. */
#pragma once

#include "core/kernels.h"
#include "formats/rows.h"

typedef struct ht_norm {
    bool centred; /* false for RMS norm, whose mean is 0 */
    float eps, weight_offset;
    ht_rows weight, bias; /* one row each, or with NULL data */
    /* Unless its data is NULL, this is added to `x` in place as that is measured, rounding to
     * nearest. `x` is then f32, f16 or bf16. */
    ht_rows addend;
} ht_norm;

/* The squares of any f32 fit a double. */
typedef struct ht_moments {
    double mean, variance;
} ht_moments;

typedef struct ht_norm_kernels {
    void (*measure)(ht_moments *moments, const ht_rows *x, int64_t rows, int64_t columns,
                    const ht_norm *norm);
    /* With NULL `moments` the rows are whole, and it measures them itself. */
    void (*normalize)(const ht_destination *to, const ht_rows *x, const ht_moments *moments,
                      const ht_norm *norm);
} ht_norm_kernels;
HT_DECLARE_KERNELS(ht_norm_kernels);
