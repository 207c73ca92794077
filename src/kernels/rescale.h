/* Casts dense rows through a matrix's scales. */
#ifndef HT_KERNELS_RESCALE_H
#define HT_KERNELS_RESCALE_H

#include "kernels/matrix.h"

typedef struct ht_scaling {
    bool divides;     /* instead of multiplying */
    float limit;      /* unless 0, the largest magnitude of a finite value's quotient */
    int64_t prefetch; /* in dividing, the bytes from each element to one that will be read soon */
} ht_scaling;
#define HT_MULTIPLY ((ht_scaling){0})

typedef struct ht_rescale_kernels {
    /* `scaled` has the scales, and its elements are not looked at. */
    void (*rescale)(const ht_destination *to, const ht_rows *from, const ht_matrix *scaled,
                    ht_scaling scaling);
} ht_rescale_kernels;
HT_DECLARE_KERNELS(ht_rescale_kernels);

#endif
