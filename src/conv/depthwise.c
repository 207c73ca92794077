/* Depthwise convolution, and any other whose groups have only a few channels and filters. */
#include "conv/kernels/depthwise.h"
#include "conv/conv.h"
#include "conv/pixel_writer.h"
#include "conv/tuning.h"
#include "core/grid.h"
#include "core/view.h"
#include "formats/operand.h"

#include <math.h>
#include <string.h>

enum {
    TRANSPOSED_FILTERS = 64, /* in a task, unless channels lie side by side */
    FEWEST_COLUMNS = 128,    /* in a task */
    LEAST_PANEL_WIDTH = 16
};

bool ht_depthwise_accepts(const int64_t w_shape[4])
{
    return w_shape[0] > 0 && w_shape[3] > 0 && w_shape[3] <= HT_MOST_DEPTHWISE_CHANNELS;
}

/* A GEMM's tile wastes lanes on few filters, and spends its time on copying if they are shallow. */
bool ht_depthwise_suits(int target, const int64_t w_shape[4], int64_t groups)
{
    int64_t lanes = ht_lanes(target), depth = w_shape[1] * w_shape[2] * w_shape[3];
    bool is_narrow = w_shape[0] / groups <= lanes, is_shallow = depth <= lanes;
    return ht_depthwise_accepts(w_shape) &&
           (groups > 1 ? is_narrow || is_shallow : is_narrow && is_shallow);
}

void ht_plan_depthwise_packing(ht_packing *packing, int target, const ht_tensor *w)
{
    ht_plan_packing(packing, target, w, 1, HT_F32_CODES, true);
}

typedef struct {
    const ht_layer *layer;
    const ht_weights *w;
    const ht_result *result;
    int target;

    ht_group_form form;
    bool is_readable; /* x, where it lies */
    bool stages;      /* a task's pixels, unless they are readable and have room after them */
    ht_row_reader reader;
    int64_t rows, columns, filters; /* of results, the most in a task */
    int64_t sum_rows;               /* that wait in scratch for the epilogue; 0 if they need not */
    ht_grid grid;                   /* its batches are so many columns of an image */
} depthwise;

typedef struct {
    char *staged;
    float *group_weights, *sums, *terms;
    ht_depthwise_step *steps;
    uint32_t *inside;
    size_t bytes;
} worker;

static int64_t pixels_met(const ht_conv_axis *axis, int64_t outputs)
{
    return ht_min(ht_pixels_under(axis, outputs), axis->size);
}

static int64_t staged_line_bytes(const depthwise *plan)
{
    return pixels_met(&plan->layer->across, plan->columns) * plan->reader.pitch *
           ht_reader_bytes(&plan->reader);
}

static int64_t sums_pitch(const depthwise *plan)
{
    return ht_round_up(plan->filters, HT_CACHE_LINE / 4);
}

static worker lay_out_worker(const depthwise *plan, char *base)
{
    int64_t lines = plan->stages ? pixels_met(&plan->layer->down, plan->rows) : 0;
    if (plan->layer->x->scales.data) /* they may yet be staged as f32 */
        lines *= 4 / ht_reader_bytes(&plan->reader);
    ht_arena arena = {.base = base};
    worker own;
    own.staged = ht_take(&arena, lines, (size_t)staged_line_bytes(plan));
    ht_take(&arena, sums_pitch(plan), sizeof(float)); /* for staging's overreach */
    own.terms = ht_take_terms(&arena, plan->filters);
    int64_t panels =
        plan->form == HT_OWN_CHANNEL ? 0 : ht_ceil_div(plan->filters, plan->w->panel_width);
    own.group_weights = ht_take(&arena, panels, (size_t)plan->w->panel_bytes + HT_CACHE_LINE);
    own.sums = ht_take(&arena, plan->sum_rows * plan->columns, 4 * (size_t)sums_pitch(plan));
    own.steps = ht_take(&arena, plan->w->tensor.shape[1], sizeof *own.steps);
    own.inside = ht_take(&arena, plan->layer->across.taps, sizeof *own.inside);
    own.bytes = arena.used;
    return own;
}

/* FP8 is decoded once, and to bf16 where that is quicker. */
static void plan_reading(depthwise *plan, ht_math math)
{
    const ht_layer *layer = plan->layer;
    const ht_tensor *x = layer->x;
    bool suits_bf16 = HT_KERNELS(ht_bf16_engine, plan)->is_fast && ht_image_suits_bf16(x) &&
                      math != HT_MATH_STRICT;
    if (layer->channels == 1 && layer->filters == 1)
        plan->form = HT_OWN_CHANNEL;
    else if (suits_bf16 && ht_is_exact_in_bf16(plan->w->tensor.dtype) && layer->channels % 2 == 0)
        plan->form = HT_BF16_GROUPS;
    else
        plan->form = HT_F32_GROUPS;
    plan->is_readable =
        ht_has_plain_pixels(x) && (plan->form == HT_OWN_CHANNEL ||
                                   x->dtype == (plan->form == HT_BF16_GROUPS ? HT_BF16 : HT_F32));
    /* Kernels read whole vectors, which may run past the last channel. */
    plan->stages = !plan->is_readable || plan->form != HT_OWN_CHANNEL ||
                   layer->groups % ht_lanes(plan->target) != 0;
    plan->reader = (ht_row_reader){plan->target, suits_bf16 && plan->form != HT_F32_GROUPS, 0};
}

/* Staged pixels serve at least as many results as the filters reach, so few are staged twice. */
static int64_t least_share(const ht_conv_axis *axis)
{
    return ht_ceil_div(ht_pixels_under(axis, 1), axis->stride);
}

/* The channels that some filters meet. */
static ht_range channels_of(const ht_layer *layer, int64_t first, int64_t filters)
{
    return (ht_range){first / layer->filters * layer->channels,
                      ht_ceil_div(first + filters, layer->filters) * layer->channels};
}

static void plan_filters(depthwise *plan)
{
    const ht_layer *layer = plan->layer;
    const ht_tensor *x = layer->x, *out = &plan->result->out;
    int64_t filters = layer->groups * layer->filters, width = plan->w->panel_width;
    int64_t most = HT_MOST_DEPTHWISE_FILTERS / width;
    if (plan->form != HT_OWN_CHANNEL)
        most = ht_clamp(HT_DEPTHWISE_SUMS_BYTES / plan->w->panel_bytes, 1, most);
    if (x->strides[3] != 1 || out->strides[out->rank - 1] != 1)
        most = ht_max(TRANSPOSED_FILTERS / width, 1);
    plan->filters = ht_min(ht_even_share(ht_ceil_div(filters, width), most) * width, filters);

    /* Whole pixels are copied fastest as they are. Parts are put on whole vectors. */
    ht_range channels =
        channels_of(layer, width % layer->filters ? layer->filters - 1 : 0, plan->filters);
    plan->reader.pitch = plan->filters == filters && x->strides[3] == 1
                             ? x->shape[3]
                             : ht_round_up(channels.end, ht_lanes(plan->target));
}

/* Only scratch limits a task's rectangle. */
static void plan_rectangle(depthwise *plan)
{
    const ht_conv_axis *down = &plan->layer->down, *across = &plan->layer->across;
    bool is_plain = ht_has_plain_epilogue(plan->result);
    int64_t pixels = HT_DEPTHWISE_SUMS_BYTES / (4 * sums_pitch(plan));
    plan->rows = down->outputs;
    plan->columns = across->outputs;
    if (is_plain && !plan->stages)
        return;
    int64_t columns = ht_max(ht_max(pixels, FEWEST_COLUMNS), least_share(across));
    plan->columns = ht_min(ht_round_up(ht_even_share(across->outputs, columns), HT_DEPTHWISE_MR),
                           across->outputs);
    if (!is_plain)
        plan->sum_rows = ht_even_share(down->outputs, ht_max(pixels / plan->columns, 1));
    if (plan->stages) {
        int64_t rows =
            HT_DEPTHWISE_STAGED_BYTES / ht_max(staged_line_bytes(plan), 1) / down->stride;
        plan->rows = ht_even_share(down->outputs, ht_max(rows, 2 * least_share(down)));
    }
}

/* Workers that share an image each read the lines at their border. Those that share a pixel each
 * find its place, which costs about as much as a panel of filters. */
static void plan_tasks(const ht_call *call, depthwise *plan)
{
    const ht_layer *layer = plan->layer;
    int64_t width = plan->w->panel_width;
    plan->grid =
        (ht_grid){.axes = {{layer->images * ht_ceil_div(layer->across.outputs, plan->columns), 1, 1,
                            .most = 1},
                           {layer->down.outputs, 1, 1, plan->rows,
                            .overhead = (double)least_share(&layer->down) / 4},
                           {layer->groups * layer->filters, width, width,
                            ht_round_up(plan->filters, width), .overhead = (double)width}}};
    double nanoseconds =
        (double)ht_element_count(&plan->result->out) * (double)(plan->w->tensor.shape[1] + 4) / 100;
    ht_partition(&plan->grid, ht_workers_for(call, INT64_MAX, nanoseconds));
}

/* Whether the plan would sum unscaled codes times weights so far from 1 that the sums could leave
 * f32's range. */
static bool risks_range(const depthwise *plan)
{
    if (!plan->reader.as_bf16 || !plan->layer->x->scales.data)
        return false;
    const float *weights = (const float *)plan->w->panels;
    int64_t count =
        ht_ceil_div(plan->w->tensor.shape[0], plan->w->panel_width) * plan->w->panel_bytes / 4;
    int risks[LEAST_PANEL_WIDTH] = {0};
    for (int64_t at = 0; at < count; at += LEAST_PANEL_WIDTH)
        for (int i = 0; i < LEAST_PANEL_WIDTH; i++) { /* compilers vectorize a fixed count */
            float size = fabsf(weights[at + i]);
            risks[i] |= (size > 0x1p64F) | ((size < 0x1p-64F) & (size > 0));
        }
    return memcmp(risks, (int[LEAST_PANEL_WIDTH]){0}, sizeof risks) != 0;
}

typedef struct {
    const depthwise *plan;
    worker own;
    int64_t image;
    ht_range rows, columns, filters;
} part;

/* Whether x runs on for a vector past the region, with no gaps. */
static bool has_room_after(const depthwise *plan, const ht_region *region)
{
    const ht_tensor *x = plan->layer->x;
    int64_t line = x->shape[2] * x->shape[3], image = x->shape[1] * line;
    int64_t left = image - (region->row + region->rows) * line;
    if (x->strides[0] == image)
        left += (x->shape[0] - 1 - region->image) * image;
    return x->strides[2] == x->shape[3] && x->strides[1] == line &&
           left >= 2 * ht_lanes(plan->target);
}

static void place_pixels(const part *task, ht_depthwise_window *window)
{
    const depthwise *plan = task->plan;
    const ht_layer *layer = plan->layer;
    ht_range channels = channels_of(layer, task->filters.first, ht_length(task->filters));
    ht_region under = {task->image, .row_step = 1, .column_step = 1, .channel = channels.first,
                       .channels = ht_length(channels)};
    window->down = ht_part_of_axis(layer->down, task->rows, &under.row);
    window->across = ht_part_of_axis(layer->across, task->columns, &under.column);
    under.rows = window->down.size;
    under.columns = window->across.size;
    bool in_place = !plan->stages || (plan->is_readable && has_room_after(plan, &under));
    window->x = ht_take_pixels(layer, &under, &plan->reader, in_place ? NULL : task->own.staged);
    window->scale = 1;
    int64_t result = under.image * layer->down.outputs * layer->across.outputs;
    if (plan->reader.as_bf16 && layer->x->scales.data)
        ht_read_image_scales(layer, plan->target, &window->scale, (ht_range){result, result + 1});
}

/* Those of groups are copied to where they have room after them, as pairs if need be. */
static void place_filters(const part *task, ht_depthwise_window *window)
{
    const depthwise *plan = task->plan;
    const ht_weights *w = plan->w;
    bool pairs = plan->form == HT_BF16_GROUPS;
    window->filters = ht_length(task->filters);
    window->group_filters = plan->layer->filters;
    window->lost_filters = task->filters.first % plan->layer->filters;
    window->group_words = plan->layer->channels >> pairs;
    window->panel_bytes = w->panel_bytes >> pairs;
    window->w = w->panels + task->filters.first / w->panel_width * w->panel_bytes;
    if (plan->form == HT_OWN_CHANNEL)
        return;
    int64_t panels = ht_ceil_div(window->filters, w->panel_width);
    if (pairs)
        HT_KERNELS(ht_bf16_engine, plan)
            ->pair_steps(&(ht_panel_room){.words = task->own.group_weights},
                         (const float *)window->w, panels * w->tensor.shape[1]);
    else // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): a task has scratch
        memcpy(task->own.group_weights, window->w, (size_t)(panels * w->panel_bytes));
    window->w = (const char *)task->own.group_weights;
}

static void convolve(const part *task, ht_depthwise_window *window)
{
    const depthwise *plan = task->plan;
    const ht_layer *layer = plan->layer;
    int64_t filter = task->filters.first;
    ht_rectangle results = {task->image * layer->down.outputs + task->rows.first,
                            ht_length(task->rows), task->columns.first, ht_length(task->columns)};
    ht_pixel_writer writer = {
        plan->result,
        layer->across.outputs,
        {task->own.sums, sums_pitch(plan), filter, window->filters,
         ht_read_terms(plan->result, task->own.terms, 0, filter, window->filters)}};
    for (int64_t end = results.line + results.lines; results.line < end;
         results.line += results.lines) {
        results.lines = ht_min(end - results.line, plan->sum_rows ? plan->sum_rows : end);
        window->down.outputs = results.lines;
        window->out = ht_open_pixels(&writer, results);
        HT_KERNELS(ht_depthwise_kernels, plan)->convolve(window);
        ht_close_pixels(&writer, results);
        window->down.before -= results.lines * window->down.stride;
    }
}

static void run_task(const void *job, int64_t number, void *scratch)
{
    const depthwise *plan = job;
    ht_range at[HT_GRID_AXES];
    if (!ht_find_task(at, &plan->grid, number))
        return;
    int64_t width = plan->layer->across.outputs, blocks = ht_ceil_div(width, plan->columns);
    int64_t column = at[HT_BATCH_AXIS].first % blocks * plan->columns;
    part task = {plan,
                 lay_out_worker(plan, scratch),
                 .image = at[HT_BATCH_AXIS].first / blocks,
                 .rows = at[HT_ROW_AXIS],
                 .columns = {column, ht_min(column + plan->columns, width)},
                 .filters = at[HT_COLUMN_AXIS]};
    ht_depthwise_window window = {
        .form = plan->form, .steps = task.own.steps, .inside = task.own.inside};
    place_pixels(&task, &window);
    place_filters(&task, &window);
    convolve(&task, &window);
}

ht_status ht_convolve_depthwise(ht_call *call, ht_convolution *conv)
{
    ht_packing packing = {0};
    if (conv->w)
        ht_plan_depthwise_packing(&packing, call->target, conv->w);
    depthwise plan = {&conv->layer, conv->w ? &packing.weights : ht_packed_weights(conv),
                      &conv->result, .target = call->target};
    plan_reading(&plan, conv->math);
    plan_filters(&plan);
    plan_rectangle(&plan);
    plan_tasks(call, &plan);
    HT_TRY(ht_reserve(call, plan.grid.workers, packing.bytes,
                      ht_larger(lay_out_worker(&plan, NULL).bytes, packing.worker_bytes)));
    if (conv->w)
        ht_run_packing(call, &packing, call->shared_scratch);
    ht_start_convolution(call, conv, "depthwise", false);
    if (risks_range(&plan)) { /* so the pixels take their scale, in place of the sums */
        plan.reader.as_bf16 = false;
        plan.form = plan.form == HT_BF16_GROUPS ? HT_F32_GROUPS : plan.form;
    }
    ht_parallel(call, plan.grid.tasks, run_task, &plan);
    return HT_OK;
}
