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
    bool stages;   /* its pixels, as f32, instead of reading them where they lie */
    int64_t rows;  /* of results, that are finished together */
    int64_t pitch; /* the floats in a result, and in a plane of a staged pixel */
    size_t worker_bytes;
} ht_depthwise;

void ht_plan_depthwise(const ht_call *call, ht_depthwise *plan);
void ht_run_depthwise(const ht_call *call, const ht_depthwise *plan);

#endif
