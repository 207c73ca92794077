/* Runs the tasks of Winograd's route. */
#include "conv/winograd.h"

#include "conv/pixel_writer.h"
#include "formats/operand.h"

#include <string.h>

/* The points of some tiles, and their products with some panels of filters. */
typedef struct {
    float *points;   /* [point][tile][channel] */
    float *products; /* [panel][point][tile][filter] */
    int64_t point_pitch, product_pitch;
    bool *unsafe;
} block;

static block lay_out_block(const ht_winograd *plan, int64_t tiles, int64_t panels, ht_arena *arena)
{
    block made = {.point_pitch = tiles * plan->reader.pitch + HT_POINT_GAP,
                  .product_pitch = (tiles + HT_LEAST_MR) * plan->panel_width + HT_POINT_GAP};
    made.points = ht_take(arena, made.point_pitch, HT_TILE_POINTS * sizeof(float));
    made.products = ht_take(arena, panels * made.product_pitch, HT_TILE_POINTS * sizeof(float));
    made.unsafe = ht_take(arena, tiles, sizeof(bool));
    return made;
}

typedef struct {
    const ht_winograd *plan;
    block all; /* only its `unsafe`, unless the plan is in phases */
} job;

static size_t lay_out_job(job *made, const ht_winograd *plan, char *base)
{
    ht_arena arena = {.base = base};
    made->plan = plan;
    if (plan->in_phases)
        made->all = lay_out_block(plan, plan->tiles,
                                  ht_ceil_div(plan->layer->filters, plan->panel_width), &arena);
    else
        made->all = (block){.unsafe = ht_take(&arena, plan->tiles, sizeof(bool))};
    return arena.used;
}

typedef struct {
    ht_range held; /* those in its block */
    block tiles;
    char *staged;
    float *zeros, *slopes, *gains, *halfway, *results, *terms;
    float *filters; /* one part, if the plan fuses them */
    void *filter_scratch;
} worker;

static size_t lay_out_worker(const ht_winograd *plan, char *base)
{
    int64_t channels = plan->reader.pitch;
    int64_t staged_pixels =
        plan->stages ? HT_TILE_REACH * (plan->window_tiles * HT_TILE_SIDE + 2) : 0;
    ht_arena arena = {.base = base};
    worker *place = ht_take(&arena, 1, sizeof *place), made = {0};
    made.staged = ht_take(&arena, staged_pixels * channels, (size_t)ht_reader_bytes(&plan->reader));
    made.zeros = ht_take(&arena, channels, sizeof(float));
    made.slopes = ht_take(&arena, channels, sizeof(float));
    made.gains = ht_take(&arena, channels, sizeof(float));
    made.halfway = ht_take(&arena, channels, HT_HALFWAY_PIXELS * sizeof(float));
    if (!plan->in_phases)
        made.tiles = lay_out_block(plan, plan->grid.axes[HT_ROW_AXIS].largest, 1, &arena);
    made.results =
        ht_take(&arena, plan->window_tiles * HT_TILE_SIDE * HT_TILE_SIDE * plan->panel_width, 4);
    made.terms = ht_take_terms(&arena, plan->panel_width);
    if (plan->w)
        made.filter_scratch = ht_take(&arena, 1, ht_winograd_filter_worker_bytes(plan->target));
    const int64_t part[] = {1, 3, 3, HT_TRANSFORMED_CHANNELS};
    if (plan->fuses_filters)
        made.filters = ht_take(&arena, 1, ht_winograd_filter_bytes(plan->target, part));
    if (place)
        *place = made;
    return arena.used;
}

void ht_size_winograd_scratch(ht_winograd *planned)
{
    planned->shared_bytes = lay_out_job(&(job){0}, planned, NULL);
    planned->worker_bytes = lay_out_worker(planned, NULL);
}

static worker *start_worker(const ht_winograd *plan, worker *own, bool transforms_tiles)
{
    if (!ht_starts_worker(own))
        return own;
    lay_out_worker(plan, (char *)own);
    int64_t channels = transforms_tiles ? plan->reader.pitch : 0;
    memset(own->zeros, 0, (size_t)channels * sizeof(float));
    ht_draw_slopes(own->slopes, 0, channels, plan->layer->channels);
    for (int64_t channel = 0; channel < channels; channel++)
        own->gains[channel] = ht_is_dead_channel(plan->survey, channel) ? 0 : 1;
    return own;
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
                        .row_step = down->dilation,
                        .column = left + window->across.first * across->dilation,
                        .columns = window->across.end - window->across.first,
                        .column_step = across->dilation,
                        .channels = layer->channels};
    window->pixels =
        ht_take_pixels(layer, &inside, &plan->reader, plan->stages ? own->staged : NULL);
    window->channels = layer->channels;
    window->pitch = plan->reader.pitch;
    window->zeros = own->zeros;
    window->slopes = own->slopes;
    window->gains = own->gains;
    window->most_contrast = plan->most_contrast;
    window->halfway = own->halfway;
}

/* In these steps, the block starts with the first of the tiles. */
static void transform_tiles(const ht_winograd *plan, const worker *own, const block *to,
                            ht_range tiles)
{
    for (int64_t done = 0; done < ht_length(tiles);) {
        tile_run run = run_at(plan, tiles.first + done, tiles.end);
        place_pixels(plan, own, &run);
        HT_KERNELS(ht_winograd_kernels, plan)
            ->transform_tiles(to->points + done * plan->reader.pitch, to->point_pitch,
                              to->unsafe + done, &run.window);
        done += run.window.tiles;
    }
}

/* Each part of the filters is used while it is in a near cache. */
static bool multiply_part_by_part(const ht_winograd *plan, worker *own, ht_point_product *product,
                                  int64_t filter)
{
    product->filters = own->filters;
    product->filter_pitch = ht_filter_point_pitch(plan->target, HT_TRANSFORMED_CHANNELS);
    for (int64_t channel = 0; channel < plan->layer->channels; channel += product->channels) {
        ht_filter_part part = {filter, product->columns, channel,
                               ht_min(plan->layer->channels - channel, HT_TRANSFORMED_CHANNELS)};
        if (!ht_transform_part(plan->target, own->filters, product->filter_pitch, plan->w, part,
                               own->filter_scratch))
            return false;
        product->points = own->tiles.points + channel;
        product->channels = part.channels;
        product->accumulate = channel > 0;
        HT_KERNELS(ht_winograd_kernels, plan)->multiply_points(product);
    }
    return true;
}

/* For a task of points by tiles by filters. False if the filters turn out to be unsuited. */
static bool multiply_points(const ht_winograd *plan, worker *own, const block *b,
                            const ht_range *task)
{
    int64_t point = task[HT_BATCH_AXIS].first, filter = task[HT_COLUMN_AXIS].first;
    ht_point_product product = {.products = b->products + point * b->product_pitch,
                                .points = b->points + point * b->point_pitch,
                                .product_pitch = b->product_pitch,
                                .point_pitch = b->point_pitch,
                                .tile_pitch = plan->reader.pitch,
                                .filter_pitch =
                                    ht_filter_point_pitch(plan->target, plan->layer->channels),
                                .count = ht_length(task[HT_BATCH_AXIS]),
                                .tiles = ht_length(task[HT_ROW_AXIS]),
                                .channels = plan->layer->channels,
                                .columns = ht_length(task[HT_COLUMN_AXIS]),
                                .run = plan->run};
    if (plan->fuses_filters)
        return multiply_part_by_part(plan, own, &product, filter);
    int64_t panel = filter / plan->panel_width;
    product.filters = plan->filters + (panel * HT_TILE_POINTS + point) * product.filter_pitch +
                      filter % plan->panel_width;
    product.prefetches = !plan->has_near_filters;
    HT_KERNELS(ht_winograd_kernels, plan)->multiply_points(&product);
    return true;
}

static void finish_tiles(const ht_winograd *plan, const worker *own, const block *b,
                         const ht_range *task)
{
    const ht_layer *layer = plan->layer;
    int64_t first = task[HT_ROW_AXIS].first, end = task[HT_ROW_AXIS].end;
    int64_t column = task[HT_COLUMN_AXIS].first, filters = ht_length(task[HT_COLUMN_AXIS]);
    ht_pixel_writer writer = {plan->result,
                              layer->across.outputs,
                              {own->results, plan->panel_width, column, filters,
                               ht_read_terms(plan->result, own->terms, 0, column, filters)}};
    for (int64_t tile = first; tile < end;) {
        int64_t safe_end = tile;
        while (safe_end < end && !b->unsafe[safe_end - first])
            safe_end++;
        tile_run run = run_at(plan, tile, safe_end);
        ht_rectangle results = {run.image * layer->down.outputs + run.row, run.window.rows,
                                run.column, run.window.columns};
        ht_pixel_epilogue out = ht_open_pixels(&writer, results);
        out.line_stride *= results.lines > 1 ? layer->down.dilation : 1;
        out.pixels.row_stride *= results.columns > 1 ? layer->across.dilation : 1;
        HT_KERNELS(ht_winograd_kernels, plan)
            ->restore_tiles(&out, filters, b->products + (tile - first) * plan->panel_width,
                            b->product_pitch, &run.window);
        ht_close_pixels(&writer, results);
        tile += ht_max(run.window.tiles, 1);
    }
}

static void run_all_steps(const void *argument, int64_t number, void *scratch)
{
    const job *j = argument;
    const ht_winograd *plan = j->plan;
    ht_range task[HT_GRID_AXES];
    if (*plan->unsuited || !ht_find_task(task, &plan->grid, number))
        return;
    worker *own = start_worker(plan, scratch, true);
    ht_range tiles = task[HT_ROW_AXIS];
    if (own->held.first != tiles.first || own->held.end != tiles.end)
        transform_tiles(plan, own, &own->tiles, tiles);
    own->held = tiles;
    /* NOLINTBEGIN(clang-analyzer-core.NonNullParamChecker): arenas give NULL only to measure */
    if (task[HT_COLUMN_AXIS].first == 0)
        memcpy(j->all.unsafe + tiles.first, own->tiles.unsafe, (size_t)ht_length(tiles));
    if (!memchr(own->tiles.unsafe, false, (size_t)ht_length(tiles)))
        return;
    /* NOLINTEND(clang-analyzer-core.NonNullParamChecker) */
    task[HT_BATCH_AXIS].end = HT_TILE_POINTS;
    if (multiply_points(plan, own, &own->tiles, task))
        finish_tiles(plan, own, &own->tiles, task);
    else
        *plan->unsuited = true;
}

typedef struct {
    const job *shared;
    const ht_grid *grid;
} phase;

static void run_one_step(const void *argument, int64_t number, void *scratch)
{
    const phase *p = argument;
    const ht_winograd *plan = p->shared->plan;
    ht_range task[HT_GRID_AXES];
    if (!ht_find_task(task, p->grid, number))
        return;
    worker *own = start_worker(plan, scratch, p->grid == &plan->transforms);
    int64_t tile = task[HT_ROW_AXIS].first, panel = task[HT_COLUMN_AXIS].first / plan->panel_width;
    block part = p->shared->all;
    part.points += tile * plan->reader.pitch;
    part.products += panel * HT_TILE_POINTS * part.product_pitch + tile * plan->panel_width;
    part.unsafe += tile;
    if (p->grid == &plan->transforms)
        transform_tiles(plan, own, &part, task[HT_ROW_AXIS]);
    else if (p->grid == &plan->products)
        multiply_points(plan, own, &part, task);
    else
        finish_tiles(plan, own, &part, task);
}

const bool *ht_run_winograd(const ht_call *call, const ht_winograd *plan, void *shared_scratch)
{
    job j;
    lay_out_job(&j, plan, shared_scratch);
    ht_reset_workers(call);
    const ht_grid *phases[] = {&plan->transforms, &plan->products, &plan->grid};
    for (int i = 0; plan->in_phases && i < 3; i++)
        ht_parallel(call, phases[i]->tasks, run_one_step, &(phase){&j, phases[i]});
    if (!plan->in_phases)
        ht_parallel(call, plan->grid.tasks, run_all_steps, &j);
    return *plan->unsuited || memchr(j.all.unsafe, true, (size_t)plan->tiles) ? j.all.unsafe : NULL;
}
