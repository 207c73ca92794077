#include "core/axes.h"

static void move_axis(ht_tensor *tensor, int to, int from)
{
    tensor->shape[to] = tensor->shape[from];
    tensor->strides[to] = tensor->strides[from];
    tensor->scales.strides[to] = tensor->scales.strides[from];
    tensor->scales.block[to] = tensor->scales.block[from];
    tensor->scales.origin[to] = tensor->scales.origin[from];
}

static bool continues(const int64_t *strides, int outer, int64_t inner_extent)
{
    int64_t reach;
    return !__builtin_mul_overflow(strides[outer + 1], inner_extent, &reach) &&
           reach == strides[outer];
}

static bool can_merge(const ht_tensor *tensor, int outer)
{
    const ht_scales *scales = &tensor->scales;
    int64_t extent = tensor->shape[outer + 1];
    if (!continues(tensor->strides, outer, extent))
        return false;
    return !scales->data || (continues(scales->strides, outer, extent) &&
                             (scales->strides[outer + 1] == 0 ||
                              (scales->block[outer] == 1 && scales->block[outer + 1] == 1)));
}

void ht_merge_axes(ht_tensor *tensor, int first, int last)
{
    for (int outer = last - 1; outer >= first; outer--) {
        if (tensor->shape[outer + 1] != 1) {
            if (tensor->shape[outer] != 1 && !can_merge(tensor, outer))
                continue;
            tensor->shape[outer + 1] *= tensor->shape[outer];
            move_axis(tensor, outer, outer + 1);
        }
        tensor->rank--;
        for (int axis = outer + 1; axis < tensor->rank; axis++)
            move_axis(tensor, axis, axis + 1);
    }
}

static void swap(int64_t *values, int first)
{
    int64_t value = values[first];
    values[first] = values[first + 1];
    values[first + 1] = value;
}

void ht_swap_last_axes(ht_tensor *tensor)
{
    int first = tensor->rank - 2;
    swap(tensor->shape, first);
    swap(tensor->strides, first);
    swap(tensor->scales.strides, first);
    swap(tensor->scales.block, first);
    swap(tensor->scales.origin, first);
}

void ht_insert_axis(ht_tensor *tensor, int axis)
{
    for (int to = tensor->rank++; to > axis; to--)
        move_axis(tensor, to, to - 1);
    tensor->shape[axis] = tensor->scales.block[axis] = 1;
    tensor->strides[axis] = tensor->scales.strides[axis] = tensor->scales.origin[axis] = 0;
}

void ht_merge_rows(ht_tensor *tensor)
{
    if (tensor->rank == 1)
        ht_insert_axis(tensor, 0);
    ht_merge_axes(tensor, 0, tensor->rank - 2);
}
