#include "ops/winograd.h"

#include "ops/operand.h"
#include "ops/outlet.h"
#include "ops/weights.h"

#include <string.h>

enum {
    FEWEST_CHANNELS = 6,
    MOST_CHANNELS = 1024,
    LONGEST_RUN = 64,
    CHANNELS_PER_TASK = 32,
    NEAR_FILTER_BYTES = 640 << 10, /* so few stay in a near cache, beside a small block */
    SMALL_BLOCK = 4 * HT_STRIP_ROWS,
    LARGE_BLOCK = 6 * HT_STRIP_ROWS,
    WINDOW_BYTES = 32 << 10,
    LINE_FLOATS = HT_CACHE_LINE / 4 /* between points, to keep them off one cache set */
};

bool ht_winograd_suits(const int64_t w_shape[4], int64_t groups)
{
    return groups == 1 && w_shape[1] == 3 && w_shape[2] == 3 && w_shape[0] >= FEWEST_CHANNELS &&
           w_shape[3] >= FEWEST_CHANNELS && w_shape[3] <= MOST_CHANNELS;
}

static bool is_dilated(const ht_layer *layer)
{
    return layer->down.dilation > 1 || layer->across.dilation > 1;
}

/* Costs are in f32 multiply-adds for each pair of a channel and a filter. */
bool ht_winograd_pays(const ht_layer *layer, const ht_result *result, bool against_pairs,
                      bool has_filters)
{
    const ht_conv_axis *down = &layer->down, *across = &layer->across;
    if (down->stride != 1 || across->stride != 1)
        return false;
    /* Pixels that are spaced out would be transposed or finished one at a time. */
    if (is_dilated(layer) && (layer->x->strides[3] != 1 || !ht_has_outlet(result)))
        return false;
    double tiles =
        (double)(layer->images * ht_tile_axis_of(down).tiles * ht_tile_axis_of(across).tiles);
    double pixels = (double)(layer->images * down->outputs * across->outputs);
    double transforms = 400 / (double)layer->filters + 200 / (double)layer->channels;
    double reading_filters =
        has_filters ? 150 : 700 + 3e6 / (double)(layer->filters * layer->channels);
    return tiles * (HT_TILE_POINTS + transforms) + reading_filters <
           pixels * (against_pairs ? 4.5 : 9);
}

static int64_t panel_width(int target)
{
    return ht_product_kernels_by_target[target]->panel_width;
}

/* Filters are [panel][point][channel][panel_width]. */
static int64_t filter_pitch(int target, int64_t channels)
{
    return channels * panel_width(target) + LINE_FLOATS;
}

size_t ht_winograd_filter_bytes(int target, const int64_t w_shape[4])
{
    ht_arena arena = {0};
    ht_take(&arena, ht_ceil_div(w_shape[0], panel_width(target)) * filter_pitch(target, w_shape[3]),
            HT_TILE_POINTS * sizeof(float));
    return arena.used;
}

size_t ht_winograd_filter_worker_bytes(int target)
{
    return HT_PANEL_SCRATCH_BYTES +
           (size_t)panel_width(target) * 9 * CHANNELS_PER_TASK * sizeof(float);
}

/* For `count` channels from an even one on, of a layer that has `channels`. Each is a multiple of
 * 2^-11 below 1/4, so that one plus its square is exact. */
static void draw_slopes(float *slopes, int64_t first, int64_t count, int64_t channels)
{
    for (int64_t i = 0; i < count; i += 2) {
        uint32_t bits = (uint32_t)(first + i + 2) * 0x9E3779B9;
        bits = (bits ^ bits >> 15) * 0x85EBCA6B;
        slopes[i] = first + i + 1 < channels ? 0x1p-11F * (float)(bits >> 23) : 0;
        slopes[i + 1] = -slopes[i];
    }
}

typedef struct {
    int target;
    float *filters;
    const ht_tensor *w;
    int64_t parts; /* of the channels */
    atomic_bool *unsuited;
} filter_job;

static void transform_part(const void *argument, int64_t task, void *scratch)
{
    const filter_job *job = argument;
    int64_t width = panel_width(job->target), channels = job->w->shape[3];
    int64_t panel = task / job->parts, pitch = filter_pitch(job->target, channels);
    ht_filter_part part = {.filter = panel * width,
                           .channel = task % job->parts * CHANNELS_PER_TASK};
    part.filters = ht_min(job->w->shape[0] - part.filter, width);
    part.channels = ht_min(channels - part.channel, CHANNELS_PER_TASK);
    float *taps = (float *)((char *)scratch + HT_PANEL_SCRATCH_BYTES);
    ht_read_filters(job->target, (ht_filter_steps){taps, part.channels, false, width}, job->w, part,
                    scratch);
    float slopes[CHANNELS_PER_TASK];
    draw_slopes(slopes, part.channel, part.channels, channels);
    if (!HT_KERNELS(ht_winograd_kernels, job)
             ->transform_filters(job->filters + panel * HT_TILE_POINTS * pitch +
                                     part.channel * width,
                                 pitch, taps, part.channels, slopes))
        *job->unsuited = true;
}

bool ht_transform_filters(const ht_call *call, float *filters, const ht_tensor *w)
{
    atomic_bool unsuited = false;
    filter_job job = {call->target, filters, w, ht_ceil_div(w->shape[3], CHANNELS_PER_TASK),
                      &unsuited};
    ht_parallel(call, ht_ceil_div(w->shape[0], panel_width(call->target)) * job.parts,
                transform_part, &job);
    return !unsuited;
}

typedef struct {
    int64_t held; /* the block whose points these are */
    int64_t point_pitch, product_pitch;
    char *staged;
    float *zeros, *slopes, *halfway, *points, *products, *results, *bias;
    bool unsafe[LARGE_BLOCK];
    void *kernel_scratch;
} worker;

static size_t lay_out_worker(const ht_winograd *plan, char *base)
{
    int64_t channels = plan->reader.pitch;
    int64_t staged_pixels =
        plan->stages ? HT_TILE_REACH * (plan->window_tiles * HT_TILE_SIDE + 2) : 0;
    size_t staged_bytes = (size_t)(staged_pixels * channels * ht_reader_bytes(&plan->reader));
    ht_arena arena = {.base = base};
    worker *place = ht_take(&arena, 1, sizeof *place), made = {.held = -1};
    made.point_pitch = plan->block_tiles * channels + LINE_FLOATS;
    made.product_pitch = plan->block_tiles * plan->width + LINE_FLOATS;
    made.staged = ht_take(&arena, 1, staged_bytes);
    made.zeros = ht_take(&arena, channels, sizeof(float));
    made.slopes = ht_take(&arena, channels, sizeof(float));
    made.halfway = ht_take(&arena, channels, HT_HALFWAY_PIXELS * sizeof(float));
    made.points = ht_take(&arena, made.point_pitch, HT_TILE_POINTS * sizeof(float));
    made.products = ht_take(&arena, made.product_pitch, HT_TILE_POINTS * sizeof(float));
    made.results =
        ht_take(&arena, plan->window_tiles * HT_TILE_SIDE * HT_TILE_SIDE * plan->width, 4);
    made.bias = ht_take(&arena, 2 * plan->width, sizeof(float));
    made.kernel_scratch = ht_take(&arena, 1, HT_PANEL_SCRATCH_BYTES);
    if (!place)
        return arena.used;
    *place = made;
    memset(made.zeros, 0, (size_t)channels * sizeof(float));
    draw_slopes(made.slopes, 0, channels, plan->layer->channels);
    if (channels != plan->layer->channels)
        memset(made.staged, 0, staged_bytes);
    return arena.used;
}

/* The kernel reads whole vectors of a wide type. Other pixels are staged so. */
static void plan_reading(ht_winograd *plan)
{
    const ht_tensor *x = plan->layer->x;
    bool as_bf16 = HT_KERNELS(ht_product_kernels, plan)->has_bf16_pairs && !x->scales.data &&
                   ht_image_suits_bf16(x);
    int64_t channels = ht_round_up(plan->layer->channels, ht_lanes(plan->target));
    plan->reader = (ht_row_reader){plan->target, as_bf16, channels};
    plan->stages = !ht_has_plain_pixels(x) || channels != plan->layer->channels;
    int64_t tile_bytes = HT_TILE_REACH * HT_TILE_SIDE * channels * ht_reader_bytes(&plan->reader);
    int64_t fewest = x->strides[3] == 1 ? 4 : 8; /* which fill the squares of a transposition */
    plan->window_tiles =
        plan->stages ? ht_clamp(WINDOW_BYTES / tile_bytes, fewest, HT_MOST_TILES) : HT_MOST_TILES;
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

void ht_plan_winograd(const ht_call *call, ht_winograd *plan)
{
    const ht_layer *layer = plan->layer;
    plan->target = call->target;
    plan->width = panel_width(call->target);
    plan->panels = ht_ceil_div(layer->filters, plan->width);
    plan->down = ht_tile_axis_of(&layer->down);
    plan->across = ht_tile_axis_of(&layer->across);
    plan->tiles = layer->images * plan->down.tiles * plan->across.tiles;

    double pairs = (double)layer->channels * (double)layer->filters;
    plan->has_near_filters = pairs * HT_TILE_POINTS * 4 <= NEAR_FILTER_BYTES;
    int64_t most = plan->has_near_filters ? SMALL_BLOCK : LARGE_BLOCK;
    int64_t blocks = ht_ceil_div(plan->tiles, most);
    plan->workers = ht_workers_for(call, blocks * plan->panels, (double)plan->tiles * pairs / 3);
    if (plan->panels % plan->workers != 0)
        blocks = ht_round_up(blocks, plan->workers);
    /* Strips of an even height are the quickest. */
    plan->block_tiles =
        ht_max(ht_round_up(ht_ceil_div(plan->tiles, blocks), 2), HT_LEAST_STRIP_ROWS);
    plan_guard(plan);
    plan_reading(plan);
    plan->worker_bytes = lay_out_worker(plan, NULL);
}

/* Tiles side by side in one image. */
typedef struct {
    int64_t image, row, column; /* of the first result */
    ht_tile_window window;
} tile_run;

/* In the same phase, and including it. */
static int64_t results_from(const ht_conv_axis *axis, int64_t first, int64_t most)
{
    return ht_places_before(axis->outputs, first, axis->dilation, most);
}

static tile_run run_at(const ht_winograd *plan, int64_t tile, int64_t end)
{
    const ht_layer *layer = plan->layer;
    int64_t at[3];
    ht_unravel(at, tile, 3, (int64_t[]){layer->images, plan->down.tiles, plan->across.tiles});
    tile_run run;
    run.image = at[0];
    run.row = ht_first_of_tile(&plan->down, at[1]);
    run.column = ht_first_of_tile(&plan->across, at[2]);
    run.window.rows = results_from(&layer->down, run.row, HT_TILE_SIDE);
    run.window.columns = results_from(&layer->across, run.column,
                                      ht_min(end - tile, plan->window_tiles) * HT_TILE_SIDE);
    run.window.tiles = ht_ceil_div(run.window.columns, HT_TILE_SIDE);
    return run;
}

static ht_pixels take_dilated_pixels(const ht_winograd *plan, ht_region region, char *staged)
{
    const ht_layer *layer = plan->layer;
    if (!staged || region.columns == 0) {
        ht_pixels pixels = ht_take_pixels(layer, &region, &plan->reader, NULL);
        pixels.line_stride *= region.rows > 1 ? layer->down.dilation : 1;
        pixels.pixel_stride *= region.columns > 1 ? layer->across.dilation : 1;
        return pixels;
    }
    int64_t bytes = plan->reader.pitch * ht_reader_bytes(&plan->reader);
    for (int64_t line = 0; line < region.rows; line++, region.row += layer->down.dilation)
        ht_read_spaced_pixels(layer, &plan->reader, staged + line * region.columns * bytes,
                              layer->across.dilation, &region);
    return (ht_pixels){staged, plan->reader.as_bf16 ? HT_BF16 : HT_F32, region.columns * bytes,
                       bytes};
}

static void place_pixels(const ht_winograd *plan, const worker *own, tile_run *run)
{
    const ht_layer *layer = plan->layer;
    const ht_conv_axis *down = &layer->down, *across = &layer->across;
    ht_tile_window *window = &run->window;
    int64_t top = ht_first_pixel(down, run->row), left = ht_first_pixel(across, run->column);
    window->down = ht_places_within(down, top, down->dilation, HT_TILE_REACH);
    window->across =
        ht_places_within(across, left, across->dilation, window->tiles * HT_TILE_SIDE + 2);
    ht_region inside = {.image = run->image,
                        .row = top + window->down.first * down->dilation,
                        .rows = window->down.end - window->down.first,
                        .column = left + window->across.first * across->dilation,
                        .columns = window->across.end - window->across.first,
                        .channels = layer->channels};
    char *staged = plan->stages ? own->staged : NULL;
    window->pixels = is_dilated(layer) ? take_dilated_pixels(plan, inside, staged)
                                       : ht_take_pixels(layer, &inside, &plan->reader, staged);
    window->channels = plan->reader.pitch;
    window->zeros = own->zeros;
    window->slopes = own->slopes;
    window->most_contrast = plan->most_contrast;
    window->halfway = own->halfway;
}

static void transform_block(const ht_winograd *plan, worker *own, int64_t first, int64_t end)
{
    int64_t channels = plan->reader.pitch, missing = HT_LEAST_STRIP_ROWS - (end - first);
    for (int64_t tile = first; tile < end;) {
        tile_run run = run_at(plan, tile, end);
        place_pixels(plan, own, &run);
        HT_KERNELS(ht_winograd_kernels, plan)
            ->transform_tiles(own->points + (tile - first) * channels, own->point_pitch,
                              own->unsafe + (tile - first), &run.window);
        tile += run.window.tiles;
    }
    for (int64_t point = 0; missing > 0 && point < HT_TILE_POINTS; point++)
        memset(own->points + point * own->point_pitch + (end - first) * channels, 0,
               (size_t)(missing * channels) * sizeof(float));
}

static void multiply_points(const ht_winograd *plan, worker *own, int64_t tiles, int64_t panel,
                            int64_t filters)
{
    int64_t channels = plan->layer->channels, pitch = filter_pitch(plan->target, channels);
    for (int64_t point = 0; point < HT_TILE_POINTS; point++)
        for (int64_t first = 0, count; first < channels; first += count) {
            count = ht_min(channels - first, plan->run);
            const float *words =
                plan->filters + (panel * HT_TILE_POINTS + point) * pitch + first * plan->width;
            const float *next =
                words + count * plan->width + (first + count < channels ? 0 : LINE_FLOATS);
            ht_matrix steps = ht_f32_matrix(words, count, filters, plan->width);
            ht_panel w = {ht_transposed(&steps), HT_F32_WORDS, true,
                          plan->has_near_filters ? HT_NEAR : HT_REUSED, .next = (const char *)next};
            ht_row_block x = {HT_F32_WORDS, tiles, plan->reader.pitch,
                              (uint32_t *)own->points + point * own->point_pitch + first,
                              .scales = NULL};
            HT_KERNELS(ht_product_kernels, plan)
                ->multiply(own->products + point * own->product_pitch, first > 0, &x, &w, NULL,
                           own->kernel_scratch);
        }
}

static void finish_block(const ht_winograd *plan, worker *own, int64_t first, int64_t end,
                         ht_sums sums)
{
    const ht_layer *layer = plan->layer;
    ht_pixel_writer writer = {plan->result, layer->across.outputs, sums, NULL};
    ht_start_pixel_writer(&writer, own->bias);
    for (int64_t tile = first; tile < end;) {
        int64_t safe_end = tile;
        while (safe_end < end && !own->unsafe[safe_end - first])
            safe_end++;
        tile_run run = run_at(plan, tile, safe_end);
        ht_rectangle results = {run.image * layer->down.outputs + run.row, run.window.rows,
                                run.column, run.window.columns};
        ht_outlet out = ht_open_outlet(&writer, results);
        out.line_stride *= results.lines > 1 ? layer->down.dilation : 1;
        out.pixel_stride *= results.columns > 1 ? layer->across.dilation : 1;
        HT_KERNELS(ht_winograd_kernels, plan)
            ->restore_tiles(&out, sums.columns, own->products + (tile - first) * plan->width,
                            own->product_pitch, &run.window);
        ht_close_outlet(&writer, results);
        tile += ht_max(run.window.tiles, 1);
    }
}

static void run_task(const void *job, int64_t task, void *scratch)
{
    const ht_winograd *plan = job;
    worker *own = scratch;
    int64_t block = task / plan->panels, panel = task % plan->panels, column = panel * plan->width;
    int64_t first = block * plan->block_tiles, end = ht_min(first + plan->block_tiles, plan->tiles);
    int64_t filters = ht_min(plan->layer->filters - column, plan->width);
    if (own->held != block)
        transform_block(plan, own, first, end);
    own->held = block;
    if (panel == 0)
        memcpy(plan->unsafe + first, own->unsafe, (size_t)(end - first) * sizeof(bool));
    if (!memchr(own->unsafe, false, (size_t)(end - first)))
        return;
    multiply_points(plan, own, end - first, panel, filters);
    finish_block(plan, own, first, end,
                 (ht_sums){own->results, plan->width, column, filters, NULL});
}

bool ht_run_winograd(const ht_call *call, const ht_winograd *plan)
{
    for (int i = 0; i < call->workers; i++)
        lay_out_worker(plan, ht_worker_scratch(call, i));
    ht_parallel(call, ht_ceil_div(plan->tiles, plan->block_tiles) * plan->panels, run_task, plan);
    return memchr(plan->unsafe, true, (size_t)plan->tiles) != NULL;
}
