/* Takes a call of conv2d through the depthwise route. */
#include "conv/conv.h"
#include "conv/depthwise.h"
#include "core/route.h"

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

static const ht_weights *plan_weights(const ht_call *call, const ht_convolution *conv,
                                      ht_packing *packing)
{
    packing->bytes = packing->worker_bytes = 0;
    if (conv->packed)
        return ht_packed_weights(conv);
    ht_plan_depthwise_packing(packing, call->target, conv->w);
    return &packing->weights;
}

static ht_status start(ht_call *call, ht_convolution *conv, ht_packing *packing, int workers,
                       size_t worker_bytes)
{
    HT_TRY(
        ht_reserve(call, workers, packing->bytes, ht_larger(worker_bytes, packing->worker_bytes)));
    ht_start_result(&conv->result);
    if (!conv->packed)
        ht_run_packing(call, packing, call->shared_scratch);
    ht_flush_for_layer(call, conv);
    return HT_OK;
}

ht_status ht_convolve_depthwise(ht_call *call, ht_convolution *conv)
{
    drop_unmet_pixels(conv);
    ht_packing packing;
    ht_depthwise plan = {.layer = &conv->layer,
                         .w = plan_weights(call, conv, &packing),
                         .result = &conv->result,
                         .math = conv->math};
    ht_plan_depthwise(call, &plan);
    HT_TRY(start(call, conv, &packing, plan.workers, plan.worker_bytes));
    ht_report_route(call, "depthwise");
    ht_keep_depthwise_in_range(&plan);
    ht_run_depthwise(call, &plan);
    return HT_OK;
}
