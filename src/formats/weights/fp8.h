/* The four FP8 types. A table decodes them where the instruction set can look bytes up. Elsewhere
 * they go through f16, which leaves the values too small by a power of two: their shortfall.
 *
 * That way is quickest AS_MIXED_F32: each two vectors' even elements come before their odd ones,
 * and NaN is only watched for. It suits sums, whose other operand can be mixed to match, and which
 * can be redone. */
#pragma once

#include "formats/weights/run.h"

#ifdef HAS_BYTE_LOOKUP

/* To bf16, in the order of zip_quarters. */
INLINE void look_up_fp8(u32v pairs[2], u32v codes, ht_weight_format format,
                        const code_reader *reader)
{
    widened_codes wide =
        widen_codes((u8v)codes, &reader->table, ht_formats[format].has_negative_zero);
    zip_quarters(pairs, (u32v)wide.low, (u32v)wide.high, 1);
}

/* Each word's four codes become a word in each of two vectors of bf16. */
INLINE void widen_fp8_words(u32v pairs[2], f32v words, ht_weight_format format,
                            const code_reader *reader)
{
    /* In each quarter, the first halves of the words come before the second. */
    i32v lane = lane_numbers(), start = (lane >> 2) * 16 + (lane & 1) * 8 + (lane & 2);
    u8v apart = look_up_bytes((const uint8_t *)(f32v[]){words, words},
                              (u8v)(start * 0x01010101 + 0x05040100));
    look_up_fp8(pairs, (u32v)apart, format, reader);
}

INLINE bool load_fp8_codes(f32v *values, code_run run, code_form form, code_reader *reader)
{
    u32v codes = deal_words(load_bytes(run.at, (size_t)run.count), form == AS_BF16 ? 1 : 2),
         halves[2];
    if (form == AS_BF16) {
        look_up_fp8((u32v *)values, codes, run.format, reader);
    } else if (form == AS_BF16_STEPS) {
        zip_quarters(halves, codes, deal_words(load_bytes(run.next, (size_t)run.count), 2), 1);
        UNROLLED_FOR (i, run.vectors / 2)
            look_up_fp8((u32v *)values + 2 * i, halves[i], run.format, reader);
    } else {
        look_up_fp8(halves, codes, run.format, reader);
        UNROLLED_FOR (i, run.vectors / 2)
            zip_quarters((u32v *)values + 2 * i, splat_bits(0), halves[i], 2);
    }
    return true;
}

#else

INLINE u16v odd_i8_times_128(u8v x)
{
    return (u16v)((i16v)x >> 1) & 0xFF80;
}

INLINE void load_mixed_fp8(f32v *values, code_run run, u8v *watch)
{
    ht_dtype dtype = (ht_dtype)run.format;
    u8v codes = (u8v)load_bytes(run.at, (size_t)run.count);
    u16v even = (u16v)codes << 8, odd = (u16v)codes & 0xFF00;
    if (ht_formats[dtype].mantissa_bits == 3) {
        even = even_i8_times_128(codes) & 0xBF80;
        odd = odd_i8_times_128(codes) & 0xBF80;
    } else if (dtype == HT_E5M2FNUZ) {
        u8v twice_excess = min_u8(codes & 0x7F, (u8v){0} + 8); /* halving leaves f16's infinities */
        even -= even_i8_times_128(twice_excess);
        odd -= odd_i8_times_128(twice_excess);
    }
    if (dtype != HT_E5M2)
        *watch = min_u8(*watch, dtype == HT_E4M3FN ? ~codes & 0x7F : codes ^ 0x80);
    f32v evens[2], odds[2];
    widen_f16_pair(evens, (u32v)even);
    widen_f16_pair(odds, (u32v)odd);
    UNROLLED_FOR (i, run.vectors / 2) {
        values[2 * i] = evens[i];
        values[2 * i + 1] = odds[i];
    }
}

INLINE bool load_fp8_codes(f32v *values, code_run run, code_form form, code_reader *reader)
{
    if (form == AS_MIXED_F32)
        load_mixed_fp8(values, run, &reader->nan_watch);
    UNROLLED_FOR (i, (form == AS_F32) * run.vectors / 2) {
        u32v codes =
            load_bytes(run.at + 2 * i * LANES, piece_of(run.count, 2 * i * LANES, 2 * LANES));
        widen_f16_pair(&values[2 * i],
                       (u32v)fp8_to_f16((u16v)widen_half_i8(codes), (ht_dtype)run.format));
    }
    return form == AS_F32 || form == AS_MIXED_F32;
}

#endif

INLINE void mix_pair(f32v v[2])
{
    i32v evens = 2 * lane_numbers() & (LANES - 1);
    lanemask first = first_lanes(LANES / 2);
    f32v a = v[0], b = v[1];
    UNROLLED_FOR (i, 2)
        v[i] = blend(first, permute(a, evens + i), permute(b, evens + i));
}

INLINE void unmix_pair(f32v v[2])
{
    lanemask is_even = less_int(lane_numbers() & 1, splat_int(1));
    f32v evens = v[0], odds = v[1];
    UNROLLED_FOR (i, 2) {
        i32v order = (lane_numbers() >> 1) + i * LANES / 2;
        v[i] = blend(is_even, permute(evens, order), permute(odds, order));
    }
}
