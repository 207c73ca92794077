/* A tiny value times a code can underflow before a large scale reaches the sum. Such sums are made
 * NaN, so that they are redone from scaled weights. */
#ifndef HT_MATMUL_KERNELS_GEMV_UNDERFLOW_H
#define HT_MATMUL_KERNELS_GEMV_UNDERFLOW_H

#include "matmul/kernels/gemv_scaling.h"

/* Whether the size of any value is above `low` and at most `high`. */
INLINE bool has_size_within(const float *values, int64_t count, float low, float high)
{
    u32v past_low = (u32v)splat(low) + 1;
    i32v least = splat_int(INT32_MAX);
    for (int64_t at = 0; at < count; at += LANES) {
        f32v some = count - at >= LANES ? load(values + at) : load_first(values + at, count - at);
        least = min_int(least, (i32v)(((u32v)some - past_low) & ~SIGN_BIT));
    }
    return any(less_int(least, (i32v)((u32v)splat(high) - (u32v)splat(low))));
}

static void mark_sums(float *sums, int64_t pitch, uint32_t rows, ht_range columns)
{
    for (; rows; rows &= rows - 1)
        for (int64_t at = columns.first; at < columns.end; at++)
            sums[__builtin_ctz(rows) * pitch + at] = NAN;
}

/* For at most MOST_ROWS rows, and a w that has scales and columns. */
static void mark_underflows(float *sums, int64_t pitch, const ht_few_rows *x, const ht_matrix *w,
                            float *staged)
{
    uint32_t tiny_rows = 0;
    for (int64_t row = 0; row < x->rows; row++)
        tiny_rows |= (uint32_t)has_size_within(x->values + row * x->pitch, w->columns, 0, 0x1p-100F)
                     << row;
    if (!tiny_rows)
        return;
    ht_matrix grid = ht_scales_of(w);
    int64_t width = ht_min(grid.columns, STAGED_FLOATS), height = STAGED_FLOATS / width;
    for (int64_t row = 0; row < grid.rows; row += height)
        for (int64_t column = 0; column < grid.columns; column += width) {
            ht_matrix some = ht_submatrix(&grid, row, ht_min(grid.rows - row, height), column,
                                          ht_min(grid.columns - column, width));
            HT_HERE(ht_matrix_kernels).read(staged, some.columns, &some);
            for (int64_t i = 0; i < some.rows; i++)
                if (has_size_within(staged + i * some.columns, some.columns, 1, INFINITY))
                    mark_sums(sums, pitch, tiny_rows,
                              (ht_range){ht_elements_before(w->scales.rows, row + i, w->rows),
                                         ht_elements_before(w->scales.rows, row + i + 1, w->rows)});
        }
}

#endif
