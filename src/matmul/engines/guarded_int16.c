/* Dots of int16 pairs, for linear and matmul under `math="fast"`. The operands are dithered, so the
 * variance of a sum's error follows from their sizes alone. The engine adds that up as each row's
 * noise, by which kernels/redo.h finds the sums that are too small to trust. */
#include "matmul/engines/guarded_runs.h"

enum {
    NR = PRODUCT_VECTORS * LANES,
    PITCH = sizeof(row_run) / sizeof(uint32_t),
    /* Steps between prefetches. The crossed tile leaves less time for other instructions. */
    STRETCH = HT_STEPS_PER_PREFETCH << SPARE_ADDERS
};
_Static_assert(!SPARE_ADDERS || (int)NR == (int)PANEL, "a panel's start is for one crossed tile");

INLINE void start_tile(tile *sums, const row_run *x, const u32v *start, tile_shape shape)
{
    uint32_t own_terms[HT_MR];
    UNROLLED_FOR (r, shape.rows)
        own_terms[r] = x[r].own_term;
    start_crossed_tile(sums, shape, own_terms, 0, start);
    UNROLLED_FOR (r, shape.rows)
        UNROLLED_FOR (i, shape.vectors)
            sums->ints[r][i] = (i32v)((u32v)sums->ints[r][i] - (uint32_t)x[r].dither_term);
}

INLINE void store_tile(float *to, const tile *sums, const row_run *x, const f32v *scales,
                       bool accumulates, tile_shape shape)
{
    UNROLLED_FOR (r, shape.rows) {
        f32v scale = splat(x[r].scale);
        UNROLLED_FOR (i, shape.vectors) {
            float *sum = to + r * PANEL + i * LANES;
            f32v value = tile_sum(sums, DOT_I16, r, i) * scales[i];
            store(sum, accumulates ? fmadd(value, scale, load(sum)) : value * scale);
        }
    }
}

INLINE void multiply_runs(ht_tiles *t, int64_t row, int64_t column, tile_shape shape)
{
    const row_run *x = (const row_run *)t->x + row;
    const panel_run *w = (const panel_run *)t->w.words;
    tile sums;
    start_tile(&sums, x, w->start + column / LANES, shape);
    int64_t ahead = shape.rows * (int64_t)sizeof *x; /* the next tile's rows */
    const int lines = (int)ht_ceil_div(ahead, HT_CACHE_LINE * (RUN_LENGTH / 2 / STRETCH));
    for (int64_t at = 0, end = steps_in_run(2 * t->pieces->steps); at < end;) {
        int64_t steps = ht_min(end - at, STRETCH);
        tile_operand a = {x->words + at, 1, PITCH}, b = {w->words + at * PANEL + column, PANEL, 0};
        ht_prefetch_some(&t->w_ahead);
        ht_prefetch_some(&t->x_ahead);
        UNROLLED_FOR (i, lines)
            ht_prefetch(x, ahead + i * HT_CACHE_LINE);
        ahead += (int64_t)lines * HT_CACHE_LINE;
        if (SPARE_ADDERS)
            multiply_crossed_tile(&sums, shape, a, b, steps);
        else
            multiply_tile(&sums, shape, a, b, steps);
        at += steps;
    }
    float *to = t->sums + row * PANEL + column;
    f32v scales[PRODUCT_VECTORS];
    UNROLLED_FOR (i, shape.vectors)
        scales[i] = load(w->scales + column + i * LANES);
    if (t->accumulates)
        store_tile(to, &sums, x, scales, true, shape);
    else
        store_tile(to, &sums, x, scales, false, shape);
}

/* Apart, as gcc allocates registers badly in a function of many loops. */
#define DEFINE_STRIP(vectors)                                                                      \
    APART void multiply_##vectors##_vectors(ht_tiles *t, ht_range rows, int64_t column)            \
    {                                                                                              \
        multiply_strip(t, rows, column, vectors);                                                  \
    }

INLINE void multiply_strip(ht_tiles *t, ht_range rows, int64_t column, int vectors)
{
    if (vectors > PRODUCT_VECTORS || !FAST_I16_DOT)
        return;
    /* The crossed tile's sums of operands need registers too. */
    const int height = SPARE_ADDERS && vectors == 4 ? 4 : HT_MR;
    int64_t row = rows.first;
    for (; rows.end - row >= height; row += height)
        multiply_runs(t, row, column, (tile_shape){DOT_I16, height, vectors});
    UNROLLED_FOR (i, 3)
        if (rows.end - row >= 3 - i) {
            multiply_runs(t, row, column, (tile_shape){DOT_I16, 3 - i, vectors});
            row += 3 - i;
        }
}
DEFINE_STRIP(1)
DEFINE_STRIP(2)
DEFINE_STRIP(3)
DEFINE_STRIP(4)

INLINE void add_outliers(ht_weight_format format, float *sums, const row_run *x, const panel_run *w)
{
    f32v totals[SPAN_VECTORS];
    load_floats(totals, sums, FULL_SPAN);
    for (int64_t n = 0; n < x->outlier_count; n++) {
        f32v weights[SPAN_VECTORS];
        load_values(format, weights, w->values.data, x->places[n]);
        UNROLLED_FOR (i, SPAN_VECTORS)
            totals[i] = fmadd(splat(x->outliers[n]), weights[i], totals[i]);
    }
    store_floats(sums, totals, FULL_SPAN);
}

static void add_outliers_and_noise(const ht_tiles *t, ht_range rows)
{
    const panel_run *w = (const panel_run *)t->w.words;
    const row_run *x = (const row_run *)t->x + rows.first;
    double *noise = t->noise, variance = w->variance, squares = w->squares;
    for (int64_t row = rows.first; row < rows.end; row++, x++) {
        noise[row] += x->variance * squares + x->squares * variance;
        if (x->outlier_count) {
            WITH_PLAIN_FORMAT(w->values.format, add_outliers, t->sums + row * PANEL, x, w)
        }
    }
}

static int64_t multiply(ht_tiles *t)
{
    static void (*const by_vectors[])(ht_tiles *, ht_range, int64_t) = {
        multiply_1_vectors, multiply_2_vectors, multiply_3_vectors, multiply_4_vectors};
    if (!t->accumulates)
        memset(t->noise, 0, (size_t)t->rows * sizeof *t->noise);
    for (int64_t row = 0; row < t->rows; row += HT_TALL_MR) {
        ht_range rows = ht_range_from(row, HT_TALL_MR, t->rows);
        ht_prefetch_results(t, row, HT_TALL_MR);
        for (int64_t column = 0; column < t->columns; column += NR)
            by_vectors[(ht_min(t->columns - column, NR) - 1) / LANES](t, rows, column);
        add_outliers_and_noise(t, rows);
    }
    return 0;
}

const ht_engine HT_DOT_HERE(ht_guarded_engine) = {.route = "gemm int16",
                                                  .words = HT_I16_PAIRS,
                                                  .is_fast = FAST_I16_DOT,
                                                  .is_guarded = true,
                                                  .is_crossed = SPARE_ADDERS,
                                                  .nr = NR,
                                                  .panel_width = PANEL,
                                                  .kc = RUN_LENGTH,
                                                  .short_kc = RUN_LENGTH,
                                                  .long_kc = RUN_LENGTH,
                                                  .row_bytes = sizeof(row_run),
                                                  .panel_bytes = sizeof(panel_run),
                                                  .pack_x = pack_x,
                                                  .pack_w = pack_w,
                                                  .multiply = multiply};
