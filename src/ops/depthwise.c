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
    WINDOW_FLOATS = 8192, /* the lines under one line of results stay in the first cache */
    SUMS_FLOATS = 2048,
    FEWEST_COLUMNS = 16,
    TASKS_PER_WORKER = 4
};

bool ht_depthwise_suits(int target, const int64_t w_shape[4], int64_t groups)
{
    int64_t half_vector = ht_product_kernels_by_target[target]->panel_width / 8;
    return groups > 1 && w_shape[0] / groups <= half_vector && w_shape[3] >= 1 && w_shape[3] <= 16;
}

typedef struct {
    int64_t *names; /* of the input line in each slot of the window */
    const float **taps;
    float *window, *unspread, *sums, *bias;
    int64_t line_pitch;
    size_t bytes;
} worker;

static worker lay_out_worker(const ht_depthwise *plan, char *base)
{
    const ht_layer *layer = plan->layer;
    ht_arena arena = {.base = base};
    worker own = {.line_pitch = (plan->line_pixels * layer->channels + 1) * plan->pitch};
    own.names = ht_take(&arena, layer->down.taps, sizeof *own.names);
    own.taps = ht_take(&arena, plan->w->tensor.shape[1], sizeof *own.taps);
    own.window = ht_take(&arena, own.line_pitch, (size_t)layer->down.taps * sizeof(float));
    own.unspread = ht_take(&arena, own.line_pitch, sizeof(float));
    own.sums = ht_take(&arena, plan->rows * plan->size[COLUMNS] * plan->pitch, sizeof(float));
    own.bias = ht_take(&arena, plan->pitch, sizeof(float));
    own.bytes = arena.used;
    return own;
}

static int64_t even_share(int64_t count, int64_t most)
{
    return ht_ceil_div(count, ht_ceil_div(count, most));
}

static int64_t pixels_under(const ht_conv_axis *axis, int64_t outputs)
{
    return (outputs - 1) * axis->stride + (axis->taps - 1) * axis->dilation + 1;
}

static void plan_window(ht_depthwise *plan, int64_t width)
{
    const ht_layer *layer = plan->layer;
    const ht_conv_axis *across = &layer->across;
    int64_t filters = layer->groups * layer->filters, *size = plan->size;
    int64_t per_result = layer->down.taps * layer->channels * ht_min(across->stride, across->taps);
    int64_t results = WINDOW_FLOATS / per_result;
    int64_t panels = ht_max(results / ht_min(across->outputs, FEWEST_COLUMNS) / width, 1);
    size[FILTERS] = ht_min(even_share(ht_ceil_div(filters, width), panels) * width, filters);
    plan->pitch = ht_round_up(size[FILTERS], width / 2);
    size[COLUMNS] = even_share(across->outputs, ht_max(results / plan->pitch, FEWEST_COLUMNS));
    size[COLUMNS] = ht_min(ht_round_up(size[COLUMNS], 4), across->outputs);
    plan->by_tap = pixels_under(across, size[COLUMNS]) > size[COLUMNS] * across->taps;
    plan->line_pixels =
        plan->by_tap ? size[COLUMNS] * across->taps : pixels_under(across, size[COLUMNS]);
    plan->rows = size[COLUMNS] < across->outputs
                     ? 1
                     : ht_max(SUMS_FLOATS / (size[COLUMNS] * plan->pitch), 1);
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
        plan->size[ROWS] = ht_ceil_div(extents[ROWS], plan->workers);
        plan->tasks[ROWS] = ht_ceil_div(extents[ROWS], plan->size[ROWS]);
    }
    plan->worker_bytes = lay_out_worker(plan, NULL).bytes;
}

typedef struct {
    const ht_depthwise *plan;
    worker own;
    int64_t first[4], count[4];
} part;

static void stage_line(const part *task, float *to, int64_t row)
{
    const ht_depthwise *plan = task->plan;
    const ht_layer *layer = plan->layer;
    const ht_conv_axis *across = &layer->across;
    int64_t group = task->first[FILTERS] / layer->filters, columns = task->count[COLUMNS];
    ht_narrow_groups groups = {0, layer->channels, layer->filters,
                               task->first[FILTERS] - group * layer->filters};
    groups.count = ht_ceil_div(groups.lost + task->count[FILTERS], layer->filters);
    ht_matrix line = ht_input_line(layer, task->first[IMAGES], row, group * layer->channels,
                                   groups.count * layer->channels);

    bool spreads = layer->channels > 1 || layer->filters > 1;
    ht_row_reader reader = {.target = plan->target, .pitch = spreads ? line.columns : plan->pitch};
    float *pixels = spreads ? task->own.unspread : to;
    int64_t first = task->first[COLUMNS] * across->stride - across->before;
    int64_t runs = plan->by_tap ? across->taps : 1;
    int64_t count = plan->by_tap ? columns : pixels_under(across, columns);
    for (int64_t run = 0; run < runs; run++)
        ht_read_pixels(&reader, pixels + run * count * reader.pitch, &line,
                       first + run * across->dilation, plan->by_tap ? across->stride : 1, count);
    if (spreads)
        HT_KERNELS(ht_depthwise_kernels, plan)
            ->spread(to, plan->pitch, pixels, runs * count, &groups);
}

/* Brings the lines under a row of results into the window, and points the taps at them. */
static void stage_window(const part *task, int64_t row)
{
    const ht_depthwise *plan = task->plan;
    const ht_layer *layer = plan->layer;
    const ht_conv_axis *down = &layer->down, *across = &layer->across;
    int64_t tap_pixels = plan->by_tap ? task->count[COLUMNS] : across->dilation;
    int64_t slot = row * down->stride / down->dilation % down->taps;
    const float **taps = task->own.taps;
    for (int64_t i = 0; i < down->taps; i++, slot = slot + 1 < down->taps ? slot + 1 : 0) {
        int64_t name = row * down->stride + i * down->dilation;
        float *line = task->own.window + slot * task->own.line_pitch;
        if (task->own.names[slot] != name)
            stage_line(task, line, name - down->before);
        task->own.names[slot] = name;
        for (int64_t tap = 0; tap < across->taps; tap++)
            for (int64_t channel = 0; channel < layer->channels; channel++)
                *taps++ = line + (tap * tap_pixels * layer->channels + channel) * plan->pitch;
    }
}

static void convolve_rows(const part *task)
{
    const ht_depthwise *plan = task->plan;
    const ht_layer *layer = plan->layer;
    const ht_weights *w = plan->w;
    int64_t filter = task->first[FILTERS], filters = task->count[FILTERS];
    ht_depthwise_line line = {.sums_pitch = plan->pitch,
                              .count = task->count[COLUMNS],
                              .filters = filters,
                              .taps = task->own.taps,
                              .steps = w->tensor.shape[1],
                              .pixel_pitch = (plan->by_tap ? 1 : layer->across.stride) *
                                             layer->channels * plan->pitch,
                              .w = (const float *)(w->panels + filter / w->width * w->panel_bytes),
                              .panel_pitch = w->panel_bytes / (int64_t)sizeof(float)};
    ht_sums sums = {NULL, plan->pitch, filter, filters,
                    ht_read_bias(plan->result, task->own.bias, filter, filters)};
    int64_t end = task->first[ROWS] + task->count[ROWS];
    for (int64_t row = task->first[ROWS]; row < end; row += plan->rows) {
        int64_t rows = ht_min(end - row, plan->rows);
        for (int64_t i = 0; i < rows; i++) {
            stage_window(task, row + i);
            line.sums = task->own.sums + i * line.count * plan->pitch;
            HT_KERNELS(ht_depthwise_kernels, plan)->convolve(&line);
        }
        int64_t pixel = (task->first[IMAGES] * layer->down.outputs + row) * layer->across.outputs;
        sums.values = task->own.sums;
        ht_finish_rows(plan->result, &sums, pixel + task->first[COLUMNS], rows * line.count);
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
    for (int64_t slot = 0; slot < layer->down.taps; slot++)
        task.own.names[slot] = -1;
    if (task.count[FILTERS] % (plan->w->width / 2) != 0)
        memset(task.own.window, 0,
               (size_t)(task.own.line_pitch * layer->down.taps) * sizeof(float));
    convolve_rows(&task);
}

void ht_run_depthwise(const ht_call *call, const ht_depthwise *plan)
{
    const int64_t *tasks = plan->tasks;
    ht_parallel(call, tasks[IMAGES] * tasks[ROWS] * tasks[COLUMNS] * tasks[FILTERS], run_task,
                plan);
}
