/* Bytes that are integers, to and from f32. They are no value type, so only the loops that are
 * compiled for them pay for them. */
#pragma once

#include "formats/kernels/writer.h"

/* The bytes of a dense row from `column` on, of HT_I8 or HT_U8. */
INLINE void decode_integer_span(f32v *values, const char *row, int64_t column, ht_dtype dtype,
                                span extent)
{
    UNROLLED_FOR (i, extent.vectors) {
        u32v codes = load_bytes(row + column + i * LANES, piece_bytes(extent, i, 1, 1));
        values[i] = to_float(dtype == HT_I8 ? widen_i8(codes) : (i32v)widen_u8(codes));
    }
}

/* Only the noise of its encoder is used. */
INLINE writer make_int8_writer(const ht_destination *to)
{
    return (writer){.type = make_encoder(HT_F32, &to->encoding), .to = *to};
}

/* Values clamp at HT_LARGEST_INT8 either way, and NaN becomes 0. */
INLINE void write_int8_span(writer *out, int64_t column, const f32v *values, span extent)
{
    u32v codes[SPAN_VECTORS], noise[SPAN_VECTORS];
    f32v clamped[SPAN_VECTORS], largest = splat(HT_LARGEST_INT8);
    UNROLLED_FOR (i, extent.vectors)
        clamped[i] = blend(is_nan(values[i]), splat(0), min(largest, max(-largest, values[i])));
    if (out->type.stochastic) {
        draw_noise(noise, &out->type.noise, out->position + (uint64_t)column, extent);
        UNROLLED_FOR (i, extent.vectors) {
            u32v steps = (u32v)round_to_int(absolute(clamped[i]) * (float)(1 << NOISE_BITS));
            i32v size = (i32v)((steps + (noise[i] >> (32 - NOISE_BITS))) >> NOISE_BITS);
            codes[i] = (u32v)blend_int(less(clamped[i], splat(0)), -size, size);
        }
    } else {
        UNROLLED_FOR (i, extent.vectors)
            codes[i] = (u32v)round_to_int(clamped[i]);
    }
    store_bytes(out->row + column, low_bytes(WHOLE_SPAN(u32v, codes, extent)),
                piece_bytes(extent, 0, SPAN_VECTORS, 1));
}
