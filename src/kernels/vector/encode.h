/* From f32 to any value type, in one rounding, with the same bits on every instruction set. */
#ifndef HT_KERNELS_VECTOR_ENCODE_H
#define HT_KERNELS_VECTOR_ENCODE_H

#include "kernels/format.h"
#include "kernels/vector/noise.h"

/* The fraction of a step that stochastic rounding resolves. bf16 drops only 16 bits, and uses 16.
 */
enum {
    NOISE_BITS = 20
};

typedef struct {
    ht_dtype dtype;
    bool stochastic;
    bool clamps_infinity, clamps_finite;
    noise_source noise;
    f32v largest;
    /* For FP8, and for f16 rounded stochastically. */
    int exponent_shift;
    i32v smallest_normal, step_exponent, signed_above;
} encoder;

INLINE encoder make_encoder(ht_dtype dtype, const ht_encoding *encoding)
{
    const ht_format *format = &ht_formats[dtype];
    int fraction_bits = format->mantissa_bits + (encoding->stochastic ? NOISE_BITS : 0);
    bool saturates = encoding->saturate == HT_SATURATE_ON;
    return (encoder){
        .dtype = dtype,
        .stochastic = encoding->stochastic,
        .clamps_infinity = saturates,
        .clamps_finite = saturates || (encoding->saturate == HT_SATURATE_AUTO && ht_is_fp8(dtype)),
        .noise = make_noise_source(encoding->seed),
        .largest = splat(format->largest),
        .exponent_shift = 23 - format->mantissa_bits,
        .smallest_normal = splat_int((128 - format->bias) << 23),
        .step_exponent = (i32v)splat_bits((uint32_t)(254 + fraction_bits) << 23),
        .signed_above = splat_int(format->has_negative_zero ? -1 : 0),
    };
}

/* The code of a magnitude, counted in steps of its binade; the subnormals share the lowest one's.
 */
INLINE i32v round_to_code(f32v size, const u32v *noise, const encoder *type)
{
    i32v binade = max_int((i32v)size & INFINITY_BITS, type->smallest_normal);
    u32v steps = (u32v)round_to_int(size * (f32v)((u32v)type->step_exponent - (u32v)binade));
    if (noise)
        steps = (steps + (*noise >> (32 - NOISE_BITS))) >> NOISE_BITS;
    return (i32v)(steps + (u32v)((binade - type->smallest_normal) >> type->exponent_shift));
}

INLINE i32v limit_code(i32v code, f32v size, const encoder *type)
{
    const ht_format *format = &ht_formats[type->dtype];
    code = min_int(code, splat_int(format->largest_code + !type->clamps_finite));
    code =
        blend_int(is_finite(size), code, splat_int(format->largest_code + !type->clamps_infinity));
    return blend_int(is_nan(size), splat_int(format->nan_code), code);
}

/* `noise` is NULL to round to nearest. `width` is the type's, in bits. */
INLINE void encode_small(u32v *codes, const f32v *values, const u32v *noise, int width,
                         const encoder *type, span extent)
{
    i32v top = {0}, code[SPAN_VECTORS];
    UNROLLED_FOR (i, extent.vectors) {
        top = max_int(top, (i32v)absolute(values[i]));
        code[i] = round_to_code(absolute(values[i]), noise ? &noise[i] : NULL, type);
    }
    if (__builtin_expect(any(less_int((i32v)type->largest, top)), false)) {
        UNROLLED_FOR (i, extent.vectors)
            code[i] = limit_code(code[i], absolute(values[i]), type);
    }
    UNROLLED_FOR (i, extent.vectors) {
        i32v sign = (i32v)((u32v)values[i] >> (32 - width) & 1U << (width - 1));
        codes[i] = (u32v)blend_int(less_int(type->signed_above, code[i]), code[i] | sign, code[i]);
    }
}

INLINE u32v encode_bf16(f32v value, const u32v *noise)
{
    u32v bits = (u32v)value;
    u32v rounded = bits + (noise ? *noise >> 16 : 0x7FFF + (bits >> 16 & 1));
    return (u32v)blend(is_nan(value), (f32v)(bits | 0x400000), (f32v)rounded) >> 16;
}

INLINE void store_16_bit_codes(char *to, const u32v *codes, span extent)
{
    if (extent.vectors == 1)
        store_bytes(to, narrow_to_u16((u32v[]){codes[0], codes[0]}), (size_t)extent.lanes * 2);
    UNROLLED_FOR (i, extent.vectors / 2)
        store(to + i * VECTOR_BYTES, (f32v)narrow_to_u16(codes + 2 * i));
}

INLINE void store_8_bit_codes(char *to, const u32v *codes, span extent)
{
    if (extent.vectors == 1)
        store_bytes(to, narrow_to_u8((u32v[]){codes[0], codes[0], codes[0], codes[0]}),
                    (size_t)extent.lanes);
    else
        store(to, (f32v)narrow_to_u8(codes));
}

INLINE void encode_narrow_span(char *row, int64_t column, const f32v *values, const u32v *noise,
                               const encoder *type, span extent)
{
    u32v codes[SPAN_VECTORS];
    if (type->dtype == HT_F16 && !noise) {
        UNROLLED_FOR (i, extent.vectors)
            store_bytes(row + (column + i * LANES) * 2, narrow_to_f16(values[i]),
                        (size_t)extent.lanes * 2);
    } else if (type->dtype == HT_BF16) {
        UNROLLED_FOR (i, extent.vectors)
            codes[i] = encode_bf16(values[i], noise ? &noise[i] : NULL);
        store_16_bit_codes(row + column * 2, codes, extent);
    } else if (type->dtype == HT_F16) {
        encode_small(codes, values, noise, 16, type, extent);
        store_16_bit_codes(row + column * 2, codes, extent);
    } else {
        encode_small(codes, values, noise, 8, type, extent);
        store_8_bit_codes(row + column, codes, extent);
    }
}

/* To a dense row from `column` on. `position` is that of the row's start in the random stream. */
INLINE void encode_span(char *row, int64_t column, f32v *values, uint64_t position, encoder *type,
                        span extent)
{
    if (type->clamps_infinity) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] = min(type->largest, max(-type->largest, values[i]));
    }
    if (type->dtype == HT_F32) {
        store_floats(row + column * 4, values, extent);
    } else if (type->stochastic) {
        u32v noise[SPAN_VECTORS];
        draw_noise(noise, &type->noise, position + (uint64_t)column, extent);
        encode_narrow_span(row, column, values, noise, type, extent);
    } else {
        encode_narrow_span(row, column, values, NULL, type, extent);
    }
}

#endif
