/* Decodes an operand of a product whose type is a constant, in fewer operations than decode.h needs
 * for a type that is not. */
#ifndef HT_FORMATS_WEIGHTS_CODES_H
#define HT_FORMATS_WEIGHTS_CODES_H

#include "formats/kernels/decode.h"

/* Wider than attention's rows of sums, as layers come in multiples of a power of two. */
enum {
    STRIP_VECTORS = TILE_ROWS * TILE_VECTORS >= 24 ? 4 : 2
};

#ifdef HAS_BF16_DOT
#define HAS_BF16_PAIRS true
#else
#define HAS_BF16_PAIRS false
#endif

/* Of words that are f32, or else bf16 pairs. */
INLINE f32v add_products(f32v sum, f32v x, f32v w, bool pairs)
{
#ifdef HAS_BF16_DOT
    if (pairs)
        return dot_bf16(sum, (u32v)x, (u32v)w);
#endif
    (void)pairs;
    return fmadd(x, w, sum);
}

/* For a part of a span: what lies in the piece of `size` that follows `before` elements. */
INLINE size_t piece_of(int64_t count, int64_t before, int64_t size)
{
    return (size_t)ht_clamp(count - before, 0, size);
}

#ifdef HAS_BYTE_LOOKUP
/* A copy, which can stay in registers. */
typedef widening_table fp8_table;

INLINE void fill_fp8_table(fp8_table *table, ht_dtype dtype)
{
    *table = *bf16_table_of(dtype);
}

/* To bf16, in the order of zip_quarters. */
INLINE void look_up_fp8(u32v pairs[2], u32v codes, const fp8_table *table, ht_dtype dtype)
{
    widened_codes wide = widen_codes((u8v)codes, table, ht_formats[dtype].has_negative_zero);
    zip_quarters(pairs, (u32v)wide.low, (u32v)wide.high, 1);
}

/* The order of words that comes out as it was after one zip of quarters, or after two. */
INLINE u32v deal_words(u32v words, int zips)
{
    i32v lane = lane_numbers(), quarter = lane >> 2, word = lane & 3;
    i32v order = zips == 1 ? (word >> 1) * 8 + quarter * 2 + (word & 1) : word * 4 + quarter;
    return (u32v)permute((f32v)words, order);
}

INLINE float fp8_shortfall(ht_dtype dtype)
{
    (void)dtype;
    return 1;
}

INLINE void decode_fp8_weights(f32v *values, int vectors, const char *from, int64_t count,
                               ht_dtype dtype, const fp8_table *table)
{
    u32v pairs[2];
    look_up_fp8(pairs, deal_words(load_bytes(from, (size_t)count), 2), table, dtype);
    UNROLLED_FOR (i, vectors / 2)
        zip_quarters((u32v *)values + 2 * i, splat_bits(0), pairs[i], 2);
}

#else

typedef char fp8_table;

INLINE void fill_fp8_table(fp8_table *table, ht_dtype dtype)
{
    (void)dtype;
    *table = 0;
}

/* The power of two by which decode_weights' values are too small. */
INLINE float fp8_shortfall(ht_dtype dtype)
{
    bool narrow_exponent = ht_formats[dtype].mantissa_bits == 3;
    return narrow_exponent ? power_of_two(15 - ht_formats[dtype].bias) : 1;
}

/* From sign-extended codes. */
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

INLINE void decode_fp8_weights(f32v *values, int vectors, const char *from, int64_t count,
                               ht_dtype dtype, const fp8_table *table)
{
    (void)table;
    UNROLLED_FOR (i, vectors / 2) {
        u32v codes = load_bytes(from + 2 * i * LANES, piece_of(count, 2 * i * LANES, 2 * LANES));
        u32v halves = (u32v)fp8_to_f16((u16v)widen_half_i8(codes), dtype);
        widen_f16_pair(&values[2 * i], halves);
    }
}

#endif

/* An even number of vectors, up to a span, from `count` dense elements; the rest is zero. */
INLINE void decode_weights(f32v *values, int vectors, const char *from, int64_t count,
                           ht_dtype dtype, const fp8_table *table)
{
    if (ht_is_fp8(dtype)) {
        decode_fp8_weights(values, vectors, from, count, dtype, table);
        return;
    }
    if (dtype == HT_F16 && __builtin_constant_p(count) && count == vectors * LANES) {
        UNROLLED_FOR (i, vectors / 2)
            load_f16_pair(&values[2 * i], from + i * VECTOR_BYTES);
        return;
    }
    decoder type = make_decoder(dtype);
    UNROLLED_FOR (i, vectors)
        if (__builtin_constant_p(count) && count <= i * LANES)
            values[i] = splat(0);
        else
            decode_span(&values[i], from, i * LANES, &type,
                        VECTOR_SPAN((int64_t)piece_of(count, i * LANES, LANES)));
}

/* A span, of a type whose values a bf16 holds exactly. */
INLINE void decode_to_bf16(u32v pairs[2], const char *from, int64_t count, ht_dtype dtype,
                           const fp8_table *table)
{
    if (dtype == HT_BF16) {
        UNROLLED_FOR (i, 2)
            pairs[i] =
                load_bytes(from + i * VECTOR_BYTES, 2 * piece_of(count, 2 * i * LANES, 2 * LANES));
        return;
    }
#ifdef HAS_BYTE_LOOKUP
    if (ht_is_fp8(dtype)) {
        look_up_fp8(pairs, deal_words(load_bytes(from, (size_t)count), 1), table, dtype);
        return;
    }
#endif
    f32v values[SPAN_VECTORS];
    u32v codes[SPAN_VECTORS];
    decode_weights(values, SPAN_VECTORS, from, count, dtype, table);
    UNROLLED_FOR (i, SPAN_VECTORS)
        codes[i] = (u32v)(values[i] * fp8_shortfall(dtype));
    UNROLLED_FOR (i, 2)
        pairs[i] = narrow_high_halves(codes + 2 * i);
}

/* Likewise, with each lane's word holding an element of `first` and then one of `second`. */
INLINE void interleave_to_bf16(u32v *pairs, int vectors, const char *first, const char *second,
                               int64_t count, ht_dtype dtype, const fp8_table *table)
{
#ifdef HAS_BYTE_LOOKUP
    u32v both[2];
    if (ht_is_fp8(dtype)) {
        zip_quarters(both, deal_words(load_bytes(first, (size_t)count), 2),
                     deal_words(load_bytes(second, (size_t)count), 2), 1);
        UNROLLED_FOR (i, vectors / 2)
            look_up_fp8(pairs + 2 * i, both[i], table, dtype);
        return;
    }
    if (dtype == HT_BF16) {
        UNROLLED_FOR (i, vectors / 2) {
            size_t bytes = 2 * piece_of(count, 2 * i * LANES, 2 * LANES);
            both[0] = deal_words(load_bytes(first + i * VECTOR_BYTES, bytes), 1);
            both[1] = deal_words(load_bytes(second + i * VECTOR_BYTES, bytes), 1);
            zip_quarters(pairs + 2 * i, both[0], both[1], 2);
        }
        return;
    }
#endif
    f32v low[SPAN_VECTORS], high[SPAN_VECTORS];
    decode_weights(low, vectors, first, count, dtype, table);
    decode_weights(high, vectors, second, count, dtype, table);
    float factor = fp8_shortfall(dtype);
    UNROLLED_FOR (i, vectors)
        pairs[i] = factor == 1 ? (u32v)low[i] >> 16 | (u32v)high[i]
                               : (u32v)(low[i] * factor) >> 16 | (u32v)(high[i] * factor);
}

typedef void typed_body(const void *state, ht_dtype dtype, const fp8_table *table);

INLINE void with_table(typed_body *body, const void *state, ht_dtype constant, ht_dtype dtype)
{
    fp8_table table;
    fill_fp8_table(&table, dtype);
    body(state, constant, &table);
}

/* Calls an INLINE `body` with a constant type, and for FP8 its table. */
INLINE void with_constant_type(typed_body *body, const void *state, ht_dtype dtype)
{
    switch (dtype) {
    case HT_F32: body(state, HT_F32, NULL); break;
    case HT_F16: body(state, HT_F16, NULL); break;
    case HT_BF16: body(state, HT_BF16, NULL); break;
#ifdef HAS_BYTE_LOOKUP /* the table tells the rest */
    case HT_E4M3FN:
    case HT_E5M2: with_table(body, state, HT_E4M3FN, dtype); break;
#else
    case HT_E4M3FN: with_table(body, state, HT_E4M3FN, dtype); break;
    case HT_E5M2: with_table(body, state, HT_E5M2, dtype); break;
    case HT_E5M2FNUZ: with_table(body, state, HT_E5M2FNUZ, dtype); break;
#endif
    default: with_table(body, state, HT_E4M3FNUZ, dtype);
    }
}

#endif
