#include "matmul/weights.h"

#include "core/check.h"

#include <stdio.h>
#include <string.h>

static ht_status find_format(const char *operation, ht_weight_format *found, const char *name)
{
    for (*found = 0; name && *found < HT_WEIGHT_FORMATS; ++*found)
        if (ht_weight_formats[*found].name && strcmp(ht_weight_formats[*found].name, name) == 0)
            return HT_OK;
    char names[16 * HT_WEIGHT_FORMATS];
    for (int format = 0, used = 0; format < HT_WEIGHT_FORMATS; format++)
        if (ht_weight_formats[format].name)
            used += snprintf(names + used, sizeof names - (size_t)used, "%s\"%.12s\"",
                             used ? ", " : "", ht_weight_formats[format].name);
    return HT_FAIL(HT_BAD_VALUE, operation, "w's format is \"%.40s\", but must be one of: %s",
                   name ? name : "", names);
}

ht_status ht_check_quantized(const char *operation, ht_weights *weights, ht_tensor *bytes,
                             const ht_quantized *w)
{
    if (!w)
        return HT_FAIL(HT_BAD_VALUE, operation, "w is NULL");
    ht_weight_format format;
    HT_TRY(find_format(operation, &format, w->format));
    const ht_weight_traits *traits = &ht_weight_formats[format];
    /* The shape as the caller gave it, so that messages show that one. */
    ht_tensor codes = {(void *)w->codes, traits->type, 2, .shape = {w->shape[0], w->shape[1]}};
    HT_TRY(ht_check_tensor(operation, "w", &codes, HT_VALUE_TYPES));
    if (w->shape[1] % traits->group != 0)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "w has %" PRId64 " columns, which do not divide into %s's groups of %d",
                       w->shape[1], traits->name, traits->group);
    int64_t groups = w->shape[1] / traits->group, row_bytes = ht_code_bytes(format, w->shape[1]);
    if (w->shape[0] > 1 && w->row_bytes > -row_bytes && w->row_bytes < row_bytes)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "w's row_bytes is %" PRId64 ", but a row's codes take %" PRId64,
                       w->row_bytes, row_bytes);
    *bytes = (ht_tensor){
        codes.data, codes.dtype, 2, {w->shape[0], row_bytes}, .strides = {w->row_bytes, 1}};
    HT_TRY(ht_check_tensor(operation, "w", bytes, HT_VALUE_TYPES));
    HT_TRY(ht_check_plain(operation, "w's scales", &w->scales, HT_SCALE_TYPES));
    HT_TRY(
        ht_check_shape(operation, "w's scales", &w->scales, 2, (int64_t[]){w->shape[0], groups}));
    bytes->scales = (ht_scales){w->scales.data, w->scales.dtype,
                                .strides = {w->scales.strides[0], w->scales.strides[1]},
                                .block = {1, ht_code_bytes(format, traits->group)}};
    ht_leave_in_place(weights, bytes);
    weights->format = format;
    weights->tensor.shape[1] = w->shape[1];
    weights->tensor.scales.block[1] = traits->group;
    return HT_OK;
}
