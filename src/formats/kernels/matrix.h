/* Moves a matrix of any type, strides and scales to and from rows of f32. */
#pragma once

#include "formats/kernels/cast.h"

typedef struct ht_scale_axis {
    int64_t stride; /* in bytes; 0 where one scale serves the whole axis */
    int64_t block, origin;
} ht_scale_axis;

typedef struct ht_matrix {
    char *data;
    ht_dtype dtype;
    int64_t rows, columns;
    int64_t row_stride, column_stride; /* in bytes */
    struct {
        char *data; /* NULL for none, and then the rest is not set */
        ht_dtype dtype;
        ht_scale_axis rows, columns;
    } scales;
} ht_matrix;

typedef struct ht_matrix_kernels {
    /* Values times their scales, to rows `pitch` floats apart; nothing between them is touched.
     * It also reads HT_I8, HT_U8 and HT_E8M0, and HT_BOOL as a mask's bias: 0 or -inf. */
    void (*read)(float *to, int64_t pitch, const ht_matrix *from);
    /* The codes alone, to dense rows of their type. */
    void (*gather)(const ht_rows *to, const ht_matrix *from);
    /* Ignores any scales of `to`. It also writes HT_I8. */
    void (*write)(const ht_matrix *to, const float *from, int64_t pitch,
                  const ht_encoding *encoding);
} ht_matrix_kernels;
HT_DECLARE_KERNELS(ht_matrix_kernels);

/* Moves a scale axis's origin on by `count` elements. Returns the bytes that the scales move by. */
static inline int64_t ht_advance_scales(ht_scale_axis *axis, int64_t count)
{
    if (axis->stride == 0 || axis->block == 1)
        return count * axis->stride;
    int64_t at = axis->origin + count;
    axis->origin = at % axis->block;
    return at / axis->block * axis->stride;
}

/* How many scales the first `count` elements of an axis use. */
static inline int64_t ht_scales_used(ht_scale_axis axis, int64_t count)
{
    if (axis.stride == 0 || axis.block == 1)
        return axis.stride == 0 ? 1 : count;
    return ht_ceil_div(axis.origin + count, axis.block);
}

/* How many of the first `count` elements come before the scale at `index`. */
static inline int64_t ht_elements_before(ht_scale_axis axis, int64_t index, int64_t count)
{
    if (axis.stride == 0)
        return index > 0 ? count : 0;
    int64_t start;
    bool overflows = __builtin_mul_overflow(index, axis.block, &start);
    return overflows ? count : ht_clamp(start - axis.origin, 0, count);
}

/* The scales that a scaled matrix uses, as a matrix. */
static inline ht_matrix ht_scales_of(const ht_matrix *matrix)
{
    return (ht_matrix){.data = matrix->scales.data,
                       .dtype = matrix->scales.dtype,
                       .rows = ht_scales_used(matrix->scales.rows, matrix->rows),
                       .columns = ht_scales_used(matrix->scales.columns, matrix->columns),
                       .row_stride = matrix->scales.rows.stride,
                       .column_stride = matrix->scales.columns.stride};
}

static inline void ht_move_scales(ht_matrix *matrix, int64_t row, int64_t column)
{
    if (matrix->scales.data)
        matrix->scales.data += ht_advance_scales(&matrix->scales.rows, row) +
                               ht_advance_scales(&matrix->scales.columns, column);
}

static inline ht_matrix ht_submatrix(const ht_matrix *matrix, int64_t row, int64_t rows,
                                     int64_t column, int64_t columns)
{
    ht_matrix part = *matrix;
    part.data += row * part.row_stride + column * part.column_stride;
    part.rows = rows;
    part.columns = columns;
    ht_move_scales(&part, row, column);
    return part;
}

static inline ht_matrix ht_matrix_rows(const ht_matrix *matrix, int64_t row, int64_t rows)
{
    return ht_submatrix(matrix, row, rows, 0, matrix->columns);
}

static inline ht_matrix ht_transposed(const ht_matrix *matrix)
{
    ht_matrix transposed = *matrix;
    transposed.rows = matrix->columns;
    transposed.columns = matrix->rows;
    transposed.row_stride = matrix->column_stride;
    transposed.column_stride = matrix->row_stride;
    transposed.scales.rows = matrix->scales.columns;
    transposed.scales.columns = matrix->scales.rows;
    return transposed;
}

/* The same unscaled elements in the same order, as a single row if their strides allow. */
static inline ht_matrix ht_in_one_row(const ht_matrix *matrix)
{
    ht_matrix joined = matrix->columns == 1 ? ht_transposed(matrix) : *matrix;
    if (joined.row_stride == joined.columns * joined.column_stride) {
        joined.columns *= joined.rows;
        joined.rows = 1;
    }
    return joined;
}

static inline ht_matrix ht_f32_matrix(const float *data, int64_t rows, int64_t columns,
                                      int64_t pitch)
{
    return (ht_matrix){.data = (char *)data,
                       .dtype = HT_F32,
                       .rows = rows,
                       .columns = columns,
                       .row_stride = pitch * (int64_t)sizeof *data,
                       .column_stride = sizeof *data};
}

/* Whether each row's elements lie side by side. */
static inline bool ht_has_dense_rows(const ht_matrix *matrix)
{
    return matrix->column_stride == ht_element_bytes(matrix->dtype) || matrix->columns == 1;
}

/* Whether its columns' elements do, in columns long enough for transposing to beat gathering. */
static inline bool ht_has_dense_columns(const ht_matrix *matrix)
{
    return matrix->row_stride == ht_element_bytes(matrix->dtype) && matrix->rows > 4;
}

/* For a matrix with dense rows; any scales are left behind. */
static inline ht_rows ht_rows_of(const ht_matrix *matrix)
{
    return (ht_rows){matrix->data, matrix->row_stride, matrix->dtype};
}
