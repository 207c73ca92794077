/* The inner loops of product.c: some steps of some rows times a few vectors of a panel's columns.
 */
#ifndef HT_KERNELS_VECTOR_STRIPS_H
#define HT_KERNELS_VECTOR_STRIPS_H

#include "kernels/product.h"
#include "kernels/vector/fetcher.h"
#include "kernels/vector/tile.h"
#include "kernels/vector/weights.h"

enum {
    PANEL = SPAN_ELEMENTS,
    STRIP_COLUMNS = STRIP_VECTORS * LANES,
    TALL_ROWS = 2 * HT_STRIP_ROWS, /* of a tile of one vector, which needs them to hide latency */
    STEPS_PER_FETCH = 8
};

typedef struct {
    float *sums;
    const uint32_t *x, *w;
    int64_t rows, x_pitch, first_step, steps;
    ht_runs runs;                     /* of x's rows, if they have any */
    ht_range runs_taken;              /* by these steps */
    const float *x_scales, *w_scales; /* for pairs, or NULL */
    bool accumulate;
    fetcher ahead;
} strips;

INLINE void store_tile(const strips *s, int64_t row, const tile *sums, tile_shape shape)
{
    float *to = s->sums + row * PANEL;
    f32v values[TALL_ROWS][STRIP_VECTORS];
    UNROLLED_FOR (r, shape.rows)
        UNROLLED_FOR (i, shape.vectors)
            values[r][i] = tile_sum(sums, shape.kind, r, i);
    if (shape.kind != DOT_F32 && s->w_scales) {
        UNROLLED_FOR (r, shape.rows)
            UNROLLED_FOR (i, shape.vectors)
                values[r][i] *= load(s->w_scales + i * LANES);
    }
    if (shape.kind != DOT_F32 && s->x_scales) {
        UNROLLED_FOR (r, shape.rows)
            UNROLLED_FOR (i, shape.vectors)
                values[r][i] *= s->x_scales[row + r];
    }
    if (s->accumulate) {
        UNROLLED_FOR (r, shape.rows)
            UNROLLED_FOR (i, shape.vectors)
                values[r][i] += load(to + r * PANEL + i * LANES);
    }
    UNROLLED_FOR (r, shape.rows)
        UNROLLED_FOR (i, shape.vectors)
            store(to + r * PANEL + i * LANES, values[r][i]);
}

INLINE void add_steps(tile *sums, strips *s, tile_operand x, const int64_t *starts,
                      const uint32_t *w, int64_t count, tile_shape shape)
{
    for (int64_t steps; count > 0; count -= steps, w += steps * PANEL) {
        steps = s->ahead.pace ? ht_min(count, STEPS_PER_FETCH) : count;
        fetch_some(&s->ahead);
        multiply_uneven_tile(sums, shape, x, starts, (tile_operand){w, PANEL, 0}, steps);
        x.words = (const uint32_t *)x.words + steps;
    }
}

INLINE ht_range runs_of_strip(const strips *s, int64_t row, int rows)
{
    const ht_range *used = s->runs.used;
    if (!used)
        return s->runs_taken;
    ht_range all = used[row];
    for (int r = 1; r < rows; r++)
        all =
            (ht_range){ht_min(all.first, used[row + r].first), ht_max(all.end, used[row + r].end)};
    return (ht_range){ht_max(all.first, s->runs_taken.first), ht_min(all.end, s->runs_taken.end)};
}

INLINE void add_runs(tile *sums, strips *s, int64_t row, tile_shape shape)
{
    int64_t starts[TALL_ROWS], length = s->runs.bytes >> 2, end = s->first_step + s->steps;
    UNROLLED_FOR (r, shape.rows)
        starts[r] = s->runs.row_starts[row + r] >> 2;
    for (ht_range runs = runs_of_strip(s, row, shape.rows); runs.first < runs.end; runs.first++) {
        int64_t start = runs.first * length, step = ht_max(start, s->first_step);
        tile_operand x = {s->x + (s->runs.run_starts[runs.first] >> 2) + (step - start), 1, 0};
        add_steps(sums, s, x, starts, s->w + (step - s->first_step) * PANEL,
                  ht_min(start + length, end) - step, shape);
    }
    /* A run of zeros would have made an underflow's -0 positive. */
    UNROLLED_FOR (r, shape.rows)
        UNROLLED_FOR (i, shape.vectors)
            sums->floats[r][i] += 0.0F;
}

INLINE void multiply_strip(strips *s, int64_t row, tile_shape shape, bool has_runs)
{
    tile sums;
    clear_tile(&sums, shape);
    if (has_runs)
        add_runs(&sums, s, row, shape);
    else
        add_steps(&sums, s, (tile_operand){s->x + row * s->x_pitch + s->first_step, 1, s->x_pitch},
                  NULL, s->w, s->steps, shape);
    store_tile(s, row, &sums, shape);
}

/* Whether a strip of `height` would leave none of one or two rows, which waits on its own sums. */
INLINE bool suits_strip(int64_t left, int height)
{
    return left == height || left >= height + HT_LEAST_STRIP_ROWS;
}

INLINE void multiply_strips(strips *s, dot_kind kind, int vectors, bool has_runs)
{
    if (vectors > STRIP_VECTORS || (kind == DOT_I16 && !FAST_I16_DOT) ||
        (kind == DOT_BF16 && !HAS_BF16_PAIRS))
        return;
    int64_t row = 0, rows = s->rows;
    for (; vectors == 1 && suits_strip(rows - row, TALL_ROWS); row += TALL_ROWS)
        multiply_strip(s, row, (tile_shape){kind, TALL_ROWS, vectors}, has_runs);
    for (; suits_strip(rows - row, HT_STRIP_ROWS); row += HT_STRIP_ROWS)
        multiply_strip(s, row, (tile_shape){kind, HT_STRIP_ROWS, vectors}, has_runs);
    for (; suits_strip(rows - row, 4); row += 4)
        multiply_strip(s, row, (tile_shape){kind, 4, vectors}, has_runs);
    if (rows - row == 5)
        multiply_strip(s, row, (tile_shape){kind, 5, vectors}, has_runs);
    else if (row < rows)
        multiply_strip(s, row, (tile_shape){kind, HT_LEAST_STRIP_ROWS, vectors}, has_runs);
}

/* Apart, as gcc allocates registers badly in a function of many loops. */
// clang-format off
static void f32_strips_1(strips *s) { multiply_strips(s, DOT_F32, 1, false); }
static void f32_strips_2(strips *s) { multiply_strips(s, DOT_F32, 2, false); }
static void f32_strips_3(strips *s) { multiply_strips(s, DOT_F32, 3, false); }
static void f32_strips_4(strips *s) { multiply_strips(s, DOT_F32, 4, false); }
static void i16_strips_1(strips *s) { multiply_strips(s, DOT_I16, 1, false); }
static void i16_strips_2(strips *s) { multiply_strips(s, DOT_I16, 2, false); }
static void i16_strips_3(strips *s) { multiply_strips(s, DOT_I16, 3, false); }
static void i16_strips_4(strips *s) { multiply_strips(s, DOT_I16, 4, false); }
static void bf16_strips_1(strips *s) { multiply_strips(s, DOT_BF16, 1, false); }
static void bf16_strips_2(strips *s) { multiply_strips(s, DOT_BF16, 2, false); }
static void bf16_strips_3(strips *s) { multiply_strips(s, DOT_BF16, 3, false); }
static void bf16_strips_4(strips *s) { multiply_strips(s, DOT_BF16, 4, false); }
static void f32_runs_1(strips *s) { multiply_strips(s, DOT_F32, 1, true); }
static void f32_runs_2(strips *s) { multiply_strips(s, DOT_F32, 2, true); }
static void f32_runs_3(strips *s) { multiply_strips(s, DOT_F32, 3, true); }
static void f32_runs_4(strips *s) { multiply_strips(s, DOT_F32, 4, true); }
static void bf16_runs_1(strips *s) { multiply_strips(s, DOT_BF16, 1, true); }
static void bf16_runs_2(strips *s) { multiply_strips(s, DOT_BF16, 2, true); }
static void bf16_runs_3(strips *s) { multiply_strips(s, DOT_BF16, 3, true); }
static void bf16_runs_4(strips *s) { multiply_strips(s, DOT_BF16, 4, true); }
// clang-format on

INLINE void multiply_columns(strips *s, ht_words kind, int64_t columns)
{
    static void (*const by_shape[][4])(strips * s) = {
        [HT_F32_WORDS] = {f32_strips_1, f32_strips_2, f32_strips_3, f32_strips_4},
        [HT_I16_PAIRS] = {i16_strips_1, i16_strips_2, i16_strips_3, i16_strips_4},
        [HT_BF16_PAIRS] = {bf16_strips_1, bf16_strips_2, bf16_strips_3, bf16_strips_4},
    };
    static void (*const with_runs[][4])(strips * s) = {
        [HT_F32_WORDS] = {f32_runs_1, f32_runs_2, f32_runs_3, f32_runs_4},
        [HT_BF16_PAIRS] = {bf16_runs_1, bf16_runs_2, bf16_runs_3, bf16_runs_4},
    };
    (s->runs.count ? with_runs : by_shape)[kind][(ht_min(columns, STRIP_COLUMNS) - 1) / LANES](s);
}

#endif
