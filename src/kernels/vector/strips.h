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
    int64_t rows, x_pitch, steps;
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

INLINE void multiply_strip(strips *s, int64_t row, tile_shape shape)
{
    tile_operand x = {s->x + row * s->x_pitch, 1, s->x_pitch}, w = {s->w, PANEL, 0};
    tile sums;
    clear_tile(&sums, shape);
    for (int64_t left = s->steps, steps; left > 0; left -= steps) {
        steps = s->ahead.pace ? ht_min(left, STEPS_PER_FETCH) : left;
        fetch_some(&s->ahead);
        multiply_tile(&sums, shape, x, w, steps);
        x.words = (const uint32_t *)x.words + steps;
        w.words = (const uint32_t *)w.words + steps * PANEL;
    }
    store_tile(s, row, &sums, shape);
}

/* Whether a strip of `height` would leave none of one or two rows, which waits on its own sums. */
INLINE bool suits_strip(int64_t left, int height)
{
    return left == height || left >= height + HT_LEAST_STRIP_ROWS;
}

INLINE void multiply_strips(strips *s, dot_kind kind, int vectors)
{
    if (vectors > STRIP_VECTORS || (kind == DOT_I16 && !FAST_I16_DOT) ||
        (kind == DOT_BF16 && !HAS_BF16_PAIRS))
        return;
    int64_t row = 0, rows = s->rows;
    for (; vectors == 1 && suits_strip(rows - row, TALL_ROWS); row += TALL_ROWS)
        multiply_strip(s, row, (tile_shape){kind, TALL_ROWS, vectors});
    for (; suits_strip(rows - row, HT_STRIP_ROWS); row += HT_STRIP_ROWS)
        multiply_strip(s, row, (tile_shape){kind, HT_STRIP_ROWS, vectors});
    for (; suits_strip(rows - row, 4); row += 4)
        multiply_strip(s, row, (tile_shape){kind, 4, vectors});
    if (rows - row == 5)
        multiply_strip(s, row, (tile_shape){kind, 5, vectors});
    else if (row < rows)
        multiply_strip(s, row, (tile_shape){kind, HT_LEAST_STRIP_ROWS, vectors});
}

/* Apart, as gcc allocates registers badly in a function of many loops. */
// clang-format off
static void f32_strips_1(strips *s) { multiply_strips(s, DOT_F32, 1); }
static void f32_strips_2(strips *s) { multiply_strips(s, DOT_F32, 2); }
static void f32_strips_3(strips *s) { multiply_strips(s, DOT_F32, 3); }
static void f32_strips_4(strips *s) { multiply_strips(s, DOT_F32, 4); }
static void i16_strips_1(strips *s) { multiply_strips(s, DOT_I16, 1); }
static void i16_strips_2(strips *s) { multiply_strips(s, DOT_I16, 2); }
static void i16_strips_3(strips *s) { multiply_strips(s, DOT_I16, 3); }
static void i16_strips_4(strips *s) { multiply_strips(s, DOT_I16, 4); }
static void bf16_strips_1(strips *s) { multiply_strips(s, DOT_BF16, 1); }
static void bf16_strips_2(strips *s) { multiply_strips(s, DOT_BF16, 2); }
static void bf16_strips_3(strips *s) { multiply_strips(s, DOT_BF16, 3); }
static void bf16_strips_4(strips *s) { multiply_strips(s, DOT_BF16, 4); }
// clang-format on

INLINE void multiply_columns(strips *s, ht_words kind, int64_t columns)
{
    static void (*const by_shape[][4])(strips * s) = {
        [HT_F32_WORDS] = {f32_strips_1, f32_strips_2, f32_strips_3, f32_strips_4},
        [HT_I16_PAIRS] = {i16_strips_1, i16_strips_2, i16_strips_3, i16_strips_4},
        [HT_BF16_PAIRS] = {bf16_strips_1, bf16_strips_2, bf16_strips_3, bf16_strips_4},
    };
    by_shape[kind][(ht_min(columns, STRIP_COLUMNS) - 1) / LANES](s);
}

#endif
