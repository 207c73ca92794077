/* Part of int8.c: x's outliers, in f32, times their columns of a panel's decoded strips. */
#pragma once

#include "matmul/engines/int8_group.h"

/* One column of a strip. A code is put in the last bits of 2^23, to save converting it. */
INLINE f32v column_of(const strip_part *w, size_t place, int shift, f32v centre, bool has_zeros,
                      bool has_mins)
{
    const group_terms *terms = &w->terms[place >> shift];
    u32v codes = w->codes[place / 4] >> (u32v)in_register((f32v)splat_bits(place % 4 * 8));
    f32v weights = (f32v)((codes & 0xFF) | (u32v)splat(0x1p23F)) - centre;
    if (has_zeros)
        weights -= terms->zero;
    return has_mins ? fmadd(weights, terms->scale, -terms->min) : weights * terms->scale;
}

INLINE void add_outliers_as(panel *p, int32_t end_row, int strips, bool has_zeros, bool has_mins)
{
    const f32v centre = splat(0x1p23F + (float)centre_of(p->format));
    const int shift = p->group_shift;
    float *first = p->sums;
    const ht_outlier *o = p->next_outlier, *end = p->x->outliers + p->x->outlier_count;
    while (o < end && o->row < end_row) {
        const int row = o->row;
        float *sums = first + row * HT_GUARDED_COLUMNS;
        f32v totals[STRIPS];
        UNROLLED_FOR (s, strips)
            totals[s] = load(sums + s * LANES);
        do {
            UNROLLED_FOR (s, strips)
                totals[s] = fmadd(column_of(&p->w[s], o->place, shift, centre, has_zeros, has_mins),
                                  splat(o->value), totals[s]);
        } while (++o < end && o->row == row);
        UNROLLED_FOR (s, strips)
            store(sums + s * LANES, totals[s]);
    }
    p->next_outlier = o;
}

INLINE void add_outliers_by_terms(panel *p, int32_t end_row, int strips)
{
    if (p->has_zeros || p->has_mins)
        add_outliers_as(p, end_row, strips, p->has_zeros, p->has_mins);
    else
        add_outliers_as(p, end_row, strips, false, false);
}

/* Those that are left, in the rows before `end_row`. */
APART void add_outliers(panel *p, int32_t end_row)
{
    if (p->strips == STRIPS)
        add_outliers_by_terms(p, end_row, STRIPS);
    else
        add_outliers_by_terms(p, end_row, THIN_STRIPS);
}
