/* 3 x 3 convolution with a quarter of the multiplications. It leaves the tiles that its guard finds
 * unsafe to the direct route. */
#ifndef HT_OPS_WINOGRAD_H
#define HT_OPS_WINOGRAD_H

#include "kernels/winograd.h"
#include "ops/layer.h"
#include "ops/rows.h"
#include "ops/tile_axis.h"

/* Whether filters of this shape, at a stride of 1, can ever gain. */
bool ht_winograd_suits(const int64_t w_shape[4], int64_t groups);
/* Whether a layer does, against a direct route of f32 words or of pairs. */
bool ht_winograd_pays(const ht_layer *layer, const ht_result *result, bool against_pairs,
                      bool has_filters);

size_t ht_winograd_filter_bytes(int target, const int64_t w_shape[4]);
size_t ht_winograd_filter_worker_bytes(int target);
/* False if the filters' values rule the route out. */
bool ht_transform_filters(const ht_call *call, float *filters, const ht_tensor *w);

typedef struct ht_winograd {
    const ht_layer *layer;
    const ht_result *result;

    /* The plan. */
    int target, workers;
    ht_tile_axis down, across;
    int64_t tiles, block_tiles, width, panels;
    bool has_near_filters, stages;
    ht_row_reader reader; /* its pitch is the channels, in whole vectors */
    int64_t window_tiles;
    int64_t run; /* of channels, that are summed on their own */
    float most_contrast;
    size_t worker_bytes;

    /* To be set before it runs. */
    const float *filters;
    bool *unsafe; /* one for each tile */
} ht_winograd;

void ht_plan_winograd(const ht_call *call, ht_winograd *plan);
/* Returns whether any tile is left. */
bool ht_run_winograd(const ht_call *call, const ht_winograd *plan);

#endif
