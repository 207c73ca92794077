#include "core/check.h"
#include "core/overlap.h"
#include "core/view.h"
#include "ops/geometry.h"
#include "ops/packed.h"
#include "ops/product.h"

ht_conv2d_options ht_conv2d_defaults(void)
{
    return (ht_conv2d_options){.size = sizeof(ht_conv2d_options),
                               .geometry = {.stride = {1, 1}, .dilation = {1, 1}, .groups = 1}};
}

typedef struct {
    const ht_tensor *w; /* one of these two is NULL */
    const ht_packed *packed;
    ht_math math;
    ht_layer layer;
    ht_result result;

    /* The direct route. */
    ht_tensor pixels;
    ht_product product;
    bool packs; /* the weights, for this call */
    ht_packing packing;
} convolution;

static bool is_pointwise(const ht_conv_axis *axis)
{
    return axis->taps == 1 && axis->stride == 1 && axis->outputs == axis->size;
}

static void plan_weights(const ht_call *call, convolution *conv)
{
    ht_tensor matrix;
    conv->product.w = conv->packed ? &conv->packed->weights : &conv->packing.weights;
    conv->packs = !conv->packed && !ht_filters_as_matrix(&matrix, conv->w, true);
    if (conv->packs) {
        bool pairs = ht_filters_as_matrix(&matrix, conv->w, false) &&
                     ht_choose_words(&conv->product, call->target, &matrix) == HT_BF16_PAIRS;
        ht_plan_packing(&conv->packing, call->target, conv->w, conv->layer.groups,
                        pairs ? HT_BF16_PAIRS : HT_F32_WORDS, HT_F32, !pairs);
    } else if (!conv->packed) {
        conv->packing.weights.tensor = matrix;
    }
}

static void plan_direct(const ht_call *call, convolution *conv)
{
    const ht_layer *layer = &conv->layer;
    conv->product =
        (ht_product){.batches = layer->groups,
                     .rows = layer->images * layer->down.outputs * layer->across.outputs,
                     .columns = layer->filters,
                     .depth = layer->down.taps * layer->across.taps * layer->channels,
                     .layer = layer,
                     .result = &conv->result,
                     .math = conv->math};
    if (layer->groups == 1 && is_pointwise(&layer->down) && is_pointwise(&layer->across)) {
        conv->pixels = *layer->x;
        ht_merge_rows(&conv->pixels);
        conv->product.x = &conv->pixels;
        conv->product.layer = NULL;
    }
    plan_weights(call, conv);
    ht_plan_product(call, &conv->product);
}

static size_t larger(size_t a, size_t b)
{
    return a > b ? a : b;
}

static ht_status run(ht_call *call, convolution *conv)
{
    plan_direct(call, conv);
    HT_TRY(ht_reserve(call, conv->product.workers, conv->packing.bytes,
                      larger(conv->product.worker_bytes, conv->packing.worker_bytes)));
    ht_start_result(&conv->result);
    if (conv->packs)
        ht_run_packing(call, &conv->packing, call->shared_scratch);
    ht_run_product(call, &conv->product);
    return HT_OK;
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

static ht_status conv2d(ht_call *call, const ht_tensor *out, const ht_tensor *x, const ht_tensor *w,
                        const ht_packed *packed, const ht_tensor *bias,
                        const ht_conv2d_options *given)
{
    const char *operation = call->operation;
    ht_conv2d_options options = ht_conv2d_defaults();
    HT_TRY(ht_read_options(operation, &options, given));
    HT_TRY(check_image(operation, "x", x, "[N, H, W, C]"));
    if (packed) {
        HT_TRY(ht_check_packed(call, packed, 4, options.math));
        HT_TRY(ht_check_same_geometry(operation, &options.geometry, &packed->options.geometry));
    } else {
        HT_TRY(check_image(operation, "w", w, "[O, KH, KW, C / groups]"));
    }

    convolution conv = {.w = w, .packed = packed, .math = options.math};
    ht_layer *layer = &conv.layer;
    const int64_t *w_shape = packed ? packed->shape : w->shape;
    HT_TRY(ht_place_layer(operation, layer, x->shape, w_shape, &options.geometry));
    layer->x = x;
    const int64_t shape[] = {layer->images, layer->down.outputs, layer->across.outputs, w_shape[0]};
    HT_TRY(ht_check_result(operation, "out", out, HT_VALUE_TYPES));
    HT_TRY(ht_check_shape(operation, "out", out, 4, shape));
    HT_TRY(ht_check_apart(operation, "out", out, "x", x));
    HT_TRY(ht_check_apart(operation, "out", out, "w", w));
    HT_TRY(ht_check_product_result(call, &conv.result, out,
                                   &(ht_result_options){bias, options.add, options.activation,
                                                        options.rounding, options.math}));
    return ht_element_count(out) == 0 ? HT_OK : run(call, &conv);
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
