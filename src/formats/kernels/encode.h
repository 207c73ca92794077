/* From f32 to any value type, in one rounding, with the same bits on every instruction set. */
#pragma once

#include "formats/format.h"
#include "vector/noise.h"

/* The fraction of a step that stochastic rounding resolves, where it drops that many bits. */
enum {
    NOISE_BITS = 20
};

typedef struct {
    ht_dtype kind;
    const ht_format *format;
    bool stochastic;
    bool clamps_infinity, clamps_finite;
    bool meets_no_subnormals; /* a caller may set it */
    noise_source noise;
    f32v largest;
    /* For FP8, and for f16 rounded stochastically. Sizes are the bits of magnitudes. */
    int dropped_bits;
    i32v smallest_normal, safe_size;
    u32v step_exponent, sign_carry;
    f32v rounder;
} encoder;

/* The size that a code would stand for, if it were a normal number. */
INLINE int32_t size_of_code(int code, const ht_format *format)
{
    return (code << (23 - format->mantissa_bits)) + ((127 - format->bias) << 23);
}

INLINE encoder make_encoder(ht_dtype dtype, const ht_encoding *encoding)
{
    const ht_format *format = &ht_formats[dtype];
    int kept = format->mantissa_bits, dropped = 23 - kept;
    int under_half_step = encoding->stochastic ? 0 : ((1 << dropped) - 1) / 2;
    uint32_t first_code = (uint32_t)(128 - format->bias + dropped) << kept;
    bool saturates = encoding->saturate == HT_SATURATE_ON;
    return (encoder){
        .kind = dtype,
        .format = format,
        .stochastic = encoding->stochastic,
        .clamps_infinity = saturates,
        .clamps_finite = saturates || (encoding->saturate == HT_SATURATE_AUTO && ht_is_fp8(dtype)),
        .noise = encoding->stochastic ? make_noise_source(encoding->seed, encoding->position)
                                      : (noise_source){0},
        .largest = splat(format->largest),
        .dropped_bits = dropped,
        .smallest_normal = splat_int((128 - format->bias) << 23),
        .safe_size = (i32v)splat(format->largest) + under_half_step,
        .step_exponent = splat_bits((uint32_t)(254 + kept + NOISE_BITS) << 23),
        .sign_carry = splat_bits(format->has_negative_zero ? 0x80808080 : 0x7F7F7F7F),
        .rounder = (f32v)splat_bits((uint32_t)(127 + dropped) << 23 | (-first_code & 0xFF)),
    };
}

/* Gives overflow, infinity and NaN the sizes of the codes that they are to have. */
INLINE i32v limit_size(i32v size, const encoder *type)
{
    const ht_format *format = type->format;
    i32v finite = splat_int(size_of_code(format->largest_code + !type->clamps_finite, format));
    i32v special = blend_int(is_nan((f32v)size), splat_int(size_of_code(format->nan_code, format)),
                             splat_int(size_of_code(format->largest_code + 1, format)));
    return blend_int(is_finite((f32v)size), min_int(size, finite), special);
}

/* Counts a size in steps of its binade; the subnormals share the lowest one's. */
INLINE u32v round_to_code(i32v size, const u32v *noise, const encoder *type)
{
    i32v binade = max_int(size & INFINITY_BITS, type->smallest_normal);
    if (!noise) {
        /* The sum has the steps in its last bits, with an offset that undoes its exponent's. */
        u32v sum = (u32v)fmadd((f32v)binade, type->rounder, (f32v)size);
        return sum + (sum >> type->dropped_bits);
    }
    u32v steps = (u32v)round_to_int((f32v)size * (f32v)(type->step_exponent - (u32v)binade));
    steps = (steps + (*noise >> (32 - NOISE_BITS))) >> NOISE_BITS;
    return steps + ((u32v)(binade - type->smallest_normal) >> type->dropped_bits);
}

/* Codes without their signs. `noise` is NULL to round to nearest, which is only for FP8, and leaves
 * junk above each code's byte. */
INLINE void encode_sizes(u32v *codes, const f32v *values, const u32v *noise, const encoder *type,
                         span extent)
{
    i32v sizes[SPAN_VECTORS], top = (i32v)absolute(values[0]);
    UNROLLED_FOR (i, extent.vectors) {
        sizes[i] = (i32v)absolute(values[i]);
        top = i > 0 ? max_int(top, sizes[i]) : top;
    }
    if (__builtin_expect(any(less_int(type->safe_size, top)), false)) {
        UNROLLED_FOR (i, extent.vectors)
            sizes[i] = limit_size(sizes[i], type);
    }
    UNROLLED_FOR (i, extent.vectors)
        codes[i] = round_to_code(sizes[i], noise ? &noise[i] : NULL, type);
}

/* A span of one or two vectors is repeated, to fill the narrowing steps. */
#define WHOLE_SPAN(type, v, extent)                                                                \
    ((extent).vectors == SPAN_VECTORS                                                              \
         ? (v)                                                                                     \
         : (type[]){(v)[0], (v)[(extent).vectors - 1], (v)[0], (v)[(extent).vectors - 1]})

#ifdef HAS_BYTE_LOOKUP
/* The byte at `place` in each lane of a span. */
INLINE u32v pick_bytes(const void *vectors, int place)
{
    const uint8_t *bytes = vectors;
    u8v order = (u8v)((u32v)lane_numbers() * 0x10101010 + 0x0C080400) + (uint8_t)place;
    return (u32v)blend(first_lanes(LANES / 2), (f32v)look_up_bytes(bytes, order),
                       (f32v)look_up_bytes(bytes + 2 * VECTOR_BYTES, order));
}

INLINE u32v low_bytes(const u32v v[SPAN_VECTORS])
{
    return pick_bytes(v, 0);
}

INLINE u32v sign_bytes(const f32v v[SPAN_VECTORS])
{
    return pick_bytes(v, 3);
}
#else
INLINE u32v low_bytes(const u32v v[SPAN_VECTORS])
{
    return narrow_to_u8((u32v[]){v[0] & 0xFF, v[1] & 0xFF, v[2] & 0xFF, v[3] & 0xFF});
}

INLINE u32v sign_bytes(const f32v v[SPAN_VECTORS])
{
    return narrow_signs(v);
}
#endif

INLINE void encode_fp8_span(char *to, const f32v *values, const u32v *noise, const encoder *type,
                            span extent)
{
    u32v codes[SPAN_VECTORS];
    encode_sizes(codes, values, noise, type, extent);
    u32v bytes = low_bytes(WHOLE_SPAN(u32v, codes, extent));
    /* The carry sets the top bit of each code that may have a sign. */
    bytes |= sign_bytes(WHOLE_SPAN(f32v, values, extent)) & (bytes + type->sign_carry) & 0x80808080;
    store_bytes(to, bytes, piece_bytes(extent, 0, SPAN_VECTORS, 1));
}

/* Stores the codes of vectors `2 * pair` and `2 * pair + 1`. */
INLINE void store_pair(char *to, int pair, u32v codes, span extent)
{
    store_bytes(to + pair * VECTOR_BYTES, codes, piece_bytes(extent, pair, 2, 2));
}

INLINE void store_high_halves(char *to, const u32v *words, span extent)
{
    UNROLLED_FOR (i, (extent.vectors + 1) / 2)
        store_pair(to, i, narrow_high_halves(WHOLE_SPAN(u32v, words, extent) + 2 * i), extent);
}

/* It may also say so of infinities and huge values. */
INLINE bool may_have_nan(const f32v *values, span extent)
{
    f32v sum = values[0];
    UNROLLED_FOR (i, extent.vectors - 1)
        sum += values[i + 1];
    return any(is_nan(sum));
}

INLINE void encode_bf16_span(char *to, const f32v *values, const u32v *noise, const encoder *type,
                             span extent)
{
#ifdef HAS_BF16_NARROWING
    const f32v *v = WHOLE_SPAN(f32v, values, extent);
    if (!noise &&
        (type->meets_no_subnormals ||
         __builtin_expect(!any_subnormal(v[0], v[1]) && !any_subnormal(v[2], v[3]), true))) {
        UNROLLED_FOR (i, (extent.vectors + 1) / 2)
            store_pair(to, i, narrow_to_bf16(v[2 * i], v[2 * i + 1]), extent);
        return;
    }
#endif
    (void)type;
    u32v words[SPAN_VECTORS];
    UNROLLED_FOR (i, extent.vectors) {
        u32v bits = (u32v)values[i];
        words[i] = bits + (noise ? noise[i] >> 16 : 0x7FFF + (bits >> 16 & 1));
    }
    if (__builtin_expect(may_have_nan(values, extent), false)) {
        UNROLLED_FOR (i, extent.vectors)
            words[i] =
                (u32v)blend(is_nan(values[i]), (f32v)((u32v)values[i] | 0x400000), (f32v)words[i]);
    }
    store_high_halves(to, words, extent);
}

/* Whether any value lies among f16's subnormals. Doubling drops the sign, and the offset moves zero
 * from the lowest integer to the highest. */
INLINE bool has_f16_subnormal(const f32v *values, span extent)
{
    const uint32_t offset = 0x7FFFFFFF, smallest_normal = 113U << 23;
    i32v lowest = (i32v)((u32v)values[0] * 2 + offset);
    UNROLLED_FOR (i, extent.vectors - 1)
        lowest = min_int(lowest, (i32v)((u32v)values[i + 1] * 2 + offset));
    return any(less_int(lowest, (i32v)splat_bits(smallest_normal * 2 + offset)));
}

/* Whether all lie in the 32 binades from f16's smallest normal up, which zero does not. */
INLINE bool are_ordinary_f16(const f32v *values, span extent)
{
    u32v binades = {0};
    UNROLLED_FOR (i, extent.vectors)
        binades |= (u32v)values[i] - (113U << 23);
    return !any(less_int(splat_int(0), (i32v)(binades & 0x70000000)));
}

INLINE void encode_f16_span(char *to, const f32v *values, const u32v *noise, const encoder *type,
                            span extent)
{
    if (noise && __builtin_expect(!are_ordinary_f16(values, extent), false) &&
        (has_f16_subnormal(values, extent) || may_have_nan(values, extent))) {
        u32v codes[SPAN_VECTORS];
        encode_sizes(codes, values, noise, type, extent);
        UNROLLED_FOR (i, extent.vectors)
            codes[i] = codes[i] << 16 | ((u32v)values[i] & SIGN_BIT);
        store_high_halves(to, codes, extent);
        return;
    }
    f32v moved[SPAN_VECTORS];
    UNROLLED_FOR (i, extent.vectors)
        moved[i] = noise ? (f32v)(((u32v)values[i] + (noise[i] >> 19)) & ~0x1FFFU) : values[i];
    if (extent.vectors == 1 || MASKED_MOVES) {
        UNROLLED_FOR (i, extent.vectors)
            store_bytes(to + i * LANES * 2, narrow_to_f16(moved[i]), piece_bytes(extent, i, 1, 2));
    } else {
        UNROLLED_FOR (i, extent.vectors / 2)
            store_f16_pair(to + i * VECTOR_BYTES, &moved[2 * i]);
    }
}

INLINE void encode_narrow_span(char *row, int64_t column, const f32v *values, const u32v *noise,
                               const encoder *type, span extent)
{
    if (type->kind == HT_F16)
        encode_f16_span(row + column * 2, values, noise, type, extent);
    else if (type->kind == HT_BF16)
        encode_bf16_span(row + column * 2, values, noise, type, extent);
    else
        encode_fp8_span(row + column, values, noise, type, extent);
}

/* To a dense row from `column` on. `position` is that of the row's start in the random stream. */
INLINE void encode_span(char *row, int64_t column, f32v *values, uint64_t position, encoder *type,
                        span extent)
{
    if (type->clamps_infinity) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] = min(type->largest, max(-type->largest, values[i]));
    }
    if (type->kind == HT_F32) {
        store_floats(row + column * 4, values, extent);
    } else if (type->stochastic) {
        u32v noise[SPAN_VECTORS];
        draw_noise(noise, &type->noise, position + (uint64_t)column, extent);
        encode_narrow_span(row, column, values, noise, type, extent);
    } else {
        encode_narrow_span(row, column, values, NULL, type, extent);
    }
}
