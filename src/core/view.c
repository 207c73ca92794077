/* Makes, slices and transposes views of tensors, and attaches their scales. */
#include "core/view.h"

#include "core/check.h"
#include "core/common.h"

#include <string.h>

static _Thread_local char failure[HT_MESSAGE_BYTES];

const char *ht_view_failure(void)
{
    return failure;
}

ht_tensor ht_failed_view(void)
{
    memcpy(failure, ht_last_error(), sizeof failure);
    return (ht_tensor){.dtype = HT_NO_TYPE, .rank = HT_FAILED_VIEW};
}

#define REFUSE_VIEW(...) (ht_set_error(__VA_ARGS__), ht_failed_view())

ht_tensor ht_view(const void *data, ht_dtype dtype, int rank, const int64_t *shape)
{
    if (rank < 0 || rank > HT_MAX_RANK)
        return REFUSE_VIEW("ht_view", "rank is %d, outside 0 to %d", rank, HT_MAX_RANK);
    if (rank > 0 && !shape)
        return REFUSE_VIEW("ht_view", "shape is NULL");
    ht_tensor view = {.data = (void *)data, .dtype = dtype, .rank = rank};
    int64_t stride = 1;
    for (int axis = rank - 1; axis >= 0; axis--) {
        view.shape[axis] = shape[axis];
        view.strides[axis] = stride;
        if (shape[axis] < 0 || __builtin_mul_overflow(stride, ht_max(shape[axis], 1), &stride))
            return REFUSE_VIEW("ht_view", "the shape %s %s", ht_shape_text(rank, shape).text,
                               shape[axis] < 0 ? "is negative" : "overflows");
    }
    return view;
}

ht_tensor ht_view1(const void *data, ht_dtype dtype, int64_t n0)
{
    return ht_view(data, dtype, 1, &n0);
}

ht_tensor ht_view2(const void *data, ht_dtype dtype, int64_t n0, int64_t n1)
{
    return ht_view(data, dtype, 2, (int64_t[]){n0, n1});
}

ht_tensor ht_view3(const void *data, ht_dtype dtype, int64_t n0, int64_t n1, int64_t n2)
{
    return ht_view(data, dtype, 3, (int64_t[]){n0, n1, n2});
}

ht_tensor ht_view4(const void *data, ht_dtype dtype, int64_t n0, int64_t n1, int64_t n2, int64_t n3)
{
    return ht_view(data, dtype, 4, (int64_t[]){n0, n1, n2, n3});
}

/* Checks a helper's tensor and one of its axes, which it turns to count from the first. */
static ht_status check_axis(const char *helper, const ht_tensor *tensor, int *axis)
{
    HT_TRY(ht_check_tensor(helper, "the tensor", tensor, HT_ANY_TYPE));
    if (*axis < -tensor->rank || *axis >= tensor->rank)
        return HT_FAIL(HT_BAD_VALUE, helper, "there is no axis %d in a tensor of rank %d", *axis,
                       tensor->rank);
    *axis += *axis < 0 ? tensor->rank : 0;
    return HT_OK;
}

static void slice_scales(ht_scales *scales, int axis, int64_t begin, int64_t end, int64_t extent)
{
    int64_t block = scales->block[axis], origin = scales->origin[axis];
    bool shared = scales->strides[axis] == 0;
    scales->cut |= begin > 0 && (shared || (origin + begin) % block != 0);
    scales->cut |= end < extent && (shared || (origin + end) % block != 0);
    scales->data = (char *)scales->data + (origin + begin) / block * scales->strides[axis] *
                                              ht_element_bytes(scales->dtype);
    scales->origin[axis] = (origin + begin) % block;
}

static ht_status slice(const char *helper, ht_tensor *tensor, int axis, int64_t begin, int64_t end)
{
    int64_t extent = tensor->shape[axis];
    if (begin < 0 || end < begin || end > extent)
        return HT_FAIL(HT_BAD_VALUE, helper,
                       "%" PRId64 " to %" PRId64 " is not within axis %d, of length %" PRId64,
                       begin, end, axis, extent);
    tensor->shape[axis] = end - begin;
    if (ht_element_count(tensor) == 0)
        return HT_OK;
    tensor->data =
        (char *)tensor->data + begin * tensor->strides[axis] * ht_element_bytes(tensor->dtype);
    if (tensor->scales.data)
        slice_scales(&tensor->scales, axis, begin, end, extent);
    return HT_OK;
}

static void copy_axis(ht_tensor *to, int to_axis, const ht_tensor *from, int from_axis)
{
    to->shape[to_axis] = from->shape[from_axis];
    to->strides[to_axis] = from->strides[from_axis];
    if (!from->scales.data)
        return;
    to->scales.strides[to_axis] = from->scales.strides[from_axis];
    to->scales.block[to_axis] = from->scales.block[from_axis];
    to->scales.origin[to_axis] = from->scales.origin[from_axis];
}

ht_tensor ht_slice(ht_tensor tensor, int axis, int64_t begin, int64_t end)
{
    if (check_axis(__func__, &tensor, &axis) != HT_OK ||
        slice(__func__, &tensor, axis, begin, end) != HT_OK)
        return ht_failed_view();
    return tensor;
}

ht_tensor ht_select(ht_tensor tensor, int axis, int64_t index)
{
    if (check_axis(__func__, &tensor, &axis) != HT_OK)
        return ht_failed_view();
    if (index < 0 || index >= tensor.shape[axis])
        return REFUSE_VIEW(__func__, "index %" PRId64 " is not within axis %d, of length %" PRId64,
                           index, axis, tensor.shape[axis]);
    slice(__func__, &tensor, axis, index, index + 1);
    for (tensor.rank--; axis < tensor.rank; axis++)
        copy_axis(&tensor, axis, &tensor, axis + 1);
    return tensor;
}

ht_tensor ht_transpose(ht_tensor tensor, int axis_a, int axis_b)
{
    if (check_axis(__func__, &tensor, &axis_a) != HT_OK ||
        check_axis(__func__, &tensor, &axis_b) != HT_OK)
        return ht_failed_view();
    ht_tensor transposed = tensor;
    copy_axis(&transposed, axis_a, &tensor, axis_b);
    copy_axis(&transposed, axis_b, &tensor, axis_a);
    return transposed;
}

/* `block` covers the last two axes; NULL is one scale per element, with broadcasting. */
static ht_status attach_scales(const char *helper, ht_tensor *data, const ht_tensor *scale,
                               const int64_t block[2])
{
    HT_TRY(ht_check_plain(helper, "data", data, HT_SCALED_TYPES));
    HT_TRY(ht_check_plain(helper, "scale", scale, HT_SCALE_TYPES));
    if (block && data->rank < 2)
        return HT_FAIL(HT_BAD_VALUE, helper, "blocks cover two axes but data has %d", data->rank);
    bool single = !block && ht_element_count(scale) == 1;
    if (!single && scale->rank != data->rank)
        return HT_FAIL(HT_BAD_VALUE, helper, "scale has rank %d but data has rank %d", scale->rank,
                       data->rank);

    data->scales = (ht_scales){.data = scale->data, .dtype = scale->dtype};
    for (int axis = 0; axis < data->rank; axis++) {
        bool blocked = block && axis >= data->rank - 2;
        int64_t size = blocked ? block[axis - (data->rank - 2)] : 1;
        if (size < 1 && size != HT_WHOLE_AXIS)
            return HT_FAIL(HT_BAD_VALUE, helper, "a block's side is %" PRId64, size);
        int64_t wanted = size == HT_WHOLE_AXIS ? 1 : ht_ceil_div(data->shape[axis], size);
        int64_t given = single ? 1 : scale->shape[axis];
        if (given != wanted && (blocked || given != 1) && data->shape[axis] > 0)
            return HT_FAIL(HT_BAD_VALUE, helper,
                           "scale is %s but data of shape %s needs %" PRId64 " on axis %d",
                           ht_shape_text(scale->rank, scale->shape).text,
                           ht_shape_text(data->rank, data->shape).text, wanted, axis);
        data->scales.strides[axis] = given > 1 ? scale->strides[axis] : 0;
        data->scales.block[axis] = given > 1 ? ht_max(size, 1) : 1;
    }
    return HT_OK;
}

ht_tensor ht_scaled(ht_tensor data, ht_tensor scale)
{
    return attach_scales(__func__, &data, &scale, NULL) == HT_OK ? data : ht_failed_view();
}

ht_tensor ht_block_scaled(ht_tensor data, ht_tensor scale, int64_t block_rows,
                          int64_t block_columns)
{
    const int64_t block[] = {block_rows, block_columns};
    return attach_scales(__func__, &data, &scale, block) == HT_OK ? data : ht_failed_view();
}

ht_tensor ht_scales_view(const ht_tensor *tensor)
{
    const ht_scales *scales = &tensor->scales;
    ht_tensor view = {.data = scales->data, .dtype = scales->dtype, .rank = tensor->rank};
    for (int axis = 0; axis < tensor->rank; axis++) {
        view.shape[axis] = ht_scales_along(tensor, axis);
        view.strides[axis] = scales->strides[axis];
    }
    return view;
}

bool ht_broadcast(ht_tensor *stretched, const ht_tensor *tensor, int rank, const int64_t *shape)
{
    int added = rank - tensor->rank;
    if (added < 0)
        return false;
    stretched->data = tensor->data;
    stretched->dtype = tensor->dtype;
    stretched->rank = rank;
    stretched->scales.data = tensor->scales.data;
    stretched->scales.dtype = tensor->scales.dtype;
    stretched->scales.cut = tensor->scales.cut;
    for (int axis = 0; axis < rank; axis++) {
        int64_t extent = axis < added ? 1 : tensor->shape[axis - added];
        if (extent != 1 && extent != shape[axis])
            return false;
        if (extent != 1) {
            copy_axis(stretched, axis, tensor, axis - added);
            continue;
        }
        stretched->shape[axis] = shape[axis];
        stretched->strides[axis] = 0;
        stretched->scales.strides[axis] = stretched->scales.origin[axis] = 0;
        stretched->scales.block[axis] = 1;
    }
    return true;
}

void ht_unravel(int64_t *index, int64_t flat, int rank, const int64_t *shape)
{
    for (int axis = rank - 1; axis >= 0; axis--) {
        index[axis] = flat < shape[axis] ? flat : flat % shape[axis];
        flat = flat < shape[axis] ? 0 : flat / shape[axis];
    }
}
