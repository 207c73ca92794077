/* Takes a call of conv2d through the depthwise route. */
#include "ops/convolution.h"
#include "ops/depthwise.h"

enum {
    FEWEST_DROPPED_CHANNELS = 32
};

static void drop_unmet_pixels(ht_convolution *conv)
{
    if (conv->x.strides[3] == 1 || conv->x.shape[2] >= HT_SHORTEST_DROPPED_LINE)
        ht_drop_unmet_pixels(&conv->x, 1, &conv->layer.down);
    if (conv->x.strides[3] == 1 && conv->x.shape[3] >= FEWEST_DROPPED_CHANNELS)
        ht_drop_unmet_pixels(&conv->x, 2, &conv->layer.across);
}

ht_status ht_convolve_depthwise(ht_call *call, ht_convolution *conv)
{
    drop_unmet_pixels(conv);
    ht_packing packing = {0};
    if (!conv->packed)
        ht_plan_depthwise_packing(&packing, call->target, conv->w);
    ht_depthwise plan = {.layer = &conv->layer,
                         .w = conv->packed ? &conv->packed->weights : &packing.weights,
                         .result = &conv->result,
                         .math = conv->math};
    ht_depthwise careful = plan;
    careful.scales_pixels = true;
    ht_plan_depthwise(call, &plan);
    if (conv->x.scales.data)
        ht_plan_depthwise(call, &careful);
    HT_TRY(ht_reserve(
        call, plan.workers, packing.bytes,
        ht_larger(ht_larger(plan.worker_bytes, careful.worker_bytes), packing.worker_bytes)));
    ht_start_result(&conv->result);
    if (!conv->packed)
        ht_run_packing(call, &packing, call->shared_scratch);
    ht_flush_for_layer(call, conv);
    ht_run_depthwise(call, ht_depthwise_risks_range(&plan) ? &careful : &plan);
    return HT_OK;
}
