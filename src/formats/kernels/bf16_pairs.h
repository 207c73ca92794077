/* bf16, FP8 and int8 are all exact in bf16. This reads them as words of two bf16, for a dot that
 * does twice the work of an f32 multiply-add. */
#pragma once

#include "formats/kernels/decode.h"

/* Vectors that are made together come out zipped: their pieces of four words take turns. This is
 * where the piece lies that would be at `piece` in plain order. */
static inline int64_t zipped_piece(int64_t piece, int64_t vectors)
{
    int64_t within = piece % (4 * vectors);
    return piece - within + within % vectors * 4 + within / vectors;
}

/* The vectors that read_pairs_along makes together. read_pairs_across makes twice as many. */
INLINE int paired_vectors(ht_dtype dtype)
{
    return dtype == HT_BF16 ? 1 : 2;
}

#if defined(HAS_BF16_DOT) && defined(HAS_BYTE_LOOKUP) && defined(HAS_BF16_NARROWING)

#define READS_BF16_PAIRS true

/* `kind` is a constant, and stands for `dtype`, here and below. */
INLINE void widen_bytes(f32v words[2], u32v bytes, ht_dtype kind, ht_dtype dtype)
{
    u8v codes = (u8v)bytes;
    widened_codes wide = kind == HT_I8 ? widen_sizes(absolute_i8(codes), codes, int8_table(), false)
                                       : widen_codes(codes, bf16_table_of(dtype),
                                                     ht_formats[dtype].has_negative_zero);
    zip_quarters((u32v *)words, (u32v)wide.low, (u32v)wide.high, 1);
}

/* Each word has two neighbours, from a vector of a row's bytes. */
INLINE void read_pairs_along(f32v *words, ht_dtype kind, ht_dtype dtype, const char *row,
                             int64_t column)
{
    if (kind == HT_BF16)
        words[0] = load(row + 2 * column);
    else
        widen_bytes(words, (u32v)load(row + column), kind, dtype);
}

/* Each word has one column of two rows, from a vector of each row's bytes. */
INLINE void read_pairs_across(f32v *words, ht_dtype kind, ht_dtype dtype, const char *upper,
                              const char *lower, int64_t column)
{
    int bytes = kind == HT_BF16 ? 2 : 1;
    u32v zipped[2];
    zip_quarters(zipped, (u32v)load(upper + column * bytes), (u32v)load(lower + column * bytes),
                 bytes);
    UNROLLED_FOR (i, 2)
        if (kind == HT_BF16)
            words[i] = (f32v)zipped[i];
        else
            widen_bytes(words + 2 * i, zipped[i], kind, dtype);
}

/* Word i has element i of each of two vectors of bf16, counted from their `half`. */
INLINE u32v interleave_halves(const u32v both[2], int half)
{
    i32v places = (lane_numbers() + half * LANES) * 0x02020202 + 0x41400100;
    return (u32v)look_up_bytes((const uint8_t *)both, (u8v)places);
}

/* Each lane of two vectors of f32, cut to bf16. */
INLINE u32v pair_high_halves(const u32v both[2])
{
    return both[0] >> 16 | (both[1] & 0xFFFF0000);
}

/* To nearest, into the first half of a vector. Subnormals become zero. */
INLINE u32v round_to_bf16(f32v x)
{
    return narrow_to_bf16(x, x);
}

#else

#define READS_BF16_PAIRS false
#define round_to_bf16(x) (__builtin_unreachable(), (u32v)(x))
#define read_pairs_along(...) __builtin_unreachable()
#define read_pairs_across(...) __builtin_unreachable()

#endif
