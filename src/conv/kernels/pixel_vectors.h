/* How a convolution's kernels read a pixel, and finish the sums of pixels that lie side by side. */
#pragma once

#include "conv/pixels.h"
#include "matmul/kernels/finish.h"

/* A vector of f32, f16 or bf16. */
INLINE f32v load_wide(const char *from, ht_dtype dtype)
{
    if (dtype == HT_F16)
        return widen_f16(load_bytes(from, VECTOR_BYTES / 2));
    return dtype == HT_BF16 ? load_bf16(from) : load(from);
}

typedef struct {
    int64_t line, pixel, pixels, filter;
} pixel_place;

/* Of `most` pixels, which is a constant, with one or two vectors each. */
INLINE void write_pixels(const ht_pixel_epilogue *out, pixel_place at, f32v sums[][SPAN_VECTORS],
                         int most, span extent)
{
    finish_plainly(&out->pixels, at.line * out->line_stride + at.pixel * out->pixels.row_stride,
                   at.filter, (sum_rows){sums, most, extent}, at.pixels);
}
