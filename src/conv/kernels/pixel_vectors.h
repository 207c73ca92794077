/* How a convolution's kernels read a pixel, and finish the sums of pixels that lie side by side. */
#ifndef HT_CONV_KERNELS_PIXEL_VECTORS_H
#define HT_CONV_KERNELS_PIXEL_VECTORS_H

#include "conv/pixels.h"
#include "formats/kernels/encode.h"

/* A vector of f32, f16 or bf16. */
INLINE f32v load_wide(const char *from, ht_dtype dtype)
{
    if (dtype == HT_F16)
        return widen_f16(load_bytes(from, VECTOR_BYTES / 2));
    return dtype == HT_BF16 ? load_bf16(from) : load(from);
}

typedef struct {
    int64_t line, pixel, pixels, filter;
} outlet_place;

INLINE void write_pixels_as(ht_dtype dtype, const ht_outlet *out, outlet_place at, f32v sums[][2],
                            int most, span extent)
{
    encoder type = make_encoder(dtype, &(ht_encoding){0});
    int64_t stride = out->pixel_stride;
    char *to = out->data + at.line * out->line_stride + at.pixel * stride +
               at.filter * ht_element_bytes(dtype);
    f32v floor = splat(out->floor), bias[2], values[SPAN_VECTORS];
    load_floats(bias, out->bias + at.filter, (span){extent.vectors, LANES});
    UNROLLED_FOR (p, most) {
        if (p > 0 && p >= at.pixels)
            continue;
        UNROLLED_FOR (i, SPAN_VECTORS)
            values[i] = max(floor, sums[p][i % extent.vectors] + bias[i % extent.vectors]);
        encode_span(to + p * stride, 0, values, 0, &type, extent);
    }
}

/* Of `most` pixels, which is a constant, with one or two vectors each. */
INLINE void write_pixels(const ht_outlet *out, outlet_place at, f32v sums[][2], int most,
                         span extent)
{
    if (out->dtype == HT_BF16)
        write_pixels_as(HT_BF16, out, at, sums, most, extent);
    else if (out->dtype == HT_F16)
        write_pixels_as(HT_F16, out, at, sums, most, extent);
    else
        write_pixels_as(HT_F32, out, at, sums, most, extent);
}

#endif
