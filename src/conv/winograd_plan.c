/* Decides whether Winograd's route takes a layer, and cuts it into tasks. */
#include "conv/pixel_writer.h"
#include "conv/tuning.h"
#include "conv/winograd.h"

enum {
    LONGEST_RUN = 64 /* of channels, that the guard allows for */
};

bool ht_winograd_suits(const int64_t w_shape[4], int64_t groups)
{
    return groups == 1 && w_shape[1] == 3 && w_shape[2] == 3 &&
           w_shape[0] >= HT_FEWEST_WINOGRAD_CHANNELS && w_shape[3] >= HT_FEWEST_WINOGRAD_CHANNELS &&
           w_shape[3] <= HT_LISTED_CHANNELS;
}

static int64_t tiles_of(const ht_layer *layer)
{
    return layer->images * ht_tile_axis_of(&layer->down).tiles *
           ht_tile_axis_of(&layer->across).tiles;
}

static bool has_near_filters(const ht_layer *layer)
{
    return layer->filters <= HT_NEAR_FILTER_BYTES / (4 * HT_TILE_POINTS * layer->channels);
}

static double vectors_of(int64_t count, int target)
{
    return (double)ht_ceil_div(count, ht_lanes(target));
}

/* To read or transform one channel of a vector of filters. Fused filters are transformed again for
 * each block of tiles. */
static double cycles_of_filters(const ht_layer *layer, bool is_packed)
{
    if (has_near_filters(layer))
        return is_packed ? 50 : 350;
    int64_t blocks = ht_ceil_div(ht_min(tiles_of(layer), HT_MOST_FUSED_TILES), HT_LARGE_TILE_BLOCK);
    return is_packed ? 130 : 300 * (double)blocks;
}

/* The constants in these estimates were fitted to timings. `make crossovers` checks them. */
static double cycles_of_winograd(const ht_layer *layer, int target, bool is_packed)
{
    int64_t tiles = tiles_of(layer);
    double filters = vectors_of(layer->filters, target);
    double each_channel = (double)ht_max(tiles, HT_LEAST_MR) * (filters > 1 ? 18 * filters : 24) +
                          filters * cycles_of_filters(layer, is_packed);
    return (double)layer->channels * each_channel +
           (double)tiles * (380 * vectors_of(layer->channels, target) + 195 * filters);
}

static double cycles_of_direct(const ht_layer *layer, int target, bool pairs, bool is_packed)
{
    double filters = vectors_of(layer->filters, target),
           words = (double)layer->channels / (pairs ? 2 : 1);
    double pixels = (double)layer->down.outputs * (double)layer->across.outputs;
    double each_pixel = (0.52 * 9 * words + 6) * filters + 14 * vectors_of(layer->channels, target);
    return (double)layer->images * pixels * each_pixel + 9 * words * filters * (is_packed ? 8 : 21);
}

bool ht_winograd_accepts(const ht_winograd *plan)
{
    const ht_layer *layer = plan->layer;
    bool is_dilated = layer->down.dilation > 1 || layer->across.dilation > 1;
    /* Pixels that are spaced out would be transposed or finished one at a time. */
    return layer->down.stride == 1 && layer->across.stride == 1 &&
           (!is_dilated || (layer->x->strides[3] == 1 && ht_has_plain_epilogue(plan->result)));
}

bool ht_winograd_pays(const ht_call *call, const ht_winograd *plan, bool against_pairs)
{
    return cycles_of_winograd(plan->layer, call->target, !plan->w) <
           cycles_of_direct(plan->layer, call->target, against_pairs, !plan->w || plan->w->panels);
}

/* The kernel reads pixels of a wide type. Other pixels are staged so. */
static void plan_reading(ht_winograd *plan)
{
    const ht_tensor *x = plan->layer->x;
    bool as_bf16 =
        HT_KERNELS(ht_bf16_engine, plan)->is_fast && !x->scales.data && ht_image_suits_bf16(x);
    int64_t channels = ht_round_up(plan->layer->channels, ht_lanes(plan->target));
    plan->reader = (ht_row_reader){plan->target, as_bf16, channels};
    plan->stages = !ht_has_plain_pixels(x);
    int64_t tile_bytes = HT_TILE_REACH * HT_TILE_SIDE * channels * ht_reader_bytes(&plan->reader);
    int64_t fewest = x->strides[3] == 1 ? 4 : 8; /* which fill the squares of a transposition */
    plan->window_tiles =
        plan->stages ? ht_clamp(HT_WINOGRAD_STAGED_BYTES / tile_bytes, fewest, HT_MOST_TILES)
                     : HT_MOST_TILES;
}

/* Rounding errors follow the partial sums. Those grow most where the pixels match a filter in every
 * channel, and then the error's square, over the promise's, is in proportion to the run, the
 * channels and the contrast. */
static void plan_guard(ht_winograd *plan)
{
    int64_t channels = plan->layer->channels;
    plan->run = ht_round_up(ht_ceil_div(channels, ht_ceil_div(channels, LONGEST_RUN)), 8);
    plan->most_contrast = (float)ht_clamp(1536 / channels, 3, 64);
}

/* Reading the filters costs as much as some tiles, and transforming the tiles as some filters.
 * Tiles come in twos, as a GEMM's of an even height are the quickest. */
static void plan_tasks(const ht_call *call, ht_winograd *plan)
{
    int64_t width = plan->panel_width,
            block = plan->has_near_filters ? HT_SMALL_TILE_BLOCK : HT_LARGE_TILE_BLOCK;
    double filter_cost = plan->fuses_filters ? 16 : plan->has_near_filters ? 2 : 7;
    plan->grid =
        (ht_grid){.axes = {{1, 1, 1, .most = 1},
                           {plan->tiles, 2, 2, block, .overhead = filter_cost},
                           {plan->layer->filters, width / 2, width, width, .overhead = 32}}};
    double nanoseconds = cycles_of_winograd(plan->layer, call->target, !plan->w) / 4;
    plan->workers = ht_workers_for(call, INT64_MAX, nanoseconds);
    ht_partition(&plan->grid, plan->workers);
    /* What goes through shared scratch leaves the near caches, and so do filters that are not
     * packed. */
    double in_phases = nanoseconds * (plan->w ? 1.7 : 1.3) / plan->workers + HT_PHASES_NANOSECONDS;
    plan->in_phases = in_phases < nanoseconds * ht_cell_share(&plan->grid);
    if (!plan->in_phases) {
        plan->workers = plan->grid.workers;
        return;
    }
    const ht_grid_axis one = {1, 1, 1, .most = 1}, tiles = {plan->tiles, 1, 1, .most = block};
    const ht_grid_axis filters = {plan->layer->filters, width, width, .most = width};
    plan->fuses_filters = false;
    plan->transforms = (ht_grid){.axes = {one, tiles, one}};
    plan->products = (ht_grid){.axes = {{HT_TILE_POINTS, 1, 1, .most = HT_TILE_POINTS},
                                        {plan->tiles, HT_MR, HT_MR, 2 * block, .overhead = 7},
                                        filters}};
    plan->grid = (ht_grid){.axes = {one, tiles, filters}};
    ht_partition(&plan->transforms, plan->workers);
    ht_partition(&plan->products, plan->workers);
    ht_partition(&plan->grid, plan->workers);
}

void ht_plan_winograd(const ht_call *call, ht_winograd *plan)
{
    const ht_layer *layer = plan->layer;
    plan->target = call->target;
    plan->panel_width = ht_panel_width(call->target);
    plan->down = ht_tile_axis_of(&layer->down);
    plan->across = ht_tile_axis_of(&layer->across);
    plan->tiles = tiles_of(layer);

    plan->has_near_filters =
        has_near_filters(layer) && (!plan->w || plan->tiles > HT_LARGE_TILE_BLOCK);
    plan_guard(plan);
    if (plan->w && !plan->has_near_filters && plan->tiles <= HT_MOST_FUSED_TILES) {
        /* Few tiles do not repay writing the transformed filters to memory. But fused ones could
         * prove unsuited after some results are written, which must not be the addends too. */
        plan->fuses_filters = plan->result->add.data != plan->result->out.data;
        plan->run = HT_TRANSFORMED_CHANNELS; /* fused or not, so that the sums are the same */
    }
    plan_tasks(call, plan);
    plan_reading(plan);
    ht_size_winograd_scratch(plan);
}
