/* Casts dense rows through a matrix's scales. */
#pragma once

#include "formats/kernels/matrix.h"

typedef enum ht_scale_use {
    HT_MULTIPLYING,
    HT_DIVIDING,
    HT_ADDING, /* the result becomes a * itself + b * the product */
} ht_scale_use;

typedef struct ht_scaling {
    ht_scale_use use;
    float a, b;
    float limit; /* in dividing, unless 0: the largest magnitude of a finite value's quotient */
    int64_t prefetch; /* in dividing: the bytes from each element to one that will be read soon */
} ht_scaling;
#define HT_MULTIPLY ((ht_scaling){.use = HT_MULTIPLYING})

typedef struct ht_rescale_kernels {
    /* `scaled` has the scales, and its elements are not looked at. HT_I8 can be multiplied, and
     * can be the result of dividing. */
    void (*rescale)(const ht_destination *to, const ht_rows *from, const ht_matrix *scaled,
                    ht_scaling scaling);
} ht_rescale_kernels;
HT_DECLARE_KERNELS(ht_rescale_kernels);
