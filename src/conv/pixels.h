/* What a convolution's kernels read and write. Strides are in bytes. */
#pragma once

#include "matmul/kernels/epilogue.h"

/* Their channels lie side by side. */
typedef struct ht_pixels {
    const char *data;
    ht_dtype dtype; /* f32, f16 or bf16 */
    int64_t line_stride, pixel_stride;
} ht_pixels;

/* Where pixels are written straight from the registers; each is a row of the epilogue. For any
 * epilogue that is not plain, they are f32 sums in scratch. */
typedef struct ht_pixel_epilogue {
    ht_plain_epilogue pixels;
    int64_t line_stride;
} ht_pixel_epilogue;
