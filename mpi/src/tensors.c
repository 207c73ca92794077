#include "tensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Far beyond any memory, and small enough that sums over ranks and axes cannot overflow. */
#define MAX_EXTENT (INT64_C(1) << 48)

static bool has_sane_size(const ht_tensor *tensor)
{
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        int64_t length = tensor->shape[axis], reach = 0;
        if (length < 0 || __builtin_mul_overflow(count, larger(length, 1), &count) ||
            __builtin_mul_overflow(larger(length - 1, 0), tensor->strides[axis], &reach) ||
            count > MAX_EXTENT || reach > MAX_EXTENT || reach < -MAX_EXTENT)
            return false;
    }
    return true;
}

bool ht_mpi_check_tensor(ht_mpi_group *group, const char *name, const ht_tensor *tensor)
{
    if (!tensor)
        return REFUSE(group, "%s is NULL", name);
    if (ht_dtype_size(tensor->dtype) == 0)
        return REFUSE(group, "%s has no type, as when a view was made from bad arguments", name);
    if (tensor->rank < 0 || tensor->rank > HT_MAX_RANK)
        return REFUSE(group, "%s has %d axes", name, tensor->rank);
    if (!has_sane_size(tensor))
        return REFUSE(group, "%s has a negative length, or is too large", name);
    if (!tensor->data && ht_mpi_count(tensor) > 0)
        return REFUSE(group, "%s has no data", name);
    return true;
}

/* Whether each axis steps over all that the axes with smaller strides cover. */
static bool axes_nest(const ht_tensor *tensor)
{
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] == 1)
            continue;
        int64_t stride = llabs(tensor->strides[axis]), covered = 0;
        for (int other = 0; other < tensor->rank; other++)
            if (other != axis && tensor->shape[other] > 1 &&
                llabs(tensor->strides[other]) <= stride)
                covered += (tensor->shape[other] - 1) * llabs(tensor->strides[other]);
        if (stride <= covered)
            return false;
    }
    return true;
}

bool ht_mpi_check_result(ht_mpi_group *group, const char *name, const ht_tensor *tensor)
{
    if (!ht_mpi_check_tensor(group, name, tensor))
        return false;
    if (tensor->scales.data)
        return REFUSE(group, "%s has scales, which only ht_quantize writes", name);
    if (ht_mpi_count(tensor) > 0 && !axes_nest(tensor))
        return REFUSE(group, "%s overlaps itself, or its axes interleave", name);
    return true;
}

/* One past the highest address for `direction` 1, and the lowest for -1. */
static uintptr_t edge(const ht_tensor *tensor, int direction)
{
    int64_t elements = direction > 0;
    for (int axis = 0; axis < tensor->rank; axis++) {
        int64_t reach = (tensor->shape[axis] - 1) * tensor->strides[axis];
        elements += reach * direction > 0 ? reach : 0;
    }
    return (uintptr_t)tensor->data + (uintptr_t)elements * ht_dtype_size(tensor->dtype);
}

bool ht_mpi_ranges_meet(const ht_tensor *a, const ht_tensor *b)
{
    return ht_mpi_count(a) > 0 && ht_mpi_count(b) > 0 && edge(a, -1) < edge(b, 1) &&
           edge(b, -1) < edge(a, 1);
}

int64_t ht_mpi_count(const ht_tensor *tensor)
{
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        count *= tensor->shape[axis];
    return count;
}

/* The elements in the last axes that lie densely; `*axes` becomes the number before those. */
static int64_t dense_run(const ht_tensor *a, const ht_tensor *b, int *axes)
{
    int64_t run = 1;
    for (*axes = a->rank; *axes > 0; --*axes) {
        int axis = *axes - 1;
        if (a->shape[axis] != 1 && (a->strides[axis] != run || b->strides[axis] != run))
            break;
        run *= a->shape[axis];
    }
    return run;
}

bool ht_mpi_is_dense(const ht_tensor *tensor)
{
    int axes = 0;
    dense_run(tensor, tensor, &axes);
    return axes == 0;
}

void ht_mpi_copy(const ht_tensor *to, const ht_tensor *from)
{
    int axes = 0;
    int64_t run = dense_run(to, from, &axes), size = (int64_t)ht_dtype_size(from->dtype);
    int64_t index[HT_MAX_RANK] = {0}, source = 0, target = 0;
    for (int64_t left = ht_mpi_count(from); left > 0; left -= run) {
        memcpy((char *)to->data + target * size, (const char *)from->data + source * size,
               (size_t)(run * size));
        for (int axis = axes - 1; axis >= 0; axis--) {
            int64_t steps = index[axis] + 1 < from->shape[axis] ? 1 : -index[axis];
            index[axis] += steps;
            source += steps * from->strides[axis];
            target += steps * to->strides[axis];
            if (steps == 1)
                break;
        }
    }
}

uint64_t ht_mpi_digest(const void *bytes, size_t count)
{
    uint64_t digest = count + 1;
    for (size_t at = 0; at < count; at += sizeof digest) {
        uint64_t word = 0;
        if (count - at >= sizeof word)
            memcpy(&word, (const char *)bytes + at, sizeof word);
        else
            memcpy(&word, (const char *)bytes + at, count - at);
        digest = (digest ^ word) * UINT64_C(0x9E3779B97F4A7C15);
        digest ^= digest >> 29;
    }
    return digest;
}

void ht_mpi_state_values(ht_mpi_group *group, const char *name, const ht_tensor *tensor)
{
    uint64_t digest = 0;
    int64_t count = tensor ? ht_mpi_count(tensor) : 0;
    float *values = tensor ? ht_mpi_reserve(group, FOR_DIGEST, count, sizeof *values) : NULL;
    if (values) {
        ht_tensor wide = ht_view(values, HT_F32, tensor->rank, tensor->shape);
        if (ht_mpi_passed(group, ht_cast(group->context, &wide, tensor, NULL)))
            digest = ht_mpi_digest(values, (size_t)count * sizeof *values);
    }
    ht_mpi_state(group, name, DIGEST, (int64_t)digest);
}
