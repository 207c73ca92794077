/* Part of int8.c: register tiles of the later slices by a panel's decoded strips. */
#pragma once

#include "matmul/engines/int8_crossed.h"
#include "matmul/engines/int8_outliers.h"

enum {
    HAS_32_REGISTERS = TILE_VECTORS > 2,
    TALL_SLICES = 4,
    TALL_STRIPS = HAS_32_REGISTERS ? STRIPS : STRIPS / 2
};

_Static_assert(!SPARE_ADDERS || (int)TALL_STRIPS == (int)STRIPS, "a crossed tile is a panel wide");

/* The constants of a loop. */
typedef struct {
    int words; /* of a group; 0 for the panel's, which is longer than a run */
    bool is_short, is_crossed, has_zeros, has_mins;
} tile_kind;

#define EACH_SUM(r, s)                                                                             \
    UNROLLED_FOR (r, slices)                                                                       \
        UNROLLED_FOR (s, strips)

typedef u32v tile_sums[TALL_SLICES][STRIPS];

/* One word, or two crossed ones. */
INLINE void add_step(tile_sums sums, const strip_part *w, const ht_int8_slice *x, int64_t at,
                     int slices, int strips, tile_kind kind)
{
    const int words = 1 + kind.is_crossed;
    u32v codes[STRIPS][2];
    UNROLLED_FOR (s, strips)
        UNROLLED_FOR (i, words)
            codes[s][i] = (u32v)in_register((f32v)w[s].codes[at + i]);
    UNROLLED_FOR (r, slices) {
        u32v some[2];
        UNROLLED_FOR (i, words)
            some[i] = splat_bits(x[r].words[at + i]);
        UNROLLED_FOR (s, strips)
            sums[r][s] = kind.is_crossed
                             ? add_biased_products(sums[r][s], codes[s], some, s)
                             : add_products(sums[r][s], codes[s][0], some[0], kind.is_short);
    }
}

INLINE void multiply_tile(const panel *p, const ht_int8_slice *x, int slices, int first, int strips,
                          tile_kind kind)
{
    const strip_part *w = p->w + first;
    const int64_t words = (p->columns + RUN - 1) / RUN * RUN_WORDS;
    const int unrolled = kind.is_crossed ? 2 : kind.words ? kind.words : RUN_WORDS;
    f32v totals[TALL_SLICES][STRIPS];
    EACH_SUM (r, s)
        totals[r][s] = splat(0);
    for (int64_t at = 0, group = 0; at < words; group++) {
        const int64_t end = ht_min(at + p->group / 4, words);
        tile_sums sums;
        EACH_SUM (r, s)
            sums[r][s] = (kind.is_crossed && is_crossed_strip(s) ? x[r].crossed_starts[group]
                                                                 : x[r].starts[group]) -
                         (kind.is_crossed ? p->own_terms[group][s] : splat_bits(0));
        do {
            UNROLLED_FOR (i, unrolled >> kind.is_crossed)
                add_step(sums, w, x, at + (i << kind.is_crossed), slices, strips, kind);
            at += unrolled;
        } while (unrolled != kind.words && at < end);
        EACH_SUM (r, s)
            totals[r][s] = add_group(totals[r][s], sums[r][s], &w[s].terms[group], &x[r], group,
                                     kind.has_zeros, kind.has_mins, kind.is_short);
    }
    EACH_SUM (r, s)
        add_total(p->sums + (first + s) * LANES, totals[r][s], &x[r]);
}

INLINE void multiply_thin_tiles(const panel *p, tile_kind kind)
{
    const ht_int8_slice *x = p->x->slices + FIRST_SLICES, *end = p->x->slices + p->x->slice_count;
    for (; end - x >= TALL_SLICES; x += TALL_SLICES)
        multiply_tile(p, x, TALL_SLICES, 0, THIN_STRIPS, kind);
    UNROLLED_FOR (i, TALL_SLICES - 1)
        if (end - x == i + 1)
            multiply_tile(p, x, i + 1, 0, THIN_STRIPS, kind);
}

/* Outliers are added while their rows' sums are in the first cache. */
INLINE void multiply_wide_tiles(panel *p, tile_kind kind)
{
    const ht_int8_slice *x = p->x->slices + FIRST_SLICES, *end = p->x->slices + p->x->slice_count;
    for (; end - x >= TALL_SLICES; x += TALL_SLICES) {
        for (int first = 0; first < STRIPS; first += TALL_STRIPS)
            multiply_tile(p, x, TALL_SLICES, first, TALL_STRIPS, kind);
        add_outliers(p, x[TALL_SLICES - 1].row);
    }
    for (; end - x >= 2; x += 2)
        multiply_tile(p, x, 2, 0, STRIPS, kind);
    if (x < end)
        multiply_tile(p, x, 1, 0, STRIPS, kind);
}

INLINE void multiply_tiles_as(panel *p, tile_kind kind)
{
    if (kind.is_crossed || p->strips == STRIPS)
        multiply_wide_tiles(p, kind);
    else
        multiply_thin_tiles(p, kind);
}

/* Only formats with groups of a run and narrow codes have mins, and zeros too only for exact
 * slices. */
INLINE void multiply_tiles_by_terms(panel *p, int words, bool is_short, bool is_crossed)
{
    bool has_mins = words == RUN_WORDS && is_short == has_short_sums(HT_Q4_K) && p->has_mins;
    if (has_mins && !is_crossed && p->has_zeros)
        multiply_tiles_as(p, (tile_kind){words, is_short, is_crossed, true, true});
    else if (has_mins)
        multiply_tiles_as(p, (tile_kind){words, is_short, is_crossed, false, true});
    else if (p->has_zeros)
        multiply_tiles_as(p, (tile_kind){words, is_short, is_crossed, true, false});
    else
        multiply_tiles_as(p, (tile_kind){words, is_short, is_crossed, false, false});
}

INLINE void multiply_tiles_by_group(panel *p, bool is_short, bool is_crossed)
{
    if (p->group < RUN)
        multiply_tiles_by_terms(p, HT_FINEST_GROUP / 4, is_short, is_crossed);
    else if (p->group == RUN || !HAS_LONG_GROUPS)
        multiply_tiles_by_terms(p, RUN_WORDS, is_short, is_crossed);
    else
        multiply_tiles_by_terms(p, 0, is_short, is_crossed);
}

APART void multiply_tiles(panel *p)
{
    if (SPARE_ADDERS && p->is_crossed) {
        find_own_terms(p);
        multiply_tiles_by_group(p, false, true);
    } else if (has_short_sums(p->format)) {
        multiply_tiles_by_group(p, true, false);
    } else {
        multiply_tiles_by_group(p, false, false);
    }
}
