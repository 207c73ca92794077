/* Part of int8.c: register tiles of the other slices by a panel's decoded strips. */
#pragma once

#include "matmul/engines/int8_group.h"

enum {
    HAS_32_REGISTERS = TILE_VECTORS > 2,
    TALL_SLICES = HAS_32_REGISTERS ? 6 : 4,
    TALL_STRIPS = HAS_32_REGISTERS ? STRIPS : STRIPS / 2
};

/* The constants of a loop. */
typedef struct {
    int words; /* of a group; 0 for the panel's, which is longer than a run */
    bool is_short, has_zeros, has_mins;
} tile_kind;

#define EACH_SUM(r, s)                                                                             \
    UNROLLED_FOR (r, slices)                                                                       \
        UNROLLED_FOR (s, strips)

INLINE void multiply_tile(const panel *p, const ht_int8_slice *x, int slices, int first, int strips,
                          tile_kind kind)
{
    const strip_part *w = p->w + first;
    const int64_t words = (p->columns + RUN - 1) / RUN * RUN_WORDS;
    const int unrolled = kind.words ? kind.words : RUN_WORDS;
    f32v totals[TALL_SLICES][STRIPS];
    EACH_SUM(r, s) totals[r][s] = splat(0);
    for (int64_t at = 0, group = 0; at < words; group++) {
        const int64_t end = ht_min(at + p->group / 4, words);
        u32v sums[TALL_SLICES][STRIPS];
        EACH_SUM(r, s) sums[r][s] = splat_bits(x[r].groups[group].start);
        do {
            UNROLLED_FOR (i, unrolled) {
                u32v codes[STRIPS];
                UNROLLED_FOR (s, strips)
                    codes[s] = (u32v)in_register((f32v)w[s].codes[at + i]);
                EACH_SUM(r, s)
                sums[r][s] = add_products(sums[r][s], codes[s], splat_bits(x[r].words[at + i]),
                                          kind.is_short);
            }
            at += unrolled;
        } while (!kind.words && at < end);
        EACH_SUM(r, s)
        totals[r][s] = add_group(totals[r][s], sums[r][s], &w[s].terms[group], &x[r].groups[group],
                                 kind.has_zeros, kind.has_mins, kind.is_short);
    }
    EACH_SUM(r, s) add_total(p->sums + (first + s) * LANES, totals[r][s], &x[r]);
}

INLINE void multiply_tiles_as(const panel *p, tile_kind kind)
{
    const ht_int8_slice *x = p->x->slices + 1, *end = p->x->slices + p->x->slice_count;
    for (; end - x >= TALL_SLICES; x += TALL_SLICES)
        for (int first = 0; first < STRIPS; first += TALL_STRIPS)
            multiply_tile(p, x, TALL_SLICES, first, TALL_STRIPS, kind);
    for (; end - x >= 2; x += 2)
        multiply_tile(p, x, 2, 0, STRIPS, kind);
    if (x < end)
        multiply_tile(p, x, 1, 0, STRIPS, kind);
}

/* Only formats with groups of a run and narrow codes have mins. */
INLINE void multiply_tiles_by_terms(const panel *p, int words, bool is_short)
{
    bool has_mins = words == RUN_WORDS && is_short == has_short_sums(HT_Q4_K) && p->has_mins;
    if (has_mins && p->has_zeros)
        multiply_tiles_as(p, (tile_kind){words, is_short, true, true});
    else if (has_mins)
        multiply_tiles_as(p, (tile_kind){words, is_short, false, true});
    else if (p->has_zeros)
        multiply_tiles_as(p, (tile_kind){words, is_short, true, false});
    else
        multiply_tiles_as(p, (tile_kind){words, is_short, false, false});
}

INLINE void multiply_tiles_by_group(const panel *p, bool is_short)
{
    if (p->group < RUN)
        multiply_tiles_by_terms(p, HT_FINEST_GROUP / 4, is_short);
    else if (p->group == RUN || LONGEST_GROUP == RUN)
        multiply_tiles_by_terms(p, RUN_WORDS, is_short);
    else
        multiply_tiles_by_terms(p, 0, is_short);
}

APART void multiply_tiles(const panel *p)
{
    if (has_short_sums(p->format))
        multiply_tiles_by_group(p, true);
    else
        multiply_tiles_by_group(p, false);
}
