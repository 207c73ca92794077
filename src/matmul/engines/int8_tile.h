/* Part of int8.c: register tiles of slices by decoded strips, for many rows. */
#include "vector/span.h"

enum {
    STRIPS = 4,
    TILE_SLICES = TILE_VECTORS > 2 ? 6 : 2 /* for 32 registers, or 16 */
};

typedef struct {
    float *sums;
    const strip_part *w; /* STRIPS of them */
    const ht_sliced_part *x;
    int words, group_words;
    bool has_zeros, has_mins;
} tile_job;

#define EACH_SUM(r, s)                                                                             \
    UNROLLED_FOR (r, rows)                                                                         \
        UNROLLED_FOR (s, STRIPS)

INLINE void multiply_tile(const tile_job *j, int64_t first, int rows, bool is_short)
{
    const ht_int8_slice *x = j->x->slices + first;
    f32v totals[TILE_SLICES][STRIPS];
    EACH_SUM(r, s) totals[r][s] = splat(0);
    for (int at = 0, group = 0; at < j->words; group++) {
        const int term = at / (HT_FINEST_GROUP / 4),
                  end = (int)ht_min(at + j->group_words, j->words);
        u32v sums[TILE_SLICES][STRIPS];
        EACH_SUM(r, s) sums[r][s] = splat_bits(x[r].groups[group].start);
        do {
            UNROLLED_FOR (i, HT_FINEST_GROUP / 4) {
                u32v codes[STRIPS];
                UNROLLED_FOR (s, STRIPS)
                    codes[s] = (u32v)in_register((f32v)j->w[s].codes[at + i]);
                EACH_SUM(r, s)
                sums[r][s] =
                    add_products(sums[r][s], codes[s], splat_bits(x[r].words[at + i]), is_short);
            }
            at += HT_FINEST_GROUP / 4;
        } while (at < end);
        f32v values[TILE_SLICES][STRIPS];
        EACH_SUM(r, s) values[r][s] = sums_as_floats(sums[r][s], is_short);
        if (j->has_zeros)
            EACH_SUM(r, s)
        values[r][s] = take_zero(values[r][s], &j->w[s].terms[term], &x[r].groups[group]);
        EACH_SUM(r, s)
        values[r][s] =
            add_scaled(totals[r][s], values[r][s], &j->w[s].terms[term], &x[r].groups[group]);
        if (j->has_mins)
            EACH_SUM(r, s)
        values[r][s] = take_min(values[r][s], &j->w[s].terms[term], &x[r].groups[group]);
        EACH_SUM(r, s) totals[r][s] = values[r][s];
    }
    EACH_SUM(r, s)
    {
        float *sums = j->sums + j->x->rows[first + r] * HT_GUARDED_COLUMNS + s * LANES;
        store(sums, load(sums) + totals[r][s]);
    }
}

INLINE void multiply_tiles_as(const tile_job *job, ht_prefetcher *ahead, bool is_short)
{
    const tile_job j = *job;
    int64_t first = 0, count = j.x->slice_count;
    for (; first + TILE_SLICES <= count; first += TILE_SLICES) {
        ht_prefetch_some(ahead);
        multiply_tile(&j, first, TILE_SLICES, is_short);
    }
    for (; TILE_SLICES > 2 && first + 2 <= count; first += 2)
        multiply_tile(&j, first, 2, is_short);
    if (first < count)
        multiply_tile(&j, first, 1, is_short);
}

APART void multiply_tiles(const tile_job *j, ht_prefetcher *ahead, ht_low_bit_format format)
{
    if (has_short_sums(format))
        multiply_tiles_as(j, ahead, true);
    else
        multiply_tiles_as(j, ahead, false);
}
