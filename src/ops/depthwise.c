#include "ops/depthwise.h"

#include "kernels/depthwise.h"
#include "ops/operand.h"

#include <string.h>

enum {
    IMAGES,
    ROWS,
    COLUMNS,
    FILTERS
};

enum {
    SUMS_FLOATS = 6144,      /* they stay in the first cache */
    STAGED_FLOATS = 1 << 16, /* and these in the second */
    MOST_COLUMNS = 64,
    TASKS_PER_WORKER = 4
};

bool ht_depthwise_suits(int target, const int64_t w_shape[4], int64_t groups)
{
    int64_t half_vector = ht_product_kernels_by_target[target]->panel_width / 8;
    return groups > 1 && w_shape[0] / groups <= half_vector && w_shape[3] >= 1 && w_shape[3] <= 16;
}

typedef struct {
    ht_depthwise_step *steps;
    float *staged, *unspread, *sums, *bias;
    size_t bytes;
} worker;

static int64_t pixels_met(const ht_conv_axis *axis, int64_t outputs)
{
    return ht_min(ht_pixels_under(axis, outputs), axis->size);
}

/* Of a staged pixel. The extra cache line keeps neighbours off one cache set. */
static int64_t pixel_floats(const ht_depthwise *plan)
{
    return plan->layer->channels * plan->pitch + HT_CACHE_LINE / 4;
}

static worker lay_out_worker(const ht_depthwise *plan, char *base)
{
    const ht_layer *layer = plan->layer;
    int64_t lines = plan->stages ? pixels_met(&layer->down, plan->size[ROWS]) : 0;
    int64_t line_floats = pixels_met(&layer->across, plan->size[COLUMNS]) * pixel_floats(plan);
    ht_arena arena = {.base = base};
    worker own;
    own.steps = ht_take(&arena, plan->w->tensor.shape[1], sizeof *own.steps);
    own.staged = ht_take(&arena, line_floats + plan->pitch, (size_t)lines * sizeof(float));
    own.unspread = ht_take(&arena, plan->stages ? line_floats : 0, sizeof(float));
    own.sums = ht_take(&arena, plan->rows * plan->size[COLUMNS] * plan->pitch, sizeof(float));
    own.bias = ht_take(&arena, plan->pitch, sizeof(float));
    own.bytes = arena.used;
    return own;
}

static int64_t even_share(int64_t count, int64_t most)
{
    return ht_ceil_div(count, ht_ceil_div(count, most));
}

static bool spreads(const ht_layer *layer)
{
    return layer->channels > 1 || layer->filters > 1;
}

static bool needs_staging(const ht_layer *layer)
{
    const ht_tensor *x = layer->x;
    const int64_t *scale_strides = x->scales.strides;
    bool one_scale =
        ht_is_fp8(x->dtype) && (scale_strides[1] | scale_strides[2] | scale_strides[3]) == 0;
    return spreads(layer) || x->strides[3] != 1 || (x->scales.data && !one_scale);
}

/* Staged pixels serve at least as many results as the filters reach, so few are staged twice. */
static int64_t least_share(const ht_depthwise *plan, const ht_conv_axis *axis)
{
    return plan->stages ? ht_ceil_div(ht_pixels_under(axis, 1), axis->stride) : 1;
}

static void plan_window(ht_depthwise *plan, int64_t width)
{
    const ht_layer *layer = plan->layer;
    const ht_conv_axis *down = &layer->down, *across = &layer->across;
    int64_t filters = layer->groups * layer->filters, *size = plan->size;
    plan->stages = needs_staging(layer);
    int64_t panels =
        spreads(layer) ? 1
                       : ht_max(SUMS_FLOATS / 2 / width / ht_min(across->outputs, MOST_COLUMNS), 1);
    if (!spreads(layer) && filters < 3 * width)
        panels = 3;
    size[FILTERS] = ht_min(even_share(ht_ceil_div(filters, width), panels) * width, filters);
    plan->pitch = ht_round_up(size[FILTERS], width / 2);
    size[COLUMNS] =
        even_share(across->outputs, ht_max(ht_max(MOST_COLUMNS, SUMS_FLOATS / plan->pitch),
                                           least_share(plan, across)));
    plan->rows = even_share(down->outputs, ht_max(SUMS_FLOATS / (size[COLUMNS] * plan->pitch), 2));
    if (!plan->stages)
        return;
    int64_t line_floats = pixels_met(across, size[COLUMNS]) * pixel_floats(plan);
    int64_t rows = STAGED_FLOATS / ht_max(line_floats, 1) / down->stride;
    size[ROWS] = even_share(down->outputs, ht_max(rows, 2 * least_share(plan, down)));
}

void ht_plan_depthwise(const ht_call *call, ht_depthwise *plan)
{
    const ht_layer *layer = plan->layer;
    const int64_t extents[] = {layer->images, layer->down.outputs, layer->across.outputs,
                               layer->groups * layer->filters};
    plan->target = call->target;
    plan->size[IMAGES] = 1;
    plan->size[ROWS] = extents[ROWS];
    plan_window(plan, plan->w->width);

    double nanoseconds = (double)(plan->w->tensor.shape[1] + 12) / 100;
    int64_t tasks = 1;
    for (int axis = 0; axis < 4; axis++) {
        nanoseconds *= (double)extents[axis];
        tasks *= plan->tasks[axis] = ht_ceil_div(extents[axis], plan->size[axis]);
    }
    plan->workers = ht_workers_for(call, tasks * extents[ROWS], nanoseconds);
    if (plan->workers > 1 && tasks < (int64_t)plan->workers * TASKS_PER_WORKER) {
        plan->size[ROWS] =
            ht_ceil_div(extents[ROWS], ht_round_up(plan->tasks[ROWS], plan->workers));
        plan->tasks[ROWS] = ht_ceil_div(extents[ROWS], plan->size[ROWS]);
    }
    plan->worker_bytes = lay_out_worker(plan, NULL).bytes;
}

typedef struct {
    const ht_depthwise *plan;
    worker own;
    int64_t first[4], count[4];
} part;

/* The axis as some of its results see it, with the first pixel that they meet. */
static ht_conv_axis part_of(ht_conv_axis axis, int64_t first, int64_t outputs, int64_t *pixel)
{
    int64_t start = first * axis.stride - axis.before;
    *pixel = ht_clamp(start, 0, axis.size);
    axis.size = ht_clamp(start + ht_pixels_under(&axis, outputs), *pixel, axis.size) - *pixel;
    axis.before = *pixel - start;
    axis.outputs = outputs;
    return axis;
}

static void stage_pixels(const part *task, ht_depthwise_window *window, int64_t row, int64_t column)
{
    const ht_depthwise *plan = task->plan;
    const ht_layer *layer = plan->layer;
    int64_t group = task->first[FILTERS] / layer->filters, pixels = window->across.size;
    ht_narrow_groups groups = {0, layer->channels, layer->filters,
                               task->first[FILTERS] - group * layer->filters};
    groups.count = ht_ceil_div(groups.lost + task->count[FILTERS], layer->filters);
    int64_t channels = groups.count * layer->channels;
    ht_row_reader reader = {.target = plan->target,
                            .pitch = spreads(layer) ? channels : pixel_floats(plan)};
    int64_t line_floats = pixels * pixel_floats(plan);
    for (int64_t i = 0; i < window->down.size; i++) {
        float *to = task->own.staged + i * line_floats;
        ht_matrix line =
            ht_input_line(layer, task->first[IMAGES], row + i, group * layer->channels, channels);
        ht_read_pixels(&reader, spreads(layer) ? task->own.unspread : to, &line, column, 1, pixels);
        if (spreads(layer))
            HT_KERNELS(ht_depthwise_kernels, plan)
                ->spread(to, pixel_floats(plan), plan->pitch, task->own.unspread, pixels, &groups);
    }
    window->x = (const char *)task->own.staged;
    window->dtype = HT_F32;
    window->plane_stride = 4 * plan->pitch;
    window->pixel_stride = 4 * pixel_floats(plan);
    window->line_stride = 4 * line_floats;
}

static void borrow_pixels(const part *task, ht_depthwise_window *window, int64_t row,
                          int64_t column)
{
    const ht_tensor *x = task->plan->layer->x;
    ht_matrix pixels =
        ht_matrix_at(x, (int64_t[]){task->first[IMAGES], row, column, task->first[FILTERS]}, 1, 2);
    window->x = pixels.data;
    window->dtype = pixels.dtype;
    window->line_stride = pixels.row_stride;
    window->pixel_stride = pixels.column_stride;
    pixels.rows = 1;
    if (pixels.scales.data)
        HT_KERNELS(ht_words_kernels, task->plan)->read_row_scales(&window->scale, &pixels);
}

static void place_window(const part *task, ht_depthwise_window *window)
{
    const ht_depthwise *plan = task->plan;
    const ht_layer *layer = plan->layer;
    int64_t row, column;
    window->down = part_of(layer->down, task->first[ROWS], task->count[ROWS], &row);
    window->across = part_of(layer->across, task->first[COLUMNS], task->count[COLUMNS], &column);
    window->x = (const char *)task->own.sums; /* for a window that lies wholly in the padding */
    window->dtype = HT_F32;
    window->scale = 1;
    window->line_stride = window->pixel_stride = window->plane_stride = 0;
    if (window->down.size > 0 && window->across.size > 0)
        (plan->stages ? stage_pixels : borrow_pixels)(task, window, row, column);
    window->planes = layer->channels;
    window->filters = task->count[FILTERS];
    window->panel_bytes = plan->w->panel_bytes;
    window->w = plan->w->panels + task->first[FILTERS] / plan->w->width * window->panel_bytes;
    window->sums = task->own.sums;
    window->pitch = plan->pitch;
    window->steps = task->own.steps;
}

static void convolve_rows(const part *task)
{
    const ht_depthwise *plan = task->plan;
    int64_t filter = task->first[FILTERS], width = plan->layer->across.outputs;
    int64_t line = task->first[IMAGES] * plan->layer->down.outputs + task->first[ROWS];
    ht_depthwise_window window;
    place_window(task, &window);
    ht_sums sums = {NULL, plan->pitch, filter, window.filters,
                    ht_read_bias(plan->result, task->own.bias, filter, window.filters)};
    for (int64_t end = line + task->count[ROWS]; line < end;) {
        int64_t rows = window.down.outputs = ht_min(end - line, plan->rows);
        HT_KERNELS(ht_depthwise_kernels, plan)->convolve(&window);
        window.down.before -= rows * window.down.stride;
        int64_t together = window.across.outputs == width ? rows : 1;
        sums.values = window.sums;
        for (; rows > 0; rows -= together, line += together)
            ht_finish_rows(plan->result, &sums, line * width + task->first[COLUMNS],
                           together * window.across.outputs);
    }
}

static void run_task(const void *job, int64_t number, void *scratch)
{
    const ht_depthwise *plan = job;
    const ht_layer *layer = plan->layer;
    const int64_t extents[] = {layer->images, layer->down.outputs, layer->across.outputs,
                               layer->groups * layer->filters};
    part task = {.plan = plan, .own = lay_out_worker(plan, scratch)};
    ht_unravel(task.first, number, 4, plan->tasks);
    for (int axis = 0; axis < 4; axis++) {
        task.first[axis] *= plan->size[axis];
        task.count[axis] = ht_min(extents[axis] - task.first[axis], plan->size[axis]);
    }
    convolve_rows(&task);
}

void ht_run_depthwise(const ht_call *call, const ht_depthwise *plan)
{
    const int64_t *tasks = plan->tasks;
    ht_parallel(call, tasks[IMAGES] * tasks[ROWS] * tasks[COLUMNS] * tasks[FILTERS], run_task,
                plan);
}
