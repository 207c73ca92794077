#include "matmul/weights.h"

#include "core/check.h"

#include <string.h>

static ht_weight_format format_called(const char *name)
{
    for (int format = 0; name && format < HT_WEIGHT_FORMATS; format++)
        if (ht_weight_formats[format].name && strcmp(ht_weight_formats[format].name, name) == 0)
            return (ht_weight_format)format;
    return HT_NO_FORMAT;
}

ht_status ht_check_quantized(const char *operation, ht_weights *weights, ht_tensor *bytes,
                             const ht_quantized *w)
{
    if (!w)
        return HT_FAIL(HT_BAD_VALUE, operation, "w is NULL");
    ht_weight_format format = format_called(w->format);
    if (format == HT_NO_FORMAT)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "w's format is \"%.40s\", which is none of its choices",
                       w->format ? w->format : "");
    const ht_weight_traits *traits = &ht_weight_formats[format];
    int64_t groups = w->shape[1] / traits->group,
            group_bytes = ht_code_bytes(format, traits->group);
    if (w->shape[1] % traits->group != 0)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "w has %" PRId64 " columns, which do not divide into %s's groups of %d",
                       w->shape[1], traits->name, traits->group);
    *bytes = (ht_tensor){(void *)w->codes,
                         HT_E4M3FN,
                         2,
                         {w->shape[0], groups * group_bytes},
                         .strides = {w->row_bytes, 1}};
    HT_TRY(ht_check_tensor(operation, "w", bytes, HT_VALUE_TYPES));
    HT_TRY(ht_check_plain(operation, "w's scales", &w->scales, HT_SCALE_TYPES));
    HT_TRY(
        ht_check_shape(operation, "w's scales", &w->scales, 2, (int64_t[]){w->shape[0], groups}));
    bytes->scales = (ht_scales){w->scales.data, w->scales.dtype,
                                .strides = {w->scales.strides[0], w->scales.strides[1]},
                                .block = {1, group_bytes}};
    ht_leave_in_place(weights, bytes);
    weights->format = format;
    weights->tensor.dtype = traits->type;
    weights->tensor.shape[1] = w->shape[1];
    weights->tensor.scales.block[1] = traits->group;
    return HT_OK;
}
