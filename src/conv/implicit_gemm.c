/* Takes a call of conv2d as a product of patches and filters, or by Winograd's route, which leaves
 * some results to that product. */
#include "conv/conv.h"
#include "conv/patches.h"
#include "conv/tuning.h"
#include "conv/winograd.h"
#include "core/route.h"
#include "matmul/matmul.h"

typedef struct {
    ht_convolution *conv;
    ht_matrix_loader pixels;
    ht_patch_loader patches;
    ht_product product;
    bool packs; /* the weights, for this call */
    ht_packing packing;
    ht_plain_filters plain;
    ht_winograd winograd;
} dense;

static bool is_pointwise(const ht_conv_axis *axis)
{
    return axis->taps == 1 && axis->stride == 1 && axis->outputs == axis->size;
}

static void plan_weights(const ht_call *call, dense *route)
{
    ht_convolution *conv = route->conv;
    route->product.w = conv->packed ? ht_packed_weights(conv) : &route->packing.weights;
    if (conv->packed)
        return;
    ht_tensor matrix;
    bool scales_merge = ht_filters_as_matrix(&matrix, conv->w, false);
    ht_leave_in_place(&route->packing.weights, &matrix);
    bool pairs = scales_merge && ht_choose_engine(call, &route->product)->words == HT_BF16_PAIRS;
    /* Each block of rows would turn a matrix into words again. */
    route->packs = route->product.rows > HT_MOST_UNPACKED_ROWS ||
                   !ht_filters_as_matrix(&matrix, conv->w, true);
    if (route->packs)
        ht_plan_packing(&route->packing, call->target, conv->w, conv->layer.groups,
                        pairs ? HT_BF16_PAIRS : HT_F32_CODES, !pairs);
    else
        ht_leave_in_place(&route->packing.weights, &matrix);
}

static void plan_product(const ht_call *call, dense *route, ht_math math)
{
    ht_convolution *conv = route->conv;
    const ht_layer *layer = &conv->layer;
    int64_t taps = layer->down.taps * layer->across.taps;
    route->product =
        (ht_product){.batches = layer->groups,
                     .rows = layer->images * layer->down.outputs * layer->across.outputs,
                     .columns = layer->filters,
                     .depth = taps * layer->channels,
                     .batches_are_groups = true,
                     .x = &route->patches.loader,
                     .result = &conv->result,
                     .math = math};
    if (layer->groups == 1 && is_pointwise(&layer->down) && is_pointwise(&layer->across)) {
        ht_open_matrix_loader(&route->pixels, layer->x, route->product.rows);
        route->product.x = &route->pixels.loader;
    }
    plan_weights(call, route);
    ht_plan_product(call, &route->product);
    route->packing.skips_unused_vectors = route->product.gemm.engine != NULL;
}

static ht_weight_format words_of(const ht_product *planned)
{
    return planned->gemm.engine ? planned->gemm.engine->words : HT_F32_CODES;
}

/* Unless the filters turn out to be designed. */
static bool takes_winograd(const ht_call *call, const dense *route)
{
    const ht_convolution *conv = route->conv;
    bool allowed = ht_allows_int16(conv->math) ||
                   (conv->math == HT_MATH_DEFAULT && conv->result.out.dtype != HT_F32);
    return allowed && ht_winograd_suits(ht_filter_shape(conv), conv->layer.groups) &&
           (!conv->packed || conv->packed->suits_winograd) &&
           ht_winograd_accepts(&route->winograd) &&
           ht_takes_route(
               call, "winograd",
               ht_winograd_pays(call, &route->winograd, words_of(&route->product) != HT_F32_CODES));
}

/* The packed filters come first in the shared scratch. */
static size_t shared_bytes_of(const dense *route)
{
    ht_arena arena = {0};
    ht_take(&arena, 1, route->packing.bytes);
    ht_take(&arena, 1, route->product.shared_bytes);
    return arena.used;
}

static size_t worker_bytes_of(const dense *route)
{
    return ht_larger(route->product.worker_bytes, route->packing.worker_bytes);
}

static void run_product(const ht_call *call, dense *route)
{
    ht_arena shared = {.base = call->shared_scratch};
    void *panels = ht_take(&shared, 1, route->packing.bytes);
    if (route->packs)
        ht_run_packing(call, &route->packing, panels);
    route->product.run(call, &route->product, ht_take(&shared, 1, route->product.shared_bytes));
}

static ht_status run_winograd(ht_call *call, dense *route)
{
    ht_convolution *conv = route->conv;
    ht_choose_tiles(&route->patches);
    plan_product(call, route, route->product.math);
    ht_winograd plan = route->winograd;
    atomic_bool unsuited = false;
    plan.unsuited = &unsuited;
    ht_plan_winograd(call, &plan);
    /* The filters are done with before the product packs its own. */
    ht_arena shared = {0};
    bool shares_filters = plan.w && !plan.fuses_filters;
    size_t filter_bytes =
        shares_filters ? ht_winograd_filter_bytes(call->target, plan.w->shape) : 0;
    ht_take(&shared, 1, ht_larger(filter_bytes, shared_bytes_of(route)));
    size_t filters_end = shared.used;
    ht_take(&shared, 1, plan.shared_bytes);
    HT_TRY(ht_reserve(call, plan.workers, shared.used,
                      ht_larger(plan.worker_bytes, worker_bytes_of(route))));
    ht_start_convolution(call, conv, "winograd", ht_rounds_to_int16(&route->product));
    plan.filters = plan.w ? call->shared_scratch : conv->packed->winograd;
    if (!shares_filters || ht_transform_filters(call, call->shared_scratch, plan.w)) {
        const bool *left = ht_run_winograd(call, &plan, (char *)call->shared_scratch + filters_end);
        if (!left)
            return HT_OK;
        route->patches.wanted = unsuited ? NULL : left;
    }
    run_product(call, route);
    return HT_OK;
}

ht_status ht_convolve_dense(ht_call *call, ht_convolution *conv)
{
    ht_filter_survey survey = {0};
    dense route = {
        conv, .plain = {ht_filter_shape(conv), conv->w, conv->w ? NULL : ht_packed_weights(conv)},
        .winograd = {&conv->layer, &conv->result, .survey = &survey}};
    if (!conv->packed || !conv->packed->winograd)
        route.winograd.w = &route.plain;
    ht_open_patch_loader(&route.patches, &conv->layer);
    plan_product(call, &route, conv->math);
    bool rounds = ht_rounds_to_int16(&route.product);
    if (rounds || takes_winograd(call, &route))
        survey = conv->packed ? conv->packed->survey : ht_survey_filters(call->target, conv->w);
    if (rounds && !ht_allows_i16(&survey))
        plan_product(call, &route, HT_MATH_DEFAULT);
    if (!survey.is_designed && takes_winograd(call, &route))
        return run_winograd(call, &route);
    HT_TRY(ht_reserve(call, route.product.grid.workers, shared_bytes_of(&route),
                      worker_bytes_of(&route)));
    ht_start_convolution(call, conv, route.product.route, ht_rounds_to_int16(&route.product));
    run_product(call, &route);
    return HT_OK;
}
