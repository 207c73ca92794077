/* From any value type to f32, exactly. Lanes past the end of a row are zero. */
#ifndef HT_KERNELS_VECTOR_DECODE_H
#define HT_KERNELS_VECTOR_DECODE_H

#include "kernels/format.h"
#include "kernels/vector/span.h"

#include <math.h>

INLINE float power_of_two(int exponent)
{
    uint32_t bits = (uint32_t)(127 + exponent) << 23;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

typedef struct {
    ht_dtype dtype;
    int64_t bytes; /* per element */
    /* For FP8. Moved into the top of an f16, a code is its value over `f16_factor`... */
    u16v f16_step;
    u32v f16_mask;
    f32v f16_factor;
    /* ...unless it is the sign bit alone and that is NaN, or has all of `special_bits` set. */
    u32v nan_or_special, special_bits;
} decoder;

INLINE decoder make_decoder(ht_dtype dtype)
{
    decoder made = {.dtype = dtype, .bytes = ht_element_bytes(dtype)};
    if (!ht_is_fp8(dtype))
        return made;
    const ht_format *format = &ht_formats[dtype];
    bool wide_exponent = format->mantissa_bits == 2;
    uint32_t special = wide_exponent ? 0x7C7C7C7C : 0x7F7F7F7F;
    made.f16_step = (u16v)splat_bits(0x10001U << (10 - format->mantissa_bits));
    made.f16_mask = splat_bits(wide_exponent ? 0xFFFFFFFF : 0xBFFFBFFF);
    made.f16_factor = splat(power_of_two(15 - format->bias));
    made.special_bits = splat_bits(special);
    made.nan_or_special = splat_bits(format->has_negative_zero ? special : 0x80808080);
    return made;
}

/* Codes are one to a lane. It makes no f32 subnormal on the way, which some CPUs are slow over. */
INLINE f32v decode_fp8(u32v code, const ht_format *format)
{
    i32v size = (i32v)(code & 0x7F);
    f32v normal = (f32v)((size << (23 - format->mantissa_bits)) + ((127 - format->bias) << 23));
    f32v value = min(normal, fmadd(normal, splat(2), splat(-power_of_two(1 - format->bias))));

    i32v past_largest = splat_int(format->largest_code + 1);
    value =
        blend(less_int(size, past_largest), value, splat(format->has_infinity ? INFINITY : NAN));
    value = blend(less_int(past_largest, size), splat(NAN), value);
    if (!format->has_negative_zero)
        value = blend(less_int((i32v)(code ^ 0x80), splat_int(1)), splat(NAN), value);
    return (f32v)((u32v)value | (code & 0x80) << 24);
}

INLINE bool has_special_code(u32v codes, const decoder *type)
{
    return any_byte_equal(codes & type->special_bits, type->special_bits) ||
           any_byte_equal(codes, type->nan_or_special);
}

INLINE void decode_fp8_span(f32v *values, const char *from, const decoder *type, span extent)
{
    size_t lanes = (size_t)extent.lanes;
    u32v codes = load_bytes(from, (size_t)extent.vectors * lanes);
    if (extent.vectors == 1) {
        values[0] = decode_fp8(widen_u8(codes), &ht_formats[type->dtype]);
        return;
    }
    if (__builtin_expect(has_special_code(codes, type), false)) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] =
                decode_fp8(widen_u8(load_bytes(from + i * LANES, lanes)), &ht_formats[type->dtype]);
        return;
    }
    UNROLLED_FOR (i, extent.vectors / 2) {
        u16v wide = (u16v)widen_half_i8(i == 0 ? codes : second_half(codes));
        u32v halves = (u32v)(wide * type->f16_step) & type->f16_mask;
        values[2 * i] = widen_f16(halves) * type->f16_factor;
        values[2 * i + 1] = widen_f16(second_half(halves)) * type->f16_factor;
    }
}

/* Asks for the bytes that lie `distance` on from a span, which need not exist. */
INLINE void prefetch_span(const char *row, int64_t column, int64_t distance, const decoder *type,
                          span extent)
{
    uintptr_t start = (uintptr_t)(row + column * type->bytes) + (uintptr_t)distance;
    UNROLLED_FOR (line, extent.vectors * VECTOR_BYTES / HT_CACHE_LINE)
        if (line * HT_CACHE_LINE < SPAN_ELEMENTS * type->bytes)
            // NOLINTNEXTLINE(performance-no-int-to-ptr)
            __builtin_prefetch((const void *)(start + (uintptr_t)line * HT_CACHE_LINE), 0, 2);
}

/* The elements of a dense row from `column` on. */
INLINE void decode_span(f32v *values, const char *row, int64_t column, const decoder *type,
                        span extent)
{
    size_t half = (size_t)extent.lanes * 2;
    if (type->dtype == HT_F16) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] = widen_f16(load_bytes(row + column * 2 + i * LANES * 2, half));
    } else if (type->dtype == HT_BF16) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] = widen_bf16(load_bytes(row + column * 2 + i * LANES * 2, half));
    } else if (type->dtype == HT_F32) {
        load_floats(values, row + column * 4, extent);
    } else {
        decode_fp8_span(values, row + column, type, extent);
    }
}

#endif
