/* Depthwise convolution, and any other whose groups have only a few filters. Its weights are f32
 * panels that ignore the groups. */
#ifndef HT_OPS_DEPTHWISE_H
#define HT_OPS_DEPTHWISE_H

#include "ops/patches.h"
#include "ops/rows.h"
#include "ops/weights.h"

bool ht_depthwise_suits(int target, const int64_t w_shape[4], int64_t groups);

typedef struct ht_depthwise {
    const ht_layer *layer;
    const ht_weights *w;
    const ht_result *result;

    /* The plan. A task has `size[i]` of each of: images, rows, columns and filters. */
    int target, workers;
    int64_t size[4], tasks[4];
    bool by_tap;                      /* each tap has its own copy of the pixels that it meets */
    int64_t line_pixels, pitch, rows; /* staged; floats in a plane of a pixel; finished together */
    size_t worker_bytes;
} ht_depthwise;

void ht_plan_depthwise(const ht_call *call, ht_depthwise *plan);
void ht_run_depthwise(const ht_call *call, const ht_depthwise *plan);

#endif
