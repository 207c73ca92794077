/* From any value type to f32, exactly. Lanes past the end of a row are zero. */
#pragma once

#include "formats/format.h"
#include "formats/kernels/fp8_table.h"
#include "vector/span.h"

#include <math.h>

INLINE float power_of_two(int exponent)
{
    uint32_t bits = (uint32_t)(127 + exponent) << 23;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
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

#ifdef HAS_BYTE_LOOKUP

typedef struct {
    const widening_table *table;
    bool has_negative_zero;
} fp8_decoder;

INLINE fp8_decoder make_fp8_decoder(ht_dtype dtype)
{
    return (fp8_decoder){bf16_table_of(dtype), ht_formats[dtype].has_negative_zero};
}

INLINE void decode_fp8_span(f32v *values, const char *from, fp8_decoder type, span extent)
{
    u8v codes = (u8v)load_bytes(from, piece_bytes(extent, 0, SPAN_VECTORS, 1));
    widened_codes wide = widen_codes(codes, type.table, type.has_negative_zero);
    UNROLLED_FOR (i, extent.vectors) {
        i32v first = lane_numbers() + i / 2 * 2 * LANES;
        u32v pairs = pair_results(wide, first, first + LANES);
        values[i] = (f32v)(i % 2 ? pairs & 0xFFFF0000 : pairs << 16);
    }
}

#else

/* Moved into the top of an f16 by `step` and `mask`, an FP8 code is its value over `factor`, unless
 * it has all of `special_bits` set or equals `special_code`. Each word has its pattern repeated. */
typedef const struct fp8_as_f16 {
    ht_dtype dtype;
    uint32_t step, mask;
    float factor;
    uint32_t special_bits, special_code;
} * fp8_decoder;

INLINE fp8_decoder make_fp8_decoder(ht_dtype dtype)
{
    static const struct fp8_as_f16 layouts[] = {
        {HT_E4M3FN, 0x00800080, 0xBFFFBFFF, 256, 0x7F7F7F7F, 0x7F7F7F7F},
        {HT_E5M2, 0x01000100, 0xFFFFFFFF, 1, 0x7C7C7C7C, 0x7C7C7C7C},
        {HT_E4M3FNUZ, 0x00800080, 0xBFFFBFFF, 128, 0x7F7F7F7F, 0x80808080},
        {HT_E5M2FNUZ, 0x01000100, 0xFFFFFFFF, 0.5F, 0x7C7C7C7C, 0x80808080},
    };
    return &layouts[dtype - HT_E4M3FN];
}

INLINE bool has_special_code(u32v codes, fp8_decoder type)
{
    u32v bits = splat_bits(type->special_bits);
    return any_byte_equal(codes & bits, bits) ||
           any_byte_equal(codes, splat_bits(type->special_code));
}

INLINE void decode_fp8_span(f32v *values, const char *from, fp8_decoder type, span extent)
{
    u32v codes = load_bytes(from, piece_bytes(extent, 0, SPAN_VECTORS, 1));
    if (extent.vectors == 1 || __builtin_expect(has_special_code(codes, type), false)) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] = decode_fp8(
                widen_u8(i ? load_bytes(from + i * LANES, piece_bytes(extent, i, 1, 1)) : codes),
                &ht_formats[type->dtype]);
        return;
    }
    UNROLLED_FOR (i, extent.vectors / 2) {
        u16v wide = (u16v)widen_half_i8(i == 0 ? codes : second_half(codes));
        u32v halves = (u32v)(wide * (u16v)splat_bits(type->step)) & type->mask;
        widen_f16_pair(&values[2 * i], halves);
        values[2 * i] *= type->factor;
        values[2 * i + 1] *= type->factor;
    }
}

#endif

/* The power of two by which a value that goes through f16 is too small. */
INLINE float fp8_shortfall(ht_dtype dtype)
{
    bool narrow_exponent = ht_formats[dtype].mantissa_bits == 3;
    return !WIDENS_BY_TABLE && narrow_exponent ? power_of_two(15 - ht_formats[dtype].bias) : 1;
}

/* From sign-extended codes, with their shortfall. */
INLINE u16v fp8_to_f16(u16v codes, ht_dtype dtype)
{
    u16v bits = codes << (10 - ht_formats[dtype].mantissa_bits);
    if (dtype == HT_E5M2)
        return bits;
    /* Bit 14 is a copy of the sign, which only NaN's magnitude can carry into. */
    if (dtype == HT_E4M3FN)
        return bits ^ ((bits + 0x80) & 0x4000);
    u16v nan = (u16v)(codes == 0xFF80);
    if (dtype == HT_E4M3FNUZ)
        return (bits & 0xBFFF) | nan;
    /* Halved, which moves the top binade out of f16's infinities. */
    u16v half = (bits & 0x7FFF) >> 1, normal = (u16v)((i16v)half > 0x400);
    return (bits - ((normal & 0x400) | (~normal & half))) | nan;
}

INLINE bool goes_through_f16(ht_dtype dtype)
{
    return !WIDENS_BY_TABLE && ht_formats[dtype].has_negative_zero;
}

/* What decode_fp8_but_factor leaves out. */
INLINE float fp8_factor(ht_dtype dtype)
{
    return ht_is_fp8(dtype) && goes_through_f16(dtype) ? fp8_shortfall(dtype) : 1;
}

/* Quicker, for whole vectors in a product whose sums can take the factor. */
INLINE void decode_fp8_but_factor(f32v *values, const char *from, ht_dtype dtype, int vectors)
{
    if (!goes_through_f16(dtype)) {
        decode_fp8_span(values, from, make_fp8_decoder(dtype), (span){vectors, LANES});
        return;
    }
    u16v halves[SPAN_VECTORS / 2];
    UNROLLED_FOR (i, (vectors + 1) / 2)
        halves[i] =
            (u16v)widen_half_i8(load_bytes(from + 2 * i * LANES, vectors > 1 ? 2 * LANES : LANES));
    if (dtype == HT_E5M2)
        UNROLLED_FOR (i, (vectors + 1) / 2)
            halves[i] = fp8_to_f16(halves[i], HT_E5M2);
    else
        UNROLLED_FOR (i, (vectors + 1) / 2)
            halves[i] = fp8_to_f16(halves[i], HT_E4M3FN);
    if (vectors == 1)
        values[0] = widen_f16((u32v)halves[0]);
    UNROLLED_FOR (i, vectors / 2)
        widen_f16_pair(values + 2 * i, (u32v)halves[i]);
}

typedef struct {
    ht_dtype kind;
    int64_t bytes; /* per element */
    fp8_decoder fp8;
} decoder;

/* `kind` is that of `dtype` as a constant, or HT_NO_TYPE. */
INLINE decoder make_decoder_as(ht_dtype kind, ht_dtype dtype)
{
    kind = known_or(kind, dtype);
    return (decoder){kind, ht_element_bytes(kind),
                     make_fp8_decoder(ht_is_fp8(kind) ? dtype : ANY_FP8)};
}

INLINE decoder make_decoder(ht_dtype dtype)
{
    return make_decoder_as(HT_NO_TYPE, dtype);
}

/* Asks for the bytes that lie `distance` on from a span, which need not exist. */
INLINE void prefetch_span(const char *row, int64_t column, int64_t distance, const decoder *type,
                          span extent)
{
    UNROLLED_FOR (line, extent.vectors * VECTOR_BYTES / HT_CACHE_LINE)
        if (line * HT_CACHE_LINE < SPAN_ELEMENTS * type->bytes)
            ht_prefetch(row + column * type->bytes, distance + line * HT_CACHE_LINE);
}

/* The 16-bit codes of one of a span's vectors. */
INLINE u32v load_halves(const char *from, int vector, span extent)
{
    return load_bytes(from + vector * LANES * 2, piece_bytes(extent, vector, 1, 2));
}

/* The elements of a dense row from `column` on. */
INLINE void decode_span(f32v *values, const char *row, int64_t column, const decoder *type,
                        span extent)
{
    if (type->kind == HT_F16 && extent.vectors > 1 && !MASKED_MOVES) {
        UNROLLED_FOR (i, extent.vectors / 2)
            load_f16_pair(&values[2 * i], row + column * 2 + i * VECTOR_BYTES);
    } else if (type->kind == HT_F16) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] = widen_f16(load_halves(row + column * 2, i, extent));
    } else if (type->kind == HT_BF16) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] = widen_bf16(load_halves(row + column * 2, i, extent));
    } else if (type->kind == HT_F32) {
        load_floats(values, row + column * 4, extent);
    } else {
        decode_fp8_span(values, row + column, type->fp8, extent);
    }
}
