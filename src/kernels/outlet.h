/* Where a convolution's kernel writes pixels straight from its registers. This serves the usual
 * epilogues; for any other, the pixels are f32 sums in scratch. */
#ifndef HT_KERNELS_OUTLET_H
#define HT_KERNELS_OUTLET_H

#include "common.h"

typedef struct ht_outlet {
    char *data;
    ht_dtype dtype;                    /* f32, f16 or bf16, rounded to nearest */
    int64_t line_stride, pixel_stride; /* in bytes */
    const float *bias;                 /* whole vectors of it */
    float floor;                       /* 0 for ReLU, and else -infinity */
} ht_outlet;

#endif
