#include "formats/quantized.h"

#include "core/check.h"
#include "core/overlap.h"
#include "core/view.h"

#include <stdio.h>
#include <string.h>

/* "w's scales", which is slow to make: see ht_item_name. */
static ht_item_name name_of(const char *name, const char *part)
{
    ht_item_name whole = {""};
    if (name)
        snprintf(whole.text, sizeof whole.text, "%s's %s", name, part);
    return whole;
}

static ht_status find_format(const char *operation, const char *name, ht_low_bit_format *found,
                             const char *wanted)
{
    for (*found = 0; wanted && *found < HT_LOW_BIT_FORMATS; ++*found)
        if (strcmp(ht_low_bit_formats[*found].name, wanted) == 0)
            return HT_OK;
    char names[10 * HT_LOW_BIT_FORMATS];
    for (int format = 0, used = 0; format < HT_LOW_BIT_FORMATS; format++)
        used += snprintf(names + used, sizeof names - (size_t)used, "%s%.7s", used ? ", " : "",
                         ht_low_bit_formats[format].name);
    return HT_FAIL(HT_BAD_VALUE, operation, "%s is \"%.40s\", but must be one of: %s",
                   name_of(name, "format").text, wanted ? wanted : "", names);
}

/* For a tensor [..., N, columns] of rank 2 or 3. */
static ht_plane plane_of(const void *data, ht_dtype dtype, int rank, const int64_t *strides)
{
    int64_t bytes = ht_element_bytes(dtype);
    return (ht_plane){(char *)data, dtype, rank > 2 ? strides[0] * bytes : 0,
                      strides[rank - 2] * bytes, strides[rank - 1] * bytes};
}

static ht_status check_codes(const char *operation, const char *name, ht_low_bit *made,
                             const ht_quantized *w)
{
    const ht_low_bit_traits *traits = &ht_low_bit_formats[made->format];
    const ht_tensor *codes = &w->codes;
    ht_item_name shown = name_of(name, "codes");
    HT_TRY(ht_check_plain(operation, shown.text, codes,
                          HT_ONLY(made->format == HT_INT8 ? HT_I8 : HT_U8)));
    int rank = codes->rank;
    if (rank != 2 && rank != 3)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "%s have shape %s, but must be [N, bytes] or [E, N, bytes]", shown.text,
                       ht_shape_text(rank, codes->shape).text);
    if (w->columns < 0 || w->columns > HT_MAX_EXTENT ||
        (traits->group && w->columns % traits->block != 0))
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "%s are %" PRId64 ", which is no whole number of %s's blocks of %d",
                       name_of(name, "columns").text, w->columns, traits->name,
                       traits->group ? traits->block : 1);
    int64_t given = codes->shape[rank - 1], bytes = ht_low_bit_bytes(made->format, w->columns);
    bool may_pad = made->format == HT_INT4 || made->format == HT_UINT8;
    if (given != bytes && !(may_pad && given == ht_round_up(bytes, 4)))
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "%s have %" PRId64 " bytes in a row, but %" PRId64
                       " columns of %s take %" PRId64,
                       shown.text, given, w->columns, traits->name, bytes);
    made->matrices = rank > 2 ? codes->shape[0] : 1;
    made->rows = codes->shape[rank - 2];
    made->columns = w->columns;
    made->codes = plane_of(codes->data, codes->dtype, rank, codes->strides);
    made->codes.column_stride = 1;
    if (given > 1 && made->matrices * made->rows > 0 && codes->strides[rank - 1] != 1)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "%s have strides %s, but a row's bytes must lie side by side", shown.text,
                       ht_shape_text(rank, codes->strides).text);
    return HT_OK;
}

static int64_t whole_row(int64_t columns)
{
    return ht_round_up(ht_max(columns, 1), HT_PART);
}

static ht_status check_group(const char *operation, const char *name, ht_low_bit *made,
                             int64_t group)
{
    const ht_low_bit_traits *traits = &ht_low_bit_formats[made->format];
    made->group = traits->group           ? traits->group
                  : group < made->columns ? group
                                          : whole_row(made->columns);
    if (traits->group && group != 0 && group != traits->group)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s is %" PRId64 ", but %s has groups of %d",
                       name_of(name, "group").text, group, traits->name, traits->group);
    if (made->group <= 0 || made->group % HT_FINEST_GROUP != 0)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "%s is %" PRId64 ", but must be a multiple of %d, or all %" PRId64
                       " columns",
                       name_of(name, "group").text, group, HT_FINEST_GROUP, made->columns);
    return HT_OK;
}

/* A tensor with an element for each group. With no `types`, the format has none. */
static ht_status check_plane(const char *operation, const char *name, ht_plane *plane,
                             const ht_tensor *tensor, uint64_t types, const ht_low_bit *made,
                             const ht_quantized *w)
{
    *plane = (ht_plane){0};
    if (!types && tensor->dtype == HT_NO_TYPE && tensor->rank == 0)
        return HT_OK;
    if (!types)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s cannot be given for %s", name, w->format);
    int rank = w->codes.rank;
    const int64_t shape[] = {made->matrices, made->rows, ht_group_count(made)};
    HT_TRY(ht_check_plain(operation, name, tensor, types));
    HT_TRY(ht_check_shape(operation, name, tensor, rank, shape + 3 - rank));
    *plane = plane_of(tensor->data, tensor->dtype, rank, tensor->strides);
    return HT_OK;
}

static ht_status check_tensor_scale(const char *operation, const char *name, ht_low_bit *made,
                                    const ht_quantized *w)
{
    if (made->format != HT_NVFP4)
        return check_plane(operation, name, &made->tensor_scales, &w->tensor_scale, 0, made, w);
    if (w->tensor_scale.dtype == HT_NO_TYPE && w->tensor_scale.rank == 0)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s must be given for %s", name, w->format);
    ht_tensor all;
    int rank = w->codes.rank;
    HT_TRY(ht_check_plain(operation, name, &w->tensor_scale, HT_ONLY(HT_F32)));
    HT_TRY(ht_check_broadcast(operation, name, &all, &w->tensor_scale, HT_ONLY(HT_F32), rank - 1,
                              w->codes.shape));
    all.strides[rank - 1] = 0;
    made->tensor_scales = plane_of(all.data, HT_F32, rank, all.strides);
    return HT_OK;
}

static ht_status check(const char *operation, const char *name, ht_low_bit *made,
                       const ht_quantized *w)
{
    made->strip_bytes = 0;
    HT_TRY(find_format(operation, name, &made->format, w->format));
    HT_TRY(check_codes(operation, name, made, w));
    HT_TRY(check_group(operation, name, made, w->group));
    bool has_scales = !ht_has_flag(made->format, HT_OWN_SCALES);
    bool has_zeros = !ht_low_bit_formats[made->format].group &&
                     (w->zeros.dtype != HT_NO_TYPE || w->zeros.rank != 0);
    if (has_scales && w->scales.dtype == HT_NO_TYPE && w->scales.rank == 0)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s must be given for %s",
                       name_of(name, "scales").text, w->format);
    HT_TRY(check_plane(operation, name_of(name, "scales").text, &made->scales, &w->scales,
                       has_scales ? HT_SCALE_TYPES | HT_ONLY(HT_E4M3FN) : 0, made, w));
    HT_TRY(check_plane(operation, name_of(name, "zeros").text, &made->zeros, &w->zeros,
                       has_zeros ? HT_ONLY(w->codes.dtype) : 0, made, w));
    return check_tensor_scale(operation, name_of(name, "tensor_scale").text, made, w);
}

ht_status ht_check_quantized(const char *operation, const char *name, ht_low_bit *checked,
                             const ht_quantized *w)
{
    if (!w)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s is NULL", name);
    return check(operation, NULL, checked, w) == HT_OK ? HT_OK : check(operation, name, checked, w);
}

ht_status ht_validate_quantized(const ht_quantized *w)
{
    ht_low_bit checked;
    return ht_check_quantized(__func__, "w", &checked, w);
}

int ht_quantized_shape(int64_t shape[HT_MAX_RANK], const ht_quantized *w)
{
    memcpy(shape, w->codes.shape, sizeof w->codes.shape);
    shape[w->codes.rank - 1] = w->columns;
    return w->codes.rank;
}

ht_status ht_check_apart_from_quantized(const char *operation, const char *result_name,
                                        const ht_tensor *result, const char *name,
                                        const ht_quantized *w)
{
    const ht_tensor *parts[] = {&w->codes, &w->scales, &w->zeros, &w->tensor_scale};
    for (size_t i = 0; i < sizeof parts / sizeof parts[0]; i++)
        if (parts[i]->dtype != HT_NO_TYPE)
            HT_TRY(ht_check_apart(operation, result_name, result, name, parts[i]));
    return HT_OK;
}

bool ht_view_as_low_bit(ht_low_bit *view, const ht_tensor *int8)
{
    const ht_scales *scales = &int8->scales;
    int rank = int8->rank, last = rank - 1;
    *view = (ht_low_bit){HT_INT8,
                         rank > 2 ? int8->shape[0] : 1,
                         int8->shape[last - 1],
                         int8->shape[last],
                         whole_row(int8->shape[last]),
                         .codes = plane_of(int8->data, HT_I8, rank, int8->strides)};
    if (int8->strides[last] != 1 && int8->strides[last - 1] != 1)
        return false;
    if (!scales->data)
        return true;
    view->scales = plane_of(scales->data, scales->dtype, rank, scales->strides);
    for (int axis = 0; axis < last; axis++)
        if (scales->block[axis] > 1 && ht_scales_along(int8, axis) > 1)
            return false;
    view->scales.matrix_stride *= scales->block[0] == 1;
    view->scales.row_stride *= scales->block[last - 1] == 1;
    if (ht_scales_along(int8, last) <= 1)
        return true;
    view->group = scales->block[last];
    return scales->origin[last] == 0 && view->group % HT_FINEST_GROUP == 0;
}
