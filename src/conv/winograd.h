/* 3 x 3 convolution with a quarter of the multiplications. It leaves the tiles that its guard finds
 * unsafe to a product. */
#pragma once

#include "conv/filter_survey.h"
#include "conv/kernels/winograd.h"
#include "conv/layer.h"
#include "conv/tile_axis.h"
#include "conv/winograd_filters.h"
#include "core/grid.h"
#include "matmul/result.h"

#include <stdatomic.h>

/* Whether filters of this shape, at a stride of 1, can ever gain. */
bool ht_winograd_suits(const int64_t w_shape[4], int64_t groups);

typedef struct ht_winograd {
    const ht_layer *layer;
    const ht_result *result;
    const ht_plain_filters *w; /* NULL if their transform is packed */
    const ht_filter_survey *survey;

    /* The plan. */
    int target;
    ht_tile_axis down, across;
    int64_t tiles, panel_width;
    ht_grid grid; /* of tiles by filters */
    /* Where many workers would each get a scrap of that grid, the three steps are parallel phases
     * instead, through shared scratch. The products then have the points as their batches. */
    bool in_phases;
    ht_grid transforms, products;
    int workers;
    bool has_near_filters, stages;
    bool fuses_filters;   /* a task transforms each part of its filters just before it uses it */
    ht_row_reader reader; /* its pitch is the channels, in whole vectors */
    int64_t window_tiles;
    int64_t run; /* of channels, that are summed on their own */
    float most_contrast;
    size_t shared_bytes, worker_bytes; /* the first is beside the filters' */

    /* To be set before it runs. */
    const float *filters;  /* unless it fuses them */
    atomic_bool *unsuited; /* set if the filters' values rule the route out after all */
} ht_winograd;

/* Before it is planned: whether it can take such filters here, and whether it gains against a
 * product of f32 words or of pairs. */
bool ht_winograd_accepts(const ht_winograd *plan);
bool ht_winograd_pays(const ht_call *call, const ht_winograd *plan, bool against_pairs);
void ht_plan_winograd(const ht_call *call, ht_winograd *plan);
void ht_size_winograd_scratch(ht_winograd *planned);
/* Returns whether each tile is left, or NULL if none is. */
const bool *ht_run_winograd(const ht_call *call, const ht_winograd *plan, void *shared_scratch);
