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
    /* The scale of a short group follows its largest weight, so codes are of much the same size in
     * each, and one run stands for a part. Their mean square is usually a fifth of the worst, and
     * is taken to be at least an eighth. A run that is all but empty stands for nothing, and then
     * the part is measured in full. */
    SAMPLED,
    IN_FULL
} measure_kind;

INLINE f32v offset_of(const group_terms *terms, bool has_mins)
{
    return has_mins ? terms->min : terms->zero * terms->scale;
}

/* For `count` columns whose codes have these mean squares. With offsets it takes a^2 + 3b^2 for
 * (a + b)^2, which is never more than a third larger. */
INLINE void add_energies(f32v *of_group, f32v *of_strips, const group_terms *first,
                         const f32v *means, float count, int strips, bool has_offsets,
                         bool has_mins)
{
    f32v sum;
    UNROLLED_FOR (s, strips) {
        const group_terms *terms = in_strip(first, s);
        f32v scale = in_register(terms->scale), energy = means[s] * scale * scale;
        if (has_offsets)
            energy = fmadd(offset_of(terms, has_mins) * 3, offset_of(terms, has_mins), energy);
        of_strips[s] += energy;
        sum = s ? sum + energy : energy;
    }
    *of_group = fmadd(sum, splat(count), *of_group);
}

INLINE void measure_panel_as(f32v *restrict groups, float *restrict columns, const panel *p,
                             size_t part, measure_kind kind, int strips, bool has_offsets,
                             bool has_mins)
{
    const int centre = centre_of(p->format), shift = p->group_shift;
    const size_t runs = ((size_t)p->columns + RUN - 1) / RUN;
    f32v totals[STRIPS], means[STRIPS];
    UNROLLED_FOR (s, strips) {
        totals[s] = load(columns + s * LANES);
        means[s] = splat((float)(centre * centre));
    }
    const u32v *sample =
        p->w->codes + (part % (HT_PART / RUN) < runs ? part % (HT_PART / RUN) * RUN_WORDS : 0);
    if (kind == SAMPLED) {
        f32v worst = means[0], least = worst;
        UNROLLED_FOR (s, strips) {
            f32v mean = mean_square(in_strip(sample, s), centre);
            least = min(least, mean);
            means[s] = max(mean, worst * 0.125F);
        }
        kind = any(less(least, worst * 0x1p-8F)) ? IN_FULL : SAMPLED;
    }
    if (kind == IN_FULL) {
        const int step = (int)ht_min(p->group, RUN);
        for (size_t at = 0; at < runs * RUN; at += (size_t)step) {
            UNROLLED_FOR (s, strips)
                means[s] = mean_square(p->w[s].codes + at / RUN * RUN_WORDS, centre);
            add_energies(&groups[at >> shift], totals, &p->w->terms[at >> shift], means,
                         (float)step, strips, has_offsets, has_mins);
        }
    } else {
        const float count = (float)p->group;
        const group_terms *terms = p->w->terms, *last = terms + ((p->columns - 1) >> shift);
        for (; terms <= last; terms++)
            add_energies(groups++, totals, terms, means, count, strips, has_offsets, has_mins);
    }
    UNROLLED_FOR (s, strips)
        store(columns + s * LANES, totals[s]);
}

/* Each column's, as if each code were the furthest from the centre. */
INLINE void measure_at_worst(float *columns, const panel *p, int strips)
{
    const float centre = (float)centre_of(p->format);
    const int groups = ((p->columns - 1) >> p->group_shift) + 1;
    UNROLLED_FOR (s, strips) {
        const group_terms *terms = p->w[s].terms;
        f32v scales = {0}, offsets = {0};
        for (int i = 0; i < groups; i++)
            scales = fmadd(terms[i].scale, terms[i].scale, scales);
        for (int i = 0; (p->has_mins || p->has_zeros) && i < groups; i++)
            offsets = fmadd(offset_of(&terms[i], p->has_mins), offset_of(&terms[i], p->has_mins),
                            offsets);
        store(columns + s * LANES, fmadd(scales, splat(centre * centre),
                                         fmadd(offsets, splat(3), load(columns + s * LANES))));
    }
}

INLINE void measure_strips(ht_energies *to, int64_t row, int64_t column, const panel *p,
                           measure_kind kind, int strips)
{
    float *columns = to->columns + row;
    if (!to->groups) {
        measure_at_worst(columns, p, strips);
        return;
    }
    f32v *groups = (f32v *)to->groups + (column >> p->group_shift);
    size_t part = (size_t)column / HT_PART;
    if (p->has_mins)
        measure_panel_as(groups, columns, p, part, kind, strips, true, true);
    else if (p->has_zeros)
        measure_panel_as(groups, columns, p, part, kind, strips, true, false);
    else
        measure_panel_as(groups, columns, p, part, kind, strips, false, false);
}

APART void measure_panel(ht_energies *to, int64_t row, int64_t column, const panel *p,
                         measure_kind kind)
{
    if (p->strips == STRIPS)
        measure_strips(to, row, column, p, kind, STRIPS);
    else
        measure_strips(to, row, column, p, kind, THIN_STRIPS);
}
