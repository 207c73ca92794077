/* Views that the library makes of checked tensors. */
#pragma once

#include <halftile/tensor.h>

/* What a public helper returns when it fails, marked by its rank. It keeps the message just set,
 * as ht_view_failure(), for the operation that is later given the view. */
enum {
    HT_FAILED_VIEW = -1
};
ht_tensor ht_failed_view(void);
const char *ht_view_failure(void);

static inline int64_t ht_element_count(const ht_tensor *tensor)
{
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        count *= tensor->shape[axis];
    return count;
}

/* The length of the axis that is `from_end` before the last, or 1 if there is none. */
static inline int64_t ht_length_of(const ht_tensor *tensor, int from_end)
{
    return from_end < tensor->rank ? tensor->shape[tensor->rank - 1 - from_end] : 1;
}

/* Of the element at `index`, among all the rows along the last axis. */
static inline int64_t ht_row_number(const ht_tensor *tensor, const int64_t *index)
{
    int64_t row = 0;
    for (int axis = 0; axis < tensor->rank - 1; axis++)
        row = row * tensor->shape[axis] + index[axis];
    return row;
}

static inline int64_t ht_scales_along(const ht_tensor *tensor, int64_t axis)
{
    const ht_scales *scales = &tensor->scales;
    int64_t extent = tensor->shape[axis], block = scales->block[axis];
    if (extent == 0 || scales->strides[axis] == 0)
        return extent > 0;
    return block == 1 ? extent : (scales->origin[axis] + extent - 1) / block + 1;
}

/* The scales that a scaled tensor uses, as a tensor of its rank. */
ht_tensor ht_scales_view(const ht_tensor *tensor);

/* Stretches `tensor` to a shape by NumPy's rule, with strides of 0. False where it does not fit. */
bool ht_broadcast(ht_tensor *stretched, const ht_tensor *tensor, int rank, const int64_t *shape);

/* The row-major index of element `flat` in a shape. */
void ht_unravel(int64_t *index, int64_t flat, int rank, const int64_t *shape);
