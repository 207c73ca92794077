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
    SAMPLED,
    IN_FULL
} measure_kind;

/* The scale of a short group follows its largest weight, so its codes are of much the same size in
 * each group, and one group stands for the part. Their mean square is usually a fifth of the worst,
 * and is taken to be at least an eighth. */
INLINE f32v sample_squares(const panel *p, int strip, int64_t part, bool is_byte)
{
    const int centre = centre_of(p->format), words = p->group / 4;
    const int group = (int)(part + strip) & (HT_PART / RUN - 1);
    const u32v *codes = p->w[strip].codes + (group * p->group < p->columns ? group * words : 0);
    return max(sum_squares(codes, words, centre, is_byte),
               splat((float)(p->group * centre * centre) / 8));
}

INLINE void measure_panel_as(f32v *groups, float *columns, const panel *p, int64_t part,
                             measure_kind kind, bool has_offsets)
{
    const int centre = centre_of(p->format), words = (p->columns + RUN - 1) / RUN * RUN_WORDS;
    const int group_words = p->group / 4;
    const bool has_mins = p->has_mins;
    f32v totals[STRIPS] = {0}, squares[STRIPS];
    UNROLLED_FOR (s, STRIPS)
        squares[s] = kind != SAMPLED ? splat((float)(p->group * centre * centre))
                     : centre == 128 ? sample_squares(p, s, part, true)
                                     : sample_squares(p, s, part, false);
    const group_terms *terms = p->w[0].terms;
    const f32v count = splat((float)p->group);
    for (int at = 0; at < words; at += group_words, groups++, terms++) {
        f32v energies[STRIPS];
        UNROLLED_FOR (s, STRIPS) {
            const group_terms *own = (const group_terms *)((const char *)terms + s * sizeof *p->w);
            const int length = (int)ht_min(group_words, words - at);
            if (kind == IN_FULL)
                squares[s] = centre == 128 ? sum_squares(p->w[s].codes + at, length, centre, true)
                                           : sum_squares(p->w[s].codes + at, length, centre, false);
            energies[s] = squares[s] * own->scale * own->scale;
            if (has_offsets) {
                f32v offset = has_mins ? own->min : own->zero * own->scale;
                energies[s] = fmadd(offset * offset, count, energies[s]);
            }
            totals[s] += energies[s];
        }
        *groups += (energies[0] + energies[1]) + (energies[2] + energies[3]);
    }
    UNROLLED_FOR (s, STRIPS)
        if (kind != AT_WORST)
            store(columns + s * LANES, load(columns + s * LANES) + totals[s]);
}

/* Where weights have offsets it leaves out the cross term, which at most doubles the sum. */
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
