/* Lays x out as the inner loops read it. */
#ifndef HT_MATMUL_KERNELS_GEMV_STAGING_H
#define HT_MATMUL_KERNELS_GEMV_STAGING_H

#include "matmul/kernels/gemv_scaling.h"

INLINE void load_x(f32v values[SPAN_VECTORS], const float *from, int64_t left)
{
    if (left >= SPAN_ELEMENTS)
        load_floats(values, from, FULL_SPAN);
    else
        decode_weights(values, SPAN_VECTORS, (const char *)from, left, HT_F32, NULL);
}

/* Unless fine scales do, x makes up what decoding leaves out. It may take over w's scales. */
INLINE void stage_span(uint32_t *to, const float *from, const float *scales, int64_t left,
                       const part *p, const route *way)
{
    f32v values[SPAN_VECTORS], factors[SPAN_VECTORS];
    load_x(values, from, left);
    if (HAS_BF16_PAIRS && p->pairs) {
        UNROLLED_FOR (i, SPAN_VECTORS / 2)
            store(to + i * LANES, (f32v)narrow_high_halves((u32v *)values + 2 * i));
        return;
    }
    if (way->scales == ON_X) {
        load_x(factors, scales, left);
        UNROLLED_FOR (i, SPAN_VECTORS)
            values[i] *= factors[i];
    }
    if (is_mixed(p->w, way)) {
        UNROLLED_FOR (i, SPAN_VECTORS)
            values[i] *= p->fine ? 1 : fp8_shortfall(p->w->dtype);
        UNROLLED_FOR (i, p->along_rows * SPAN_VECTORS / 2)
            mix_pair(values + 2 * i);
    }
    store_floats(to, values, FULL_SPAN);
}

/* Rows that the loops take beyond those given repeat the last. Each is padded with zeros. */
static void stage_x(part *p, const ht_few_rows *x, int64_t column, const route *way)
{
    int64_t columns = p->w->columns, words = SPAN_ELEMENTS >> p->pairs;
    float *scales = way->space->scales;
    if (way->scales == ON_X) {
        ht_matrix first_row = ht_matrix_rows(p->w, 0, 1), first_column = ht_transposed(&first_row);
        read_segment_scales(scales, 0, &first_column);
    }
    p->x_pitch = ht_ceil_div(columns, SPAN_ELEMENTS) * words + LANES;
    int64_t row_step = p->along_rows ? words : p->x_pitch,
            span_step = p->along_rows ? p->rows * words : words;
    for (int64_t first = 0; first < p->passes * p->rows; first += p->rows)
        for (int64_t row = 0; row < p->rows; row++) {
            uint32_t *to = way->space->x + first * p->x_pitch + row * row_step;
            const float *from = x->values + ht_min(first + row, x->rows - 1) * x->pitch + column;
            for (int64_t at = 0; at < columns; at += SPAN_ELEMENTS, to += span_step)
                stage_span(to, from + at, scales + at, columns - at, p, way);
        }
}

#endif
