#include "ops/operand.h"

#include "core/check.h"
#include "core/view.h"

ht_scale_axis ht_scale_axis_of(const ht_scales *scales, int axis)
{
    if (axis == HT_NO_AXIS)
        return (ht_scale_axis){.block = 1};
    return (ht_scale_axis){.stride = scales->strides[axis] * ht_element_bytes(scales->dtype),
                           .block = scales->block[axis],
                           .origin = scales->origin[axis]};
}

static void place_scales(ht_matrix *matrix, const ht_tensor *tensor, const int64_t *index,
                         int row_axis, int column_axis)
{
    matrix->scales.data = tensor->scales.data;
    matrix->scales.dtype = tensor->scales.dtype;
    matrix->scales.rows = matrix->scales.columns = ht_scale_axis_of(&tensor->scales, HT_NO_AXIS);
    for (int axis = 0; axis < tensor->rank; axis++) {
        ht_scale_axis along = ht_scale_axis_of(&tensor->scales, axis);
        if (index)
            matrix->scales.data += ht_advance_scales(&along, index[axis]);
        if (axis == row_axis)
            matrix->scales.rows = along;
        if (axis == column_axis)
            matrix->scales.columns = along;
    }
}

ht_matrix ht_matrix_at(const ht_tensor *tensor, const int64_t *index, int row_axis, int column_axis)
{
    int64_t bytes = ht_element_bytes(tensor->dtype);
    ht_matrix matrix = {.data = tensor->data, .dtype = tensor->dtype, .rows = 1, .columns = 1};
    for (int axis = 0; index && matrix.data && axis < tensor->rank; axis++)
        matrix.data += index[axis] * tensor->strides[axis] * bytes;
    if (row_axis != HT_NO_AXIS) {
        matrix.rows = tensor->shape[row_axis] - (index ? index[row_axis] : 0);
        matrix.row_stride = tensor->strides[row_axis] * bytes;
    }
    if (column_axis != HT_NO_AXIS) {
        matrix.columns = tensor->shape[column_axis] - (index ? index[column_axis] : 0);
        matrix.column_stride = tensor->strides[column_axis] * bytes;
    }
    if (tensor->scales.data)
        place_scales(&matrix, tensor, index, row_axis, column_axis);
    return matrix;
}

void ht_unravel(int64_t *index, int64_t flat, int rank, const int64_t *shape)
{
    for (int axis = rank - 1; axis >= 0; axis--) {
        index[axis] = flat < shape[axis] ? flat : flat % shape[axis];
        flat = flat < shape[axis] ? 0 : flat / shape[axis];
    }
}

ht_item_name ht_name_item(const char *list, size_t index)
{
    ht_item_name name = {""};
    char *end = name.text;
    while (*list)
        *end++ = *list++;
    *end++ = '[';
    for (size_t rest = index; rest >= 10; rest /= 10)
        end++;
    end[1] = ']';
    do
        *end-- = (char)('0' + index % 10);
    while (index /= 10);
    return name;
}

ht_status ht_check_has_rows(const char *operation, const char *name, const ht_tensor *tensor)
{
    if (tensor->rank > 0)
        return HT_OK;
    return HT_FAIL(HT_BAD_VALUE, operation, "%s has rank 0, but must have columns", name);
}

ht_status ht_check_rounding(const char *operation, const ht_rounding *rounding)
{
    return ht_check_choice(operation, "saturate", (int)rounding->saturate, HT_SATURATE_OFF);
}

ht_encoding ht_start_encoding(const ht_rounding *rounding, const ht_tensor *out)
{
    ht_encoding encoding = {.saturate = rounding->saturate,
                            .row_pitch = out->rank > 0 ? (uint64_t)out->shape[out->rank - 1] : 1};
    ht_stream *stream = rounding->stochastic;
    if (stream) {
        encoding.stochastic = out->dtype != HT_F32;
        encoding.seed = stream->seed;
        encoding.position =
            __atomic_fetch_add(&stream->offset, (uint64_t)ht_element_count(out), __ATOMIC_RELAXED);
    }
    return encoding;
}
