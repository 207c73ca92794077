/* How a convolution's kernels read a pixel, and finish the sums of pixels that lie side by side. */
#ifndef HT_CONV_KERNELS_PIXEL_VECTORS_H
#define HT_CONV_KERNELS_PIXEL_VECTORS_H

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

INLINE void write_pixels_as(ht_dtype dtype, const ht_pixel_epilogue *out, pixel_place at,
                            f32v sums[][2], int most, span extent)
{
    int64_t stride = out->pixels.row_stride;
    char *to = out->pixels.data + at.line * out->line_stride + at.pixel * stride +
               at.filter * ht_element_bytes(dtype);
    finisher f = make_plain_finisher(dtype, out->pixels.relu);
    load_bias(&f, out->pixels.bias, at.filter, extent);
    UNROLLED_FOR (p, most)
        if (p == 0 || p < at.pixels)
            finish_span(to + p * stride, sums[p], NULL, 0, &f, extent);
}

/* Of `most` pixels, which is a constant, with one or two vectors each. */
INLINE void write_pixels(const ht_pixel_epilogue *out, pixel_place at, f32v sums[][2], int most,
                         span extent)
{
    WITH_WIDE_TYPE(out->pixels.dtype, write_pixels_as, out, at, sums, most, extent)
}

#endif
