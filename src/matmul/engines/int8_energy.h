/* Part of int8.c: the sums of the squares of a panel's weights, for the guard. */
#pragma once

#include "matmul/engines/int8_group.h"

/* The sum of (code - centre)^2, from that of code * (code - 2 * centre). A whole byte's is taken
 * from its top seven bits, so that the second factor fits. */
INLINE f32v sum_squares(const u32v *codes, int words, int centre, bool is_byte)
{
    const bool is_short = has_short_sums(HT_INT4) && !is_byte;
    centre >>= is_byte;
    u32v sums = {0}, twice = splat_bits((uint32_t)centre * 0x02020202);
    for (int at = 0; at < words; at += HT_FINEST_GROUP / 4)
        UNROLLED_FOR (i, HT_FINEST_GROUP / 4) {
            u32v some = is_byte ? codes[at + i] >> 1 & 0x7F7F7F7F : codes[at + i];
            sums = add_products(sums, some, (u32v)((u8v)some - (u8v)twice), is_short);
        }
    i32v wide = is_short ? dot_i16(splat_int(0), sums, splat_bits(0x00010001)) : (i32v)sums;
    wide += 4 * words * centre * centre;
    return to_float(is_byte ? wide * 4 + 4 * words : wide);
}

typedef enum {
    AT_WORST, /* as if each code were the furthest from the centre */
    OF_NARROW_CODES,
    OF_BYTES
} measure_kind;

INLINE void measure_panel_as(f32v *groups, float *columns, const panel *p, measure_kind kind)
{
    const int centre = centre_of(p->format), words = (p->columns + RUN - 1) / RUN * RUN_WORDS;
    const bool has_zeros = p->has_zeros, has_mins = p->has_mins;
    f32v totals[STRIPS] = {0};
    for (int at = 0, group = 0; at < words; at += p->group / 4, group++) {
        const int count = (int)ht_min(p->group / 4, words - at);
        f32v sum = groups[group], codes = splat(4.0F * (float)count);
        UNROLLED_FOR (s, STRIPS) {
            const group_terms *terms = &p->w[s].terms[group];
            f32v energy = kind == AT_WORST
                              ? codes * (float)(centre * centre)
                              : sum_squares(p->w[s].codes + at, count, centre, kind == OF_BYTES);
            energy *= terms->scale * terms->scale;
            if (has_zeros || has_mins) {
                f32v offset = has_mins ? terms->min : terms->zero * terms->scale;
                energy = fmadd(offset * offset, codes, energy);
            }
            sum += energy;
            if (kind != AT_WORST)
                totals[s] += energy;
        }
        groups[group] = sum;
    }
    UNROLLED_FOR (s, STRIPS)
        if (kind != AT_WORST)
            store(columns + s * LANES, load(columns + s * LANES) + totals[s]);
}

/* Where weights have offsets it leaves out the cross term, which at most doubles the sum. */
APART void measure_panel(f32v *groups, float *columns, const panel *p, bool reads_codes)
{
    if (!reads_codes)
        measure_panel_as(groups, columns, p, AT_WORST);
    else if (centre_of(p->format) == 128)
        measure_panel_as(groups, columns, p, OF_BYTES);
    else
        measure_panel_as(groups, columns, p, OF_NARROW_CODES);
}
