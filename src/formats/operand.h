/* Turns an operation's checked tensors and rounding into the matrices and encodings of kernels. */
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

/* Takes the tensor as rows along its last axis, and gives up to `rows` of them from `first` on: as
 * many as are evenly spaced. */
void ht_place_rows(ht_matrix *run, const ht_tensor *tensor, int64_t first, int64_t rows,
                   int64_t column, int64_t columns);

/* An element of a tensor of HT_INTEGER_TYPES. */
int64_t ht_integer_at(const ht_tensor *tensor, const int64_t *index);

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
