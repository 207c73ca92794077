/* A scale group is a run of a matrix's columns along which no row's scale changes. A product's sums
 * over one group can be scaled as a whole. */
#pragma once

#include "formats/kernels/matrix.h"
#include "simd/simd.h"

INLINE ht_matrix without_scales(const ht_matrix *matrix)
{
    ht_matrix codes = *matrix;
    codes.scales.data = NULL;
    return codes;
}

/* to[group * pitch + row], for a matrix that has scales. */
static __attribute__((unused)) void read_group_scales(float *to, int64_t pitch,
                                                      const ht_matrix *matrix)
{
    ht_scale_axis down = matrix->scales.rows;
    ht_matrix scales_by_row = ht_scales_of(matrix), grid = ht_transposed(&scales_by_row);
    HT_HERE(ht_matrix_kernels).read(to, pitch, &grid);
    for (int64_t group = 0; grid.columns < matrix->rows && group < grid.rows; group++) {
        float *scales = to + group * pitch;
        for (int64_t block = grid.columns - 1; block >= 0; block--) {
            f32v scale = splat(scales[block]);
            int64_t end = ht_elements_before(down, block + 1, matrix->rows);
            int64_t row = ht_elements_before(down, block, matrix->rows);
            for (; row < end; row += LANES)
                store_first(scales + row, scale, ht_min(end - row, LANES));
        }
    }
}
