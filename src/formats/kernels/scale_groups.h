/* A segment is a run of a matrix's columns along which no row's scale changes. A product's sums
 * over one segment can be scaled as a whole. */
#ifndef HT_FORMATS_KERNELS_SCALE_GROUPS_H
#define HT_FORMATS_KERNELS_SCALE_GROUPS_H

#include "formats/kernels/matrix.h"
#include "simd/simd.h"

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
    ht_matrix scales_by_row = ht_scales_of(matrix), grid = ht_transposed(&scales_by_row);
    HT_HERE(ht_matrix_kernels).read(to, pitch, &grid);
    for (int64_t segment = 0; grid.columns < matrix->rows && segment < grid.rows; segment++) {
        float *scales = to + segment * pitch;
        for (int64_t block = grid.columns - 1; block >= 0; block--) {
            f32v scale = splat(scales[block]);
            int64_t end = ht_elements_before(down, block + 1, matrix->rows);
            int64_t row = ht_elements_before(down, block, matrix->rows);
            for (; row < end; row += LANES)
                store_first(scales + row, scale, ht_min(end - row, LANES));
        }
    }
}

/* A sum of codes can overflow where the sum of their scaled values does not. */
INLINE bool are_finite(const float *sums, int64_t pitch, int64_t rows, int64_t columns)
{
    i32v top = {0};
    int64_t whole = columns / LANES * LANES;
    for (int64_t row = 0; row < rows; row++, sums += pitch) {
        for (int64_t column = 0; column < whole; column += LANES)
            top = max_int(top, (i32v)absolute(load(sums + column)));
        if (whole < columns)
            top = max_int(top, (i32v)absolute(load_first(sums + whole, columns - whole)));
    }
    return !any(less_int(splat_int(INFINITY_BITS - 1), top));
}

#endif
