/* What a convolution's kernels read and write. Strides are in bytes. */
#ifndef HT_CONV_PIXELS_H
#define HT_CONV_PIXELS_H

#include "core/common.h"

/* Their channels lie side by side. */
typedef struct ht_pixels {
    const char *data;
    ht_dtype dtype; /* f32, f16 or bf16 */
    int64_t line_stride, pixel_stride;
} ht_pixels;

/* Where pixels are written straight from the registers. This serves the usual epilogues; for any
 * other, they are f32 sums in scratch. */
typedef struct ht_outlet {
    char *data;
    ht_dtype dtype; /* f32, f16 or bf16, rounded to nearest */
    int64_t line_stride, pixel_stride;
    const float *bias; /* whole vectors of it */
    float floor;       /* 0 for ReLU, and else -infinity */
} ht_outlet;

#endif
