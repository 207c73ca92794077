/* What the two int16 engines share in measuring runs of f32 along K, and scaling them. */
#pragma once

#include "matmul/engines/engine.h"
#include "vector/span.h"

enum {
    STAGED_ROWS = 48, /* as transposing needs */
    STAGED_PITCH = HT_KC + LANES
};
_Static_assert(STAGED_ROWS *STAGED_PITCH * 4 <= HT_STAGING_BYTES, "the staging is too small");

/* Of a run in each lane: its largest magnitude, and the sum of its squares. */
typedef struct {
    f32v top, squares;
} run_size;

INLINE void add_to_size(run_size *size, f32v values)
{
    size->top = max(size->top, absolute(values));
    size->squares = fmadd(values, values, size->squares);
}

/* The factor that brings a run's elements within `largest`, and its 2-norm within 46,320, so that
 * even after rounding no sum of products leaves an int32. A run that is not finite, or whose
 * squares leave f32's range, gets a NaN scale, which marks its sums for redoing. */
INLINE f32v i16_factor(run_size size, float largest, f32v *scale)
{
    f32v step = max(size.top * (1 / largest), square_root(size.squares) * (1.0F / 46320));
    lanemask in_range = less(splat(0x1p-50F), size.top);
    *scale = blend(in_range, step, blend(equal(size.top, splat(0)), splat(0), splat(NAN)));
    *scale = blend(less(size.squares, splat(0x1p100F)), *scale, splat(NAN));
    return blend(less(splat(0), *scale), 1 / *scale, splat(0));
}

/* Some of x as dense f32: where it lies, or else in the staging. */
INLINE ht_matrix as_f32_rows(ht_matrix x, void *staging)
{
    if (x.dtype == HT_F32 && !x.scales.data && ht_has_dense_rows(&x))
        return x;
    HT_HERE(ht_matrix_kernels).read(staging, STAGED_PITCH, &x);
    return ht_f32_matrix(staging, x.rows, x.columns, STAGED_PITCH);
}

/* Zeros follow the row's `count` elements. */
INLINE void load_two(f32v two[2], const char *row, int64_t at, int64_t count)
{
    UNROLLED_FOR (i, 2)
        two[i] = count - at >= 2 * LANES
                     ? load(row + 4 * at + i * VECTOR_BYTES)
                     : (f32v)load_bytes(row + 4 * at + i * VECTOR_BYTES,
                                        4 * piece_of(count, at + i * LANES, LANES));
}

/* Every lane gets the whole row's size. */
INLINE run_size measure_row(const char *row, int64_t count)
{
    run_size sizes[2] = {0};
    for (int64_t at = 0; at < count; at += 2 * LANES) {
        f32v two[2];
        load_two(two, row, at, count);
        UNROLLED_FOR (i, 2)
            add_to_size(&sizes[i], two[i]);
    }
    return (run_size){splat(max_lanes(max(sizes[0].top, sizes[1].top))),
                      splat(sum_lanes(sizes[0].squares + sizes[1].squares))};
}

INLINE void measure_panel(run_size sizes[SPAN_VECTORS], const float *from, int64_t steps)
{
    UNROLLED_FOR (i, SPAN_VECTORS)
        sizes[i] = (run_size){0};
    for (int64_t step = 0; step < steps; step++)
        UNROLLED_FOR (i, SPAN_VECTORS)
            add_to_size(&sizes[i], load(from + step * SPAN_ELEMENTS + i * LANES));
}

/* The words of 2 * LANES neighbours. What is not finite becomes some integer, which a NaN scale
 * then hides. */
INLINE u32v round_neighbours(f32v first, f32v second)
{
    return narrow_to_u16(
        (u32v[]){(u32v)round_to_int(first) & 0xFFFF, (u32v)round_to_int(second) & 0xFFFF});
}

/* A word from each lane of both. */
INLINE u32v round_pairs(f32v low, f32v high)
{
    return ((u32v)round_to_int(low) & 0xFFFF) | (u32v)round_to_int(high) << 16;
}
