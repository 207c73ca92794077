/* Depthwise convolution of images whose pixels lie side by side, as PyTorch's do. */
#ifndef HT_OPS_DEPTHWISE_LINES_H
#define HT_OPS_DEPTHWISE_LINES_H

#include "kernels/depthwise_lines.h"
#include "ops/convolution.h"

enum {
    HT_MOST_TAP_RUNS = 64
};

typedef struct ht_depthwise_lines {
    const ht_convolution *conv;
    int target, workers;
    int64_t channels, lines; /* of a task */
    size_t worker_bytes;
    const ht_weights *w; /* as for ht_depthwise */
    int64_t run_count, tap_step;
    ht_tap_run runs[HT_MOST_TAP_RUNS];
} ht_depthwise_lines;

/* False if the layer is of another kind, or its lines are too short to pay. */
bool ht_plan_depthwise_lines(const ht_call *call, ht_depthwise_lines *plan,
                             const ht_convolution *conv);
ht_status ht_convolve_depthwise_lines(ht_call *call, ht_depthwise_lines *plan,
                                      ht_convolution *conv);
void ht_run_depthwise_lines(const ht_call *call, const ht_depthwise_lines *plan);

#endif
