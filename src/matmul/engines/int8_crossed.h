/* Part of int8.c: Winograd's identity in bytes, for narrow codes and CPUs that have more adders
 * than multipliers. vector/crossed_tile.h has it in int16. For two neighbouring words,
 *
 *     x0 c0 + x1 c1 = (x0 + rise + c1) (x1 - fall + c0) - x's own terms - (c1 + rise) (c0 - fall)
 *
 * where `rise` is x's largest code and `fall` is 128 less that, so that the first factor is an
 * unsigned byte and the second a signed one. A crossed slice has both in its words already, and
 * its own terms in its crossed starts. The sums are exactly the plain ones. */
#pragma once

#include "matmul/engines/int8_group.h"

enum {
    FEWEST_CROSSED_ROWS = 16 /* that repay finding the weights' own terms */
};

/* Wider codes would leave x too few. */
INLINE bool suits_crossing(ht_low_bit_format format)
{
    return SPARE_ADDERS && ht_low_bit_formats[format].top < 32;
}

INLINE int largest_crossed_code(ht_low_bit_format format)
{
    return (255 - ht_low_bit_formats[format].top) / 2;
}

INLINE u32v add_bytes(u32v a, u32v b)
{
    return (u32v)((u8v)a + (u8v)b);
}

/* The last takes plain dots, which keeps adders and multipliers equally busy. */
INLINE bool is_crossed_strip(int strip)
{
    return strip < STRIPS - 1;
}

INLINE u32v add_biased_products(u32v sums, const u32v codes[2], const u32v x[2], int strip)
{
    if (is_crossed_strip(strip))
        return add_products(sums, add_bytes(x[0], codes[1]), add_bytes(x[1], codes[0]), false);
    return add_products(add_products(sums, x[0], codes[0], false), codes[1], x[1], false);
}

/* They are what a slice of zeros gives. */
INLINE void find_own_terms(panel *p)
{
    const uint32_t rise = (uint32_t)largest_crossed_code(p->format);
    const u32v zeros[] = {splat_bits(rise * 0x01010101), splat_bits((rise + 128) * 0x01010101)};
    const int words = (p->columns + RUN - 1) / RUN * RUN_WORDS;
    for (int at = 0, group = 0; at < words; group++) {
        u32v sums[STRIPS] = {0};
        for (int end = (int)ht_min(at + p->group / 4, words); at < end; at += 2)
            UNROLLED_FOR (s, STRIPS)
                sums[s] = add_biased_products(sums[s], p->w[s].codes + at, zeros, s);
        UNROLLED_FOR (s, STRIPS)
            p->own_terms[group][s] = sums[s];
    }
}
