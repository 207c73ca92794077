/* Checks tensors: a quick test passes nearly all, and a full one names the fault in the rest. */
#include "core/check.h"

#include "core/common.h"
#include "core/overlap.h"
#include "core/view.h"

#include <stdio.h>

static ht_text types_text(uint64_t types)
{
    ht_text shown = {""};
    size_t used = 0;
    for (int dtype = 0; types; dtype++) {
        if (!(types & HT_ONLY(dtype)))
            continue;
        types ^= HT_ONLY(dtype);
        const char *joint = types ? ", " : " or ";
        used += (size_t)snprintf(shown.text + used, sizeof shown.text - used, "%s%s",
                                 used ? joint : "", ht_dtype_name((ht_dtype)dtype));
    }
    return shown;
}

static bool is_among(ht_dtype dtype, uint64_t types)
{
    return (unsigned)dtype < 64 && (types >> dtype & 1);
}

static ht_status check_type(const char *operation, const char *name, const char *part,
                            ht_dtype dtype, uint64_t types)
{
    if (is_among(dtype, types))
        return HT_OK;
    const char *given = ht_dtype_name(dtype);
    return HT_FAIL(HT_BAD_TYPE, operation, "%s%s has %s%s, but must be %s", name, part,
                   given ? "type " : "no known type", given ? given : "", types_text(types).text);
}

static bool within_limit(int64_t value)
{
    return value >= -HT_MAX_EXTENT && value <= HT_MAX_EXTENT;
}

static ht_status check_extent(const char *operation, const char *name, const ht_tensor *tensor)
{
    int64_t count = 1, reach = 0;
    bool empty = false;
    for (int axis = 0; axis < tensor->rank; axis++) {
        int64_t extent = tensor->shape[axis], step;
        if (extent < 0)
            return HT_FAIL(HT_BAD_VALUE, operation, "%s has the negative shape %s", name,
                           ht_shape_text(tensor->rank, tensor->shape).text);
        empty |= extent == 0;
        extent = ht_max(extent, 1);
        if (__builtin_mul_overflow(count, extent, &count) || !within_limit(count) ||
            !within_limit(tensor->strides[axis]) ||
            __builtin_mul_overflow(extent - 1, tensor->strides[axis], &step) ||
            !within_limit(step) || (reach += ht_abs(step)) > HT_MAX_EXTENT / 8)
            return HT_FAIL(HT_BAD_VALUE, operation,
                           "the size of %s overflows: its shape is %s and its strides %s", name,
                           ht_shape_text(tensor->rank, tensor->shape).text,
                           ht_shape_text(tensor->rank, tensor->strides).text);
    }
    if (!tensor->data && !empty)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s has elements but its data is NULL", name);
    return HT_OK;
}

static ht_status check_scales(const char *operation, const char *name, const ht_tensor *tensor)
{
    const ht_scales *scales = &tensor->scales;
    if (!(HT_ONLY(tensor->dtype) & HT_SCALED_TYPES))
        return HT_FAIL(HT_BAD_TYPE, operation, "%s has type %s, which takes no scales", name,
                       ht_dtype_name(tensor->dtype));
    HT_TRY(check_type(operation, name, "'s scale", scales->dtype, HT_SCALE_TYPES));
    for (int axis = 0; axis < tensor->rank; axis++)
        if (scales->origin[axis] < 0 || scales->origin[axis] >= scales->block[axis] ||
            scales->block[axis] > HT_MAX_EXTENT)
            return HT_FAIL(HT_BAD_VALUE, operation,
                           "%s's scales have block %" PRId64 " and origin %" PRId64 " on axis %d",
                           name, scales->block[axis], scales->origin[axis], axis);
    ht_tensor view = ht_scales_view(tensor);
    return check_extent(operation, "a tensor of scales", &view);
}

static __attribute__((noinline)) ht_status examine(const char *operation, const char *name,
                                                   const ht_tensor *tensor, uint64_t types)
{
    if (!tensor)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s is NULL", name);
    if (tensor->rank == HT_FAILED_VIEW && tensor->dtype == HT_NO_TYPE)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s is a view that could not be made (%s)", name,
                       ht_view_failure());
    if (tensor->rank < 0 || tensor->rank > HT_MAX_RANK)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s has rank %d, outside 0 to %d", name,
                       tensor->rank, HT_MAX_RANK);
    HT_TRY(check_type(operation, name, "", tensor->dtype, types));
    HT_TRY(check_extent(operation, name, tensor));
    return tensor->scales.data ? check_scales(operation, name, tensor) : HT_OK;
}

/* With no number that is negative or has more bits than this, nothing can overflow. */
enum {
    MODEST_BITS = 25
};

/* Whether a tensor is plainly sound, its scales aside, and so needs no full examination. */
static inline bool is_modest(const ht_tensor *tensor, uint64_t types)
{
    if (!tensor || !tensor->data || (unsigned)tensor->rank > HT_MAX_RANK ||
        !is_among(tensor->dtype, types))
        return false;
    uint64_t count = 1, bits = 0;
    for (int64_t axis = 0; axis < tensor->rank; axis++) {
        count *= (uint64_t)tensor->shape[axis];
        bits |= count | ((uint64_t)tensor->shape[axis] - 1) | (uint64_t)tensor->strides[axis];
    }
    return bits >> MODEST_BITS == 0;
}

/* An axis then has no more scales than elements. */
static inline bool has_modest_scales(const ht_tensor *tensor)
{
    const ht_scales *scales = &tensor->scales;
    uint64_t bits = 0;
    for (int64_t axis = 0; axis < tensor->rank; axis++) {
        uint64_t block = (uint64_t)scales->block[axis], origin = (uint64_t)scales->origin[axis];
        bits |= origin | (block - 1 - origin) | (uint64_t)scales->strides[axis];
    }
    return bits >> MODEST_BITS == 0 && is_among(tensor->dtype, HT_SCALED_TYPES) &&
           is_among(scales->dtype, HT_SCALE_TYPES);
}

ht_status ht_check_tensor(const char *operation, const char *name, const ht_tensor *tensor,
                          uint64_t types)
{
    if (is_modest(tensor, types) && (!tensor->scales.data || has_modest_scales(tensor)))
        return HT_OK;
    return examine(operation, name, tensor, types);
}

static __attribute__((noinline)) ht_status examine_plain(const char *operation, const char *name,
                                                         const ht_tensor *tensor, uint64_t types,
                                                         bool is_result)
{
    HT_TRY(examine(operation, name, tensor, types));
    if (tensor->scales.data)
        return HT_FAIL(HT_BAD_TYPE, operation, "%s cannot have scales", name);
    return is_result ? ht_check_no_self_overlap(operation, name, tensor) : HT_OK;
}

ht_status ht_check_values_or_int8(const char *operation, const char *name, const ht_tensor *tensor)
{
    HT_TRY(ht_check_tensor(operation, name, tensor, HT_SCALED_TYPES));
    if (tensor->dtype == HT_I8 && !tensor->scales.data && ht_element_count(tensor) > 0)
        return HT_FAIL(HT_BAD_TYPE, operation, "%s has type int8, and so must have scales", name);
    return HT_OK;
}

ht_status ht_check_plain(const char *operation, const char *name, const ht_tensor *tensor,
                         uint64_t types)
{
    if (is_modest(tensor, types) && !tensor->scales.data)
        return HT_OK;
    return examine_plain(operation, name, tensor, types, false);
}

ht_status ht_check_result(const char *operation, const char *name, const ht_tensor *tensor,
                          uint64_t types)
{
    if (is_modest(tensor, types) && !tensor->scales.data)
        return ht_check_no_self_overlap(operation, name, tensor);
    return examine_plain(operation, name, tensor, types, true);
}

void ht_report_shape(const char *operation, const char *name, const ht_tensor *tensor, int rank,
                     const int64_t *shape)
{
    ht_set_error(operation, "%s has shape %s but must have %s", name,
                 ht_shape_text(tensor->rank, tensor->shape).text, ht_shape_text(rank, shape).text);
}

ht_status ht_check_broadcast(const char *operation, const char *name, ht_tensor *stretched,
                             const ht_tensor *tensor, uint64_t types, int rank,
                             const int64_t *shape)
{
    HT_TRY(ht_check_tensor(operation, name, tensor, types));
    if (ht_broadcast(stretched, tensor, rank, shape))
        return HT_OK;
    return HT_FAIL(HT_BAD_VALUE, operation, "%s has shape %s, which does not broadcast to %s", name,
                   ht_shape_text(tensor->rank, tensor->shape).text,
                   ht_shape_text(rank, shape).text);
}

ht_item_name ht_name_item(const char *list, size_t index)
{
    ht_item_name name;
    snprintf(name.text, sizeof name.text, "%s[%zu]", list, index);
    return name;
}

ht_status ht_check_has_rows(const char *operation, const char *name, const ht_tensor *tensor)
{
    if (tensor->rank > 0)
        return HT_OK;
    return HT_FAIL(HT_BAD_VALUE, operation, "%s has rank 0, but must have columns", name);
}
