/* Marks the sums that GEMV may have got wrong, by making them NaN. */
#pragma once

#include "formats/kernels/scale_groups.h"
#include "matmul/kernels/gemv_part.h"
#include "vector/lanes.h"

enum {
    READ_FLOATS = 8192 /* at a time, into `room` */
};

/* Lanes whose size is above `low` and at most `high`. */
INLINE lanemask has_size_within(f32v values, float low, float high)
{
    u32v above = ((u32v)values - (u32v)splat(low) - 1) & ~SIGN_BIT;
    return less_int((i32v)above, (i32v)((u32v)splat(high) - (u32v)splat(low)));
}

/* Of f32 words, or of bf16 pairs. */
INLINE bool has_tiny_value(f32v words, bool pairs)
{
    const float tiny = 0x1p-100F;
    if (!pairs)
        return any(has_size_within(words, 0, tiny));
    return any(has_size_within((f32v)((u32v)words << 16), 0, tiny)) ||
           any(has_size_within((f32v)((u32v)words & 0xFFFF0000), 0, tiny));
}

/* `rows` has a bit for each row of x. */
static void mark_sums(const ht_gemv *g, uint32_t rows, ht_range columns)
{
    for (; rows; rows &= rows - 1)
        for (int64_t at = columns.first; at < columns.end; at++)
            g->sums[__builtin_ctz(rows) * g->pitch + at] = NAN;
}

static bool has_large_scale(const float *scales, int64_t count)
{
    for (int64_t at = 0; at < count; at += LANES)
        if (any(has_size_within(load_first(scales + at, ht_min(count - at, LANES)), 1, INFINITY)))
            return true;
    return false;
}

/* A tiny value times a code can underflow before a large scale reaches the sum. */
static void mark_underflows(const ht_gemv *g, uint32_t tiny_rows, float *room)
{
    const ht_matrix *w = &g->w->codes;
    ht_matrix grid = ht_scales_of(w);
    int64_t width = ht_min(grid.columns, READ_FLOATS), height = READ_FLOATS / width;
    for (int64_t row = 0; row < grid.rows; row += height)
        for (int64_t column = 0; column < grid.columns; column += width) {
            ht_matrix some = ht_submatrix(&grid, row, ht_min(grid.rows - row, height), column,
                                          ht_min(grid.columns - column, width));
            HT_HERE(ht_matrix_kernels).read(room, some.columns, &some);
            for (int64_t i = 0; i < some.rows; i++)
                if (has_large_scale(room + i * some.columns, some.columns))
                    mark_sums(g, tiny_rows,
                              (ht_range){ht_elements_before(w->scales.rows, row + i, w->rows),
                                         ht_elements_before(w->scales.rows, row + i + 1, w->rows)});
        }
}

/* Marks the sums of each row of w that has a NaN. Its type has no infinity. */
static void mark_nans(const ht_gemv *g, float *room)
{
    const ht_matrix *all = &g->w->codes;
    int64_t step = READ_FLOATS / SPAN_ELEMENTS;
    for (int64_t first = 0; first < all->rows; first += SPAN_ELEMENTS)
        for (int64_t column = 0; column < all->columns; column += step) {
            ht_weight_matrix some;
            ht_take_weights(&some, g->w, ht_range_from(first, SPAN_ELEMENTS, all->rows),
                            ht_range_from(column, step, all->columns));
            ht_matrix codes = without_scales(&some.codes);
            HT_HERE(ht_matrix_kernels).read(room, step, &codes);
            for (int64_t i = 0; i < codes.rows; i++)
                if (!are_finite(room + i * step, 0, 1, codes.columns))
                    mark_sums(g, (1U << g->x->rows) - 1, (ht_range){first + i, first + i + 1});
        }
}
