#include "core/check.h"
#include "core/overlap.h"
#include "core/view.h"
#include "ops/depthwise.h"
#include "ops/geometry.h"
#include "ops/packed.h"
#include "ops/product.h"
#include "ops/winograd.h"

enum {
    SHORTEST_DROPPED_LINE = 32,
    FEWEST_DROPPED_CHANNELS = 32
};

ht_conv2d_options ht_conv2d_defaults(void)
{
    return (ht_conv2d_options){.size = sizeof(ht_conv2d_options),
                               .geometry = {.stride = {1, 1}, .dilation = {1, 1}, .groups = 1}};
}

typedef struct {
    const ht_tensor *w; /* one of these two is NULL */
    const ht_packed *packed;
    ht_math math;
    ht_tensor x;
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
    /* Each block of rows would turn a matrix into words again. */
    bool is_reused = conv->product.rows > 3 * HT_BLOCK_ROWS;
    conv->packs = !conv->packed && (!ht_filters_as_matrix(&matrix, conv->w, true) || is_reused);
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
    ht_layer *layer = &conv->layer;
    int64_t taps = layer->down.taps * layer->across.taps;
    conv->product =
        (ht_product){.batches = layer->groups,
                     .rows = layer->images * layer->down.outputs * layer->across.outputs,
                     .columns = layer->filters,
                     .depth = taps * layer->channels,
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
    conv->product.depth = conv->product.w->tensor.shape[1];
    layer->tap_depth = conv->product.depth / taps;
    ht_plan_product(call, &conv->product);
}

static void flush_if_allowed(ht_call *call, const convolution *conv)
{
    const ht_tensor *w = conv->packed ? &conv->packed->weights.tensor : conv->w;
    ht_flush_if_harmless(call, &conv->result, &conv->x, w, conv->math);
}

static ht_status run_depthwise(ht_call *call, convolution *conv)
{
    ht_packing *packing = &conv->packing;
    if (!conv->packed)
        ht_plan_depthwise_packing(packing, call->target, conv->w);
    ht_depthwise plan = {.layer = &conv->layer,
                         .w = conv->packed ? &conv->packed->weights : &packing->weights,
                         .result = &conv->result,
                         .math = conv->math};
    ht_depthwise careful = plan;
    careful.scales_pixels = true;
    ht_plan_depthwise(call, &plan);
    if (conv->x.scales.data)
        ht_plan_depthwise(call, &careful);
    HT_TRY(ht_reserve(
        call, plan.workers, packing->bytes,
        ht_larger(ht_larger(plan.worker_bytes, careful.worker_bytes), packing->worker_bytes)));
    ht_start_result(&conv->result);
    if (!conv->packed)
        ht_run_packing(call, packing, call->shared_scratch);
    flush_if_allowed(call, conv);
    ht_run_depthwise(call, ht_depthwise_risks_range(&plan) ? &careful : &plan);
    return HT_OK;
}

static bool takes_winograd(const convolution *conv, const int64_t *w_shape)
{
    bool allowed = conv->math == HT_MATH_FAST ||
                   (conv->math == HT_MATH_DEFAULT && conv->result.out.dtype != HT_F32);
    return allowed && ht_winograd_suits(w_shape, conv->layer.groups) &&
           (!conv->packed || conv->packed->winograd) &&
           ht_winograd_pays(&conv->layer, conv->product.kind != HT_F32_WORDS, conv->packed);
}

static void run_direct(ht_call *call, convolution *conv)
{
    if (conv->packs)
        ht_run_packing(call, &conv->packing, call->shared_scratch);
    flush_if_allowed(call, conv);
    ht_run_product(call, &conv->product);
}

static ht_status run_winograd(ht_call *call, convolution *conv, size_t direct_worker_bytes)
{
    ht_winograd plan = {.layer = &conv->layer, .result = &conv->result};
    ht_plan_winograd(call, &plan);
    /* The filters are done with before the direct route packs its own. */
    ht_arena shared = {0};
    size_t filter_bytes = conv->w ? ht_winograd_filter_bytes(call->target, conv->w->shape) : 0;
    ht_take(&shared, 1, ht_larger(filter_bytes, conv->packing.bytes));
    size_t before_tiles = shared.used;
    ht_take(&shared, plan.tiles, sizeof(bool));
    HT_TRY(ht_reserve(call, plan.workers, shared.used,
                      ht_larger(ht_larger(plan.worker_bytes, direct_worker_bytes),
                                ht_winograd_filter_worker_bytes(call->target))));
    ht_start_result(&conv->result);

    plan.filters = conv->packed ? conv->packed->winograd : call->shared_scratch;
    plan.unsafe = (bool *)call->shared_scratch + before_tiles;
    if (conv->packed || ht_transform_filters(call, call->shared_scratch, conv->w)) {
        if (!ht_run_winograd(call, &plan))
            return HT_OK;
        conv->layer.wanted = plan.unsafe;
    }
    run_direct(call, conv);
    return HT_OK;
}

/* Where a single tap strides over pixels, a view can leave them out, so that they are not staged.
 */
static void drop_unmet_pixels(ht_tensor *x, int index, ht_conv_axis *axis)
{
    if (axis->taps > 1 || axis->before > 0 || axis->stride >= axis->size ||
        (x->scales.data && x->scales.strides[index] != 0))
        return;
    x->shape[index] = axis->size = ht_ceil_div(axis->size, axis->stride);
    x->strides[index] *= axis->stride;
    axis->stride = 1;
}

static ht_status run(ht_call *call, convolution *conv, const int64_t *w_shape)
{
    bool is_depthwise = ht_depthwise_suits(call->target, w_shape, conv->layer.groups);
    /* Gaps between short lines or thin pixels would cost a copy more than they save. */
    if (conv->x.strides[3] == 1 ? is_depthwise : conv->x.shape[2] >= SHORTEST_DROPPED_LINE)
        drop_unmet_pixels(&conv->x, 1, &conv->layer.down);
    if (is_depthwise && conv->x.strides[3] == 1 && conv->x.shape[3] >= FEWEST_DROPPED_CHANNELS)
        drop_unmet_pixels(&conv->x, 2, &conv->layer.across);
    if (is_depthwise)
        return run_depthwise(call, conv);
    plan_direct(call, conv);
    size_t worker_bytes = ht_larger(conv->product.worker_bytes, conv->packing.worker_bytes);
    if (takes_winograd(conv, w_shape))
        return run_winograd(call, conv, worker_bytes);
    HT_TRY(ht_reserve(call, conv->product.workers, conv->packing.bytes, worker_bytes));
    ht_start_result(&conv->result);
    run_direct(call, conv);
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
    if (!w && !packed)
        return HT_FAIL(HT_BAD_VALUE, operation, "w is NULL");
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
    conv.x = *x;
    layer->x = &conv.x;
    const int64_t shape[] = {layer->images, layer->down.outputs, layer->across.outputs, w_shape[0]};
    HT_TRY(ht_check_result(operation, "out", out, HT_VALUE_TYPES));
    HT_TRY(ht_check_shape(operation, "out", out, 4, shape));
    HT_TRY(ht_check_apart(operation, "out", out, "x", x));
    HT_TRY(ht_check_apart(operation, "out", out, "w", w));
    HT_TRY(ht_check_product_result(call, &conv.result, out,
                                   &(ht_result_options){bias, options.add, options.activation,
                                                        options.rounding, options.math}));
    return ht_element_count(out) == 0 ? HT_OK : run(call, &conv, w_shape);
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
