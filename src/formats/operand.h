/* From an operation's checked arguments to what kernels take. */
#pragma once

#include "core/check.h"
#include "core/view.h"
#include "formats/kernels/matrix.h"

/* Stands for an axis of length 1 that the tensor does not have. */
enum {
    HT_NO_AXIS = -1
};

static inline ht_scale_axis ht_scale_axis_of(const ht_scales *scales, int axis)
{
    if (axis == HT_NO_AXIS)
        return (ht_scale_axis){.block = 1};
    return (ht_scale_axis){.stride = scales->strides[axis] * ht_element_bytes(scales->dtype),
                           .block = scales->block[axis],
                           .origin = scales->origin[axis]};
}

/* The matrix along two axes of a tensor that starts at `index`, which has an entry for every axis;
 * NULL is all zeros. Its rows and columns run to the ends of their axes. */
ht_matrix ht_matrix_at(const ht_tensor *tensor, const int64_t *index, int row_axis,
                       int column_axis);

/* The same in place, as copying a matrix that was just made stalls the processor. */
void ht_place_matrix(ht_matrix *matrix, const ht_tensor *tensor, const int64_t *index, int row_axis,
                     int column_axis);

/* As many of `rows` rows along the last axis, from row-major row `first` on, as are evenly spaced.
 */
void ht_place_rows(ht_matrix *run, const ht_tensor *tensor, int64_t first, int64_t rows,
                   int64_t column, int64_t columns);

/* The row-major index of element `flat` in a shape. */
void ht_unravel(int64_t *index, int64_t flat, int rank, const int64_t *shape);

/* "partials[3]", which is slow to make: check an item without it, and again with it on failure. */
typedef struct ht_item_name {
    char text[40];
} ht_item_name;
ht_item_name ht_name_item(const char *list, size_t index);

ht_status ht_check_has_rows(const char *operation, const char *name, const ht_tensor *tensor);

static inline ht_status ht_check_rounding(const char *operation, const ht_rounding *rounding)
{
    return ht_check_choice(operation, "saturate", (int)rounding->saturate, HT_SATURATE_OFF);
}

/* Advances the stream past `out`, so call it only once nothing can fail. The encoding is for out's
 * first element, with rows along its last axis. */
static inline ht_encoding ht_start_encoding(const ht_rounding *rounding, const ht_tensor *out)
{
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): ht_check_result has refused NULL
    uint64_t columns = out->rank > 0 ? (uint64_t)out->shape[out->rank - 1] : 1;
    ht_encoding encoding = {.saturate = rounding->saturate, .row_pitch = columns};
    ht_stream *stream = rounding->stochastic;
    if (stream) {
        encoding.stochastic = out->dtype != HT_F32;
        encoding.seed = stream->seed;
        encoding.position =
            __atomic_fetch_add(&stream->offset, (uint64_t)ht_element_count(out), __ATOMIC_RELAXED);
    }
    return encoding;
}
