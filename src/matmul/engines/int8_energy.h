/* Part of int8.c: the sums of the squares of a panel's weights, for the guard. */
#pragma once

#include "matmul/engines/int8_group.h"

/* A run's mean of (code - centre)^2, from the sum of code * (code - 2 * centre). A whole byte's is
 * taken from its top seven bits, so that the second factor fits. */
INLINE f32v mean_square_as(const u32v *codes, int centre, bool is_byte)
{
    const bool is_short = has_short_sums(HT_INT4) && !is_byte;
    centre >>= is_byte;
    u32v sums = {0}, twice = splat_bits((uint32_t)centre * 0x02020202);
    UNROLLED_FOR (i, RUN_WORDS) {
        u32v some = is_byte ? codes[i] >> 1 & 0x7F7F7F7F : codes[i];
        sums = add_products(sums, some, (u32v)((u8v)some - (u8v)twice), is_short);
    }
    i32v wide = is_short ? dot_i16(splat_int(0), sums, splat_bits(0x00010001)) : (i32v)sums;
    return fmadd(to_float(wide), splat((is_byte ? 4.0F : 1.0F) / RUN),
                 splat((float)(is_byte ? 4 * centre * centre + 1 : centre * centre)));
}

INLINE f32v mean_square(const u32v *codes, int centre)
{
    return centre == 128 ? mean_square_as(codes, 128, true) : mean_square_as(codes, centre, false);
}

typedef enum {
    AT_WORST, /* as if each code were the furthest from the centre */
    /* The scale of a short group follows its largest weight, so codes are of much the same size in
     * each, and one run stands for a part. Their mean square is usually a fifth of the worst, and
     * is taken to be at least an eighth. */
    SAMPLED,
    IN_FULL
} measure_kind;

INLINE void measure_panel_as(f32v *groups, float *columns, const panel *p, int64_t part,
                             measure_kind kind, bool has_offsets)
{
    const int centre = centre_of(p->format), runs = (p->columns + RUN - 1) / RUN;
    const int shift = p->group_shift, step = (int)ht_min(p->group, kind == IN_FULL ? RUN : HT_PART);
    const bool has_mins = p->has_mins;
    f32v totals[STRIPS] = {0}, means[STRIPS];
    UNROLLED_FOR (s, STRIPS) {
        int run = (int)(part + s) % (HT_PART / RUN);
        means[s] = splat((float)(centre * centre));
        if (kind == SAMPLED)
            means[s] = max(mean_square(p->w[s].codes + (run < runs ? run : 0) * RUN_WORDS, centre),
                           means[s] * 0.125F);
    }
    for (int at = 0; at < runs * RUN; at += step) {
        const group_terms *first = &p->w[0].terms[at >> shift];
        f32v sum;
        UNROLLED_FOR (s, STRIPS) {
            const group_terms *terms =
                (const group_terms *)((const char *)first + s * sizeof *p->w);
            if (kind == IN_FULL)
                means[s] = mean_square(p->w[s].codes + at / RUN * RUN_WORDS, centre);
            f32v energy = means[s] * terms->scale * terms->scale;
            if (has_offsets) {
                f32v offset = has_mins ? terms->min : terms->zero * terms->scale;
                energy = fmadd(offset * 3, offset, energy);
            }
            totals[s] += energy;
            sum = s ? sum + energy : energy;
        }
        groups[at >> shift] = fmadd(sum, splat((float)step), groups[at >> shift]);
    }
    UNROLLED_FOR (s, STRIPS)
        if (kind != AT_WORST)
            store(columns + s * LANES, load(columns + s * LANES) + totals[s]);
}

/* With offsets it takes a^2 + 3b^2 for (a + b)^2, which is never more than a third larger. */
APART void measure_panel(ht_energies *to, int64_t row, int64_t column, const panel *p,
                         measure_kind kind)
{
    f32v *groups = (f32v *)to->groups + (column >> p->group_shift);
    UNROLLED_FOR (each, IN_FULL + 1)
        UNROLLED_FOR (has_offsets, 2)
            if (each == (int)kind && has_offsets == (p->has_zeros || p->has_mins))
                measure_panel_as(groups, to->columns + row, p, column / HT_PART, (measure_kind)each,
                                 has_offsets);
}
