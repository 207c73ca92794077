/* A segment is a run of a matrix's columns along which no row's scale changes. A product's sums
 * over one segment can be scaled as a whole. */
#ifndef HT_KERNELS_VECTOR_SEGMENTS_H
#define HT_KERNELS_VECTOR_SEGMENTS_H

#include "kernels/matrix.h"
#include "simd/simd.h"

INLINE int64_t blocks_along(ht_scale_axis axis, int64_t count)
{
    return axis.stride == 0 ? 1 : ht_ceil_div(axis.origin + count, axis.block);
}

/* Where the block at `index` of an axis ends, among its first `count` elements. */
INLINE int64_t block_end(ht_scale_axis axis, int64_t index, int64_t count)
{
    return axis.stride == 0 ? count : ht_min((index + 1) * axis.block - axis.origin, count);
}

/* The axis along which the scales of a row change. */
INLINE ht_scale_axis segments_of(const ht_matrix *matrix)
{
    return matrix->scales.data ? matrix->scales.columns : (ht_scale_axis){0};
}

INLINE ht_matrix without_scales(const ht_matrix *matrix)
{
    ht_matrix codes = *matrix;
    codes.scales.data = NULL;
    return codes;
}

/* to[segment * pitch + row], for a matrix that has scales. */
static __attribute__((unused)) void read_segment_scales(float *to, int64_t pitch,
                                                        const ht_matrix *matrix)
{
    ht_scale_axis down = matrix->scales.rows;
    ht_matrix grid = {.data = matrix->scales.data,
                      .dtype = matrix->scales.dtype,
                      .rows = blocks_along(matrix->scales.columns, matrix->columns),
                      .columns = blocks_along(down, matrix->rows),
                      .row_stride = matrix->scales.columns.stride,
                      .column_stride = down.stride};
    HT_HERE(ht_matrix_kernels).read(to, pitch, &grid);
    for (int64_t segment = 0; grid.columns < matrix->rows && segment < grid.rows; segment++) {
        float *scales = to + segment * pitch;
        for (int64_t block = grid.columns - 1; block >= 0; block--) {
            f32v scale = splat(scales[block]);
            int64_t end = block_end(down, block, matrix->rows);
            int64_t row = block == 0 ? 0 : block_end(down, block - 1, matrix->rows);
            for (; row < end; row += LANES)
                store_first(scales + row, scale, ht_min(end - row, LANES));
        }
    }
}

#endif
