#include "conv/conv.h"
#include "conv/geometry.h"
#include "core/check.h"
#include "core/overlap.h"
#include "core/route.h"
#include "core/view.h"

ht_conv2d_options ht_conv2d_defaults(void)
{
    return (ht_conv2d_options){.size = sizeof(ht_conv2d_options),
                               .geometry = {.stride = {1, 1}, .dilation = {1, 1}, .groups = 1}};
}

static ht_status check_image(const char *operation, const char *name, const ht_tensor *tensor,
                             const char *axes)
{
    HT_TRY(ht_check_tensor(operation, name, tensor, HT_VALUE_TYPES));
    if (tensor->rank != 4)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s has shape %s but must be %s", name,
                       ht_shape_text(tensor->rank, tensor->shape).text, axes);
    return HT_OK;
}

void ht_start_convolution(ht_call *call, ht_convolution *conv, const char *route,
                          bool rounds_to_int16)
{
    const ht_tensor *w = conv->packed ? &ht_packed_weights(conv)->tensor : conv->w;
    ht_start_result(&conv->result);
    ht_flush_if_harmless(call, &conv->result, conv->layer.x, w, conv->math, rounds_to_int16);
    ht_report_route(call, route);
}

/* Packed filters are laid out for the route that suits them. */
static bool takes_depthwise(const ht_call *call, const ht_convolution *conv)
{
    const int64_t *shape = ht_filter_shape(conv);
    bool suits = ht_depthwise_suits(call->target, shape, conv->layer.groups);
    return conv->packed ? suits
                        : ht_depthwise_accepts(shape) && ht_takes_route(call, "depthwise", suits);
}

static ht_status conv2d(ht_call *call, const ht_tensor *out, const ht_tensor *x, const ht_tensor *w,
                        const ht_packed *packed, const ht_tensor *bias,
                        const ht_conv2d_options *given)
{
    const char *operation = call->operation;
    ht_conv2d_options options = ht_conv2d_defaults();
    HT_TRY(ht_read_options(operation, &options, given));
    HT_TRY(check_image(operation, "x", x, "[N, H, W, C]"));
    if (!w && !packed)
        return HT_FAIL(HT_BAD_VALUE, operation, "w is NULL");
    if (packed) {
        HT_TRY(ht_check_packed(call, "w", packed, 4, options.math));
        HT_TRY(ht_check_same_geometry(operation, &options.geometry, &packed->options.geometry));
    } else {
        HT_TRY(check_image(operation, "w", w, "[O, KH, KW, C / groups]"));
    }

    ht_convolution conv = {
        .w = w, .packed = (const ht_packed_filters *)packed, .math = options.math};
    ht_layer *layer = &conv.layer;
    const int64_t *w_shape = ht_filter_shape(&conv);
    HT_TRY(ht_place_layer(operation, layer, x->shape, w_shape, &options.geometry));
    layer->x = x;
    const int64_t shape[] = {layer->images, layer->down.outputs, layer->across.outputs, w_shape[0]};
    HT_TRY(ht_check_result(operation, "out", out, HT_VALUE_TYPES));
    HT_TRY(ht_check_shape(operation, "out", out, 4, shape));
    HT_TRY(ht_check_apart(operation, "out", out, "x", x));
    HT_TRY(ht_check_apart(operation, "out", out, "w", w));
    HT_TRY(ht_check_product_result(call, &conv.result, out,
                                   &(ht_result_options){options.output_scale, bias, options.add,
                                                        options.activation, options.rounding,
                                                        options.math}));
    if (ht_element_count(out) == 0)
        return HT_OK;
    return takes_depthwise(call, &conv) ? ht_convolve_depthwise(call, &conv)
                                        : ht_convolve_dense(call, &conv);
}

ht_status ht_conv2d(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                    const ht_tensor *w, const ht_tensor *bias, const ht_conv2d_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, conv2d(&call, out, x, w, NULL, bias, options));
}

ht_status ht_conv2d_packed(ht_context *context, const ht_tensor *out, const ht_tensor *x,
                           const ht_packed *w, const ht_tensor *bias,
                           const ht_conv2d_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, conv2d(&call, out, x, NULL, w, bias, options));
}
