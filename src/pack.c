/* ht_pack, which serves both linear layers and convolution, and its reverse for codes. */
#include "conv/packed_filters.h"
#include "core/check.h"
#include "formats/strip_packing.h"

#include <string.h>

ht_pack_options ht_pack_defaults(void)
{
    return (ht_pack_options){.size = sizeof(ht_pack_options),
                             .geometry = {.stride = {HT_ANY, HT_ANY},
                                          .dilation = {HT_ANY, HT_ANY},
                                          .padding = {{HT_ANY, HT_ANY}, {HT_ANY, HT_ANY}},
                                          .groups = 1}};
}

static ht_status pack(ht_call *call, ht_packed **packed, const ht_weights *w,
                      const ht_pack_options *given)
{
    const char *operation = call->operation;
    const ht_tensor *tensor = &w->tensor;
    ht_packed header = {ht_call_allocator(call), .target = call->target, .rank = tensor->rank,
                        .options = ht_pack_defaults()};
    ht_conv_geometry none = header.options.geometry;
    HT_TRY(ht_read_options(operation, &header.options, given));
    HT_TRY(ht_check_math(operation, header.options.math));
    if (!packed)
        return HT_FAIL(HT_BAD_VALUE, operation, "packed is NULL");
    if (tensor->rank < 2 || tensor->rank > 4)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "w has shape %s but must be [N, K], [E, N, K] or [O, KH, KW, C / groups]",
                       ht_shape_text(tensor->rank, tensor->shape).text);
    if (tensor->rank < 4 && memcmp(&header.options.geometry, &none, sizeof none) != 0)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "w is %s, for linear, which has no stride, dilation, padding or groups",
                       tensor->rank == 2 ? "[N, K]" : "[E, N, K]");
    ht_packed *made;
    HT_TRY(tensor->rank < 4 ? ht_pack_matrix(call, &made, &header, w)
                            : ht_pack_filters(call, &made, &header, tensor));
    *packed = made;
    return HT_OK;
}

ht_status ht_pack(ht_context *context, ht_packed **packed, const ht_tensor *w,
                  const ht_pack_options *options)
{
    ht_weights weights;
    HT_TRY(ht_open_weights(__func__, "w", &weights, w));
    if (w->rank == 4)
        HT_TRY(ht_check_tensor(__func__, "w", w, HT_VALUE_TYPES));
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, pack(&call, packed, &weights, options));
}

ht_status ht_pack_quantized(ht_context *context, ht_packed **packed, const ht_quantized *w,
                            const ht_pack_options *options)
{
    ht_weights weights;
    HT_TRY(ht_open_quantized(__func__, "w", &weights, w));
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, pack(&call, packed, &weights, options));
}

ht_status ht_unpack_codes(const ht_tensor *codes, const ht_packed *w)
{
    if (!w || w->weights.format != HT_LOW_BIT_CODES)
        return HT_FAIL(HT_BAD_VALUE, __func__, "w is %s", w ? "not of 4 to 8 bits" : "NULL");
    const ht_low_bit *packed = &w->weights.low_bit;
    HT_TRY(ht_check_result(__func__, "codes", codes,
                           HT_ONLY(packed->format == HT_INT8 ? HT_I8 : HT_U8)));
    int64_t shape[] = {packed->matrices, packed->rows,
                       ht_low_bit_bytes(packed->format, packed->columns)};
    HT_TRY(ht_check_shape(__func__, "codes", codes, w->rank, shape + 3 - w->rank));
    if (shape[2] > 1 && codes->strides[w->rank - 1] != 1)
        return HT_FAIL(HT_BAD_VALUE, __func__, "codes must have a row's bytes side by side");
    if (shape[2] > 0)
        ht_unpack_strips(codes, packed);
    return HT_OK;
}
