/* Finds where a matrix and its scales lie within a tensor. */
#include "formats/operand.h"

#include "core/integers.h"

static char *scales_at(const ht_tensor *tensor, const int64_t *index)
{
    char *scales = tensor->scales.data;
    for (int axis = 0; index && axis < tensor->rank; axis++) {
        ht_scale_axis along = ht_scale_axis_of(&tensor->scales, axis);
        scales += ht_advance_scales(&along, index[axis]);
    }
    return scales;
}

static inline ht_scale_axis scale_axis_at(const ht_tensor *tensor, const int64_t *index, int axis)
{
    ht_scale_axis along =
        ht_scale_axis_of(&tensor->scales, tensor->scales.data ? axis : HT_NO_AXIS);
    if (index && axis != HT_NO_AXIS)
        ht_advance_scales(&along, index[axis]);
    return along;
}

static int64_t length_from(const ht_tensor *tensor, const int64_t *index, int axis)
{
    return axis == HT_NO_AXIS ? 1 : tensor->shape[axis] - (index ? index[axis] : 0);
}

void ht_place_matrix(ht_matrix *matrix, const ht_tensor *tensor, const int64_t *index, int row_axis,
                     int column_axis)
{
    int64_t bytes = ht_element_bytes(tensor->dtype), offset = 0;
    for (int axis = 0; index && tensor->data && axis < tensor->rank; axis++)
        offset += index[axis] * tensor->strides[axis];
    matrix->data = offset ? (char *)tensor->data + offset * bytes : tensor->data;
    matrix->dtype = tensor->dtype;
    matrix->rows = length_from(tensor, index, row_axis);
    matrix->columns = length_from(tensor, index, column_axis);
    matrix->row_stride = row_axis == HT_NO_AXIS ? 0 : tensor->strides[row_axis] * bytes;
    matrix->column_stride = column_axis == HT_NO_AXIS ? 0 : tensor->strides[column_axis] * bytes;
    matrix->scales.data = tensor->scales.data ? scales_at(tensor, index) : NULL;
    matrix->scales.dtype = tensor->scales.dtype;
    matrix->scales.rows = scale_axis_at(tensor, index, row_axis);
    matrix->scales.columns = scale_axis_at(tensor, index, column_axis);
}

__attribute__((flatten)) ht_matrix ht_matrix_at(const ht_tensor *tensor, const int64_t *index,
                                                int row_axis, int column_axis)
{
    ht_matrix matrix;
    ht_place_matrix(&matrix, tensor, index, row_axis, column_axis);
    return matrix;
}

int64_t ht_integer_at(const ht_tensor *tensor, const int64_t *index)
{
    const char *at = ht_matrix_at(tensor, index, HT_NO_AXIS, HT_NO_AXIS).data;
    return ht_integer(&(ht_integers){at, .is_wide = tensor->dtype == HT_I64}, 0);
}

void ht_place_rows(ht_matrix *run, const ht_tensor *tensor, int64_t first, int64_t rows,
                   int64_t column, int64_t columns)
{
    int64_t index[HT_MAX_RANK];
    index[0] = first;
    if (tensor->rank > 2)
        ht_unravel(index, first, tensor->rank - 1, tensor->shape);
    index[tensor->rank - 1] = column;
    ht_place_matrix(run, tensor, index, tensor->rank - 2, tensor->rank - 1);
    run->rows = ht_min(run->rows, rows);
    run->columns = ht_min(run->columns, columns);
}
