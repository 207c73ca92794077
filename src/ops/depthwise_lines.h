/* Depthwise convolution of images whose pixels lie side by side, as PyTorch's do, or whose
 * channels would fill their vectors badly. */
#ifndef HT_OPS_DEPTHWISE_LINES_H
#define HT_OPS_DEPTHWISE_LINES_H

#include "kernels/depthwise_lines.h"
#include "ops/convolution.h"

typedef struct ht_depthwise_lines {
    const ht_convolution *conv;
    int target, workers;
    ht_tensor x;           /* as [image, line, element, plane] */
    ht_conv_axis across;   /* in elements */
    int64_t period;        /* the channels of a plane */
    int64_t planes, lines; /* of a task */
    size_t worker_bytes;
    const ht_weights *w; /* as for ht_depthwise */
    int64_t run_count, row_step;
    ht_row_run runs[HT_MOST_LINE_REACH];
} ht_depthwise_lines;

/* False if the layer is of another kind, or its lines are too short to pay. */
bool ht_plan_depthwise_lines(const ht_call *call, ht_depthwise_lines *plan,
                             const ht_convolution *conv);
ht_status ht_convolve_depthwise_lines(ht_call *call, ht_depthwise_lines *plan,
                                      ht_convolution *conv);
void ht_run_depthwise_lines(const ht_call *call, const ht_depthwise_lines *plan);

#endif
