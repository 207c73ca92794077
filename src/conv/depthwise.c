#include "conv/depthwise.h"

#include "conv/pixel_writer.h"
#include "formats/kernels/transpose.h"
#include "formats/operand.h"

#include <math.h>
#include <string.h>

enum {
    IMAGES,
    ROWS,
    COLUMNS,
    FILTERS
};

enum {
    SUMS_FLOATS = 6144,       /* they stay in the first cache */
    STAGED_BYTES = 128 << 10, /* and these in the second */
    GROUP_WEIGHT_BYTES = 24 << 10,
    TRANSPOSED_FILTERS = 64,
    MOST_CHANNELS = 16, /* of a group */
    PLANE_STEPS = 4,    /* multiply-adds that take as long as moving a group's pixel to planes */
    LEAST_PANEL_WIDTH = 16,
    FEWEST_COLUMNS = 128,
    TASKS_PER_WORKER = 4
};

bool ht_depthwise_accepts(const int64_t w_shape[4])
{
    return w_shape[0] > 0 && w_shape[3] > 0 && w_shape[3] <= MOST_CHANNELS;
}

/* A GEMM's tile wastes lanes on few filters, and spends its time on copying if they are shallow. */
bool ht_depthwise_suits(int target, const int64_t w_shape[4], int64_t groups)
{
    int64_t lanes = ht_lanes(target), depth = w_shape[1] * w_shape[2] * w_shape[3];
    if (!ht_depthwise_accepts(w_shape))
        return false;
    if (w_shape[3] > lanes)
        return groups > 1 && w_shape[0] / groups <= lanes / 2;
    bool is_narrow = w_shape[0] / groups <= lanes;
    return groups > 1 ? is_narrow || depth <= lanes : is_narrow && depth <= lanes;
}

void ht_plan_depthwise_packing(ht_packing *packing, int target, const ht_tensor *w)
{
    ht_plan_packing(packing, target, w, 1, HT_F32_CODES, true);
}

typedef struct {
    char *staged, *planes;
    float *group_weights, *sums, *bias;
    ht_depthwise_step *steps;
    uint32_t *inside;
    size_t bytes;
} worker;

static int64_t pixels_met(const ht_conv_axis *axis, int64_t outputs)
{
    return ht_min(ht_pixels_under(axis, outputs), axis->size);
}

static int64_t staged_line_bytes(const ht_depthwise *plan)
{
    return pixels_met(&plan->layer->across, plan->size[COLUMNS]) * plan->reader.pitch *
           ht_reader_bytes(&plan->reader);
}

static int64_t sums_pitch(const ht_depthwise *plan)
{
    return ht_round_up(plan->size[FILTERS], HT_CACHE_LINE / 4);
}

static worker lay_out_worker(const ht_depthwise *plan, char *base)
{
    int64_t lines = plan->stages ? pixels_met(&plan->layer->down, plan->size[ROWS]) : 0;
    if (plan->layer->x->scales.data) /* they may yet be staged as f32 */
        lines *= 4 / ht_reader_bytes(&plan->reader);
    ht_arena arena = {.base = base};
    worker own;
    own.staged = ht_take(&arena, lines, (size_t)staged_line_bytes(plan));
    own.planes = ht_take(&arena, plan->in_planes ? lines : 0, (size_t)staged_line_bytes(plan));
    own.bias = ht_take(&arena, 2 * sums_pitch(plan), sizeof(float)); /* and the groups' overreach */
    int64_t panels =
        plan->form == HT_OWN_CHANNEL ? 0 : ht_ceil_div(plan->size[FILTERS], plan->w->panel_width);
    own.group_weights = ht_take(&arena, panels, (size_t)plan->w->panel_bytes + HT_CACHE_LINE);
    own.sums = ht_take(&arena, plan->sum_rows * plan->size[COLUMNS], 4 * (size_t)sums_pitch(plan));
    own.steps = ht_take(&arena, plan->w->tensor.shape[1], sizeof *own.steps);
    own.inside = ht_take(&arena, plan->layer->across.taps, sizeof *own.inside);
    own.bytes = arena.used;
    return own;
}

static int64_t group_words(const ht_depthwise *plan)
{
    return plan->layer->channels >> (plan->form == HT_BF16_GROUPS);
}

/* A vector of a pixel holds few deep groups, whose filters may then fill few of its lanes. */
static bool groups_need_planes(const ht_layer *layer, int64_t words, int64_t lanes)
{
    if (words == 1 || words > lanes)
        return words > lanes;
    int64_t saved_vectors = ht_ceil_div(layer->groups, lanes / words) -
                            ht_ceil_div(layer->groups * layer->filters, lanes);
    double taps = (double)layer->down.taps * (double)layer->across.taps;
    double pixels = (double)layer->down.stride * (double)layer->across.stride;
    return taps * (double)(words * saved_vectors) > PLANE_STEPS * pixels * (double)layer->groups;
}

/* FP8 is decoded once, and to bf16 where that is quicker. */
static void plan_reading(ht_depthwise *plan)
{
    const ht_layer *layer = plan->layer;
    const ht_tensor *x = layer->x;
    bool suits_bf16 = HT_KERNELS(ht_bf16_engine, plan)->is_fast && ht_image_suits_bf16(x) &&
                      plan->math != HT_MATH_STRICT;
    if (layer->channels == 1 && layer->filters == 1)
        plan->form = HT_OWN_CHANNEL;
    else if (suits_bf16 && ht_is_exact_in_bf16(plan->w->tensor.dtype) && layer->channels % 2 == 0)
        plan->form = HT_BF16_GROUPS;
    else
        plan->form = HT_F32_GROUPS;
    /* Scaled pairs may yet be staged as f32, whose groups are twice as wide. */
    plan->in_planes = groups_need_planes(layer, group_words(plan), ht_lanes(plan->target)) ||
                      (x->scales.data && layer->channels > ht_lanes(plan->target));
    plan->is_readable = ht_has_plain_pixels(x) && !plan->in_planes &&
                        (plan->form == HT_OWN_CHANNEL ||
                         x->dtype == (plan->form == HT_BF16_GROUPS ? HT_BF16 : HT_F32));
    plan->stages = !plan->is_readable || plan->form != HT_OWN_CHANNEL ||
                   layer->groups < ht_lanes(plan->target);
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

static void plan_filters(ht_depthwise *plan)
{
    const ht_layer *layer = plan->layer;
    const ht_tensor *x = layer->x, *out = &plan->result->out;
    int64_t filters = plan->extents[FILTERS], width = plan->w->panel_width;
    int64_t most = HT_MOST_DEPTHWISE_FILTERS / width;
    if (plan->form != HT_OWN_CHANNEL)
        most = ht_clamp(GROUP_WEIGHT_BYTES / plan->w->panel_bytes, 1, most);
    if (x->strides[3] != 1 || out->strides[out->rank - 1] != 1)
        most = ht_max(TRANSPOSED_FILTERS / width, 1);
    int64_t size = plan->size[FILTERS] =
        ht_min(ht_even_share(ht_ceil_div(filters, width), most) * width, filters);

    /* Whole pixels are copied fastest as they are. Parts are put on whole vectors. */
    ht_range channels = channels_of(layer, width % layer->filters ? layer->filters - 1 : 0, size);
    plan->reader.pitch = size == filters && x->strides[3] == 1
                             ? x->shape[3]
                             : ht_round_up(channels.end, ht_lanes(plan->target));
    if (plan->in_planes)
        plan->reader.pitch = ht_min(channels.end, x->shape[3]);
}

static void plan_window(ht_depthwise *plan)
{
    const ht_conv_axis *down = &plan->layer->down, *across = &plan->layer->across;
    int64_t *size = plan->size;
    bool is_plain = ht_has_plain_epilogue(plan->result);
    if (is_plain && !plan->stages)
        return;
    int64_t columns =
        ht_max(ht_max(SUMS_FLOATS / sums_pitch(plan), FEWEST_COLUMNS), least_share(across));
    size[COLUMNS] = ht_min(ht_round_up(ht_even_share(across->outputs, columns), HT_DEPTHWISE_STRIP),
                           across->outputs);
    if (!is_plain)
        plan->sum_rows = ht_even_share(down->outputs,
                                       ht_max(SUMS_FLOATS / (size[COLUMNS] * sums_pitch(plan)), 1));
    if (plan->stages) {
        int64_t rows = STAGED_BYTES / ht_max(staged_line_bytes(plan), 1) / down->stride;
        size[ROWS] = ht_even_share(down->outputs, ht_max(rows, 2 * least_share(down)));
    }
}

void ht_plan_depthwise(const ht_call *call, ht_depthwise *plan)
{
    const ht_layer *layer = plan->layer;
    int64_t *extents = plan->extents;
    extents[IMAGES] = layer->images;
    extents[ROWS] = plan->size[ROWS] = layer->down.outputs;
    extents[COLUMNS] = plan->size[COLUMNS] = layer->across.outputs;
    extents[FILTERS] = layer->groups * layer->filters;
    plan->size[IMAGES] = 1;
    plan->target = call->target;
    plan_reading(plan);
    plan_filters(plan);
    plan_window(plan);

    double nanoseconds = (double)(plan->w->tensor.shape[1] + 4) / 100;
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

/* Whether the plan would sum unscaled codes times weights so far from 1 that the sums could leave
 * f32's range. */
static bool risks_range(const ht_depthwise *plan)
{
    if (!plan->reader.as_bf16 || !plan->layer->x->scales.data)
        return false;
    const float *weights = (const float *)plan->w->panels;
    int64_t count =
        ht_ceil_div(plan->extents[FILTERS], plan->w->panel_width) * plan->w->panel_bytes / 4;
    int risks[LEAST_PANEL_WIDTH] = {0};
    for (int64_t at = 0; at < count; at += LEAST_PANEL_WIDTH)
        for (int i = 0; i < LEAST_PANEL_WIDTH; i++) { /* compilers vectorize a fixed count */
            float size = fabsf(weights[at + i]);
            risks[i] |= (size > 0x1p64F) | ((size < 0x1p-64F) & (size > 0));
        }
    return memcmp(risks, (int[LEAST_PANEL_WIDTH]){0}, sizeof risks) != 0;
}

void ht_keep_depthwise_in_range(ht_depthwise *plan)
{
    if (!risks_range(plan))
        return;
    plan->reader.as_bf16 = false;
    if (plan->form == HT_BF16_GROUPS)
        plan->form = HT_F32_GROUPS;
}

typedef struct {
    const ht_depthwise *plan;
    worker own;
    int64_t first[4], count[4];
} part;

static void move_to_planes(const part *task, ht_depthwise_window *window)
{
    ht_pixels *x = &window->x;
    int64_t words = group_words(task->plan);
    x->line_stride /= words;
    x->pixel_stride /= words;
    window->plane_bytes = ht_max(window->down.size * x->line_stride, 1);
    HT_KERNELS(ht_transpose_kernels, task->plan)
        ->transpose(&(ht_rows){task->own.planes, window->plane_bytes, HT_F32},
                    &(ht_rows){task->own.staged, 4 * words, HT_F32}, window->plane_bytes / 4,
                    words);
    x->data = task->own.planes;
}

/* Whether x runs on for a vector past the region, with no gaps. */
static bool has_room_after(const ht_depthwise *plan, const ht_region *region)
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
    const ht_depthwise *plan = task->plan;
    const ht_layer *layer = plan->layer;
    ht_range channels = channels_of(layer, task->first[FILTERS], task->count[FILTERS]);
    ht_region under = {.image = task->first[IMAGES],
                       .channel = channels.first,
                       .channels = channels.end - channels.first};
    window->down = ht_part_of_axis(layer->down, task->first[ROWS], task->count[ROWS], &under.row);
    window->across =
        ht_part_of_axis(layer->across, task->first[COLUMNS], task->count[COLUMNS], &under.column);
    under.rows = window->down.size;
    under.columns = window->across.size;
    window->scale = 1;
    window->has_room = plan->stages;
    bool in_place = !plan->stages || (plan->is_readable && has_room_after(plan, &under));
    window->x = ht_take_pixels(layer, &under, &plan->reader, in_place ? NULL : task->own.staged);
    window->plane_bytes = 0;
    if (plan->in_planes)
        move_to_planes(task, window);
    int64_t result = under.image * layer->down.outputs * layer->across.outputs;
    if (plan->reader.as_bf16 && layer->x->scales.data)
        ht_read_image_scales(layer, plan->target, &window->scale, (ht_range){result, result + 1});
}

/* To where they have room after them, and as pairs if need be. */
static void copy_group_weights(const part *task, ht_depthwise_window *window)
{
    const ht_depthwise *plan = task->plan;
    int64_t panels = ht_ceil_div(window->filters, plan->w->panel_width);
    if (plan->form == HT_BF16_GROUPS) {
        HT_KERNELS(ht_bf16_engine, plan)
            ->pair_steps(&(ht_panel_room){.words = task->own.group_weights},
                         (const float *)window->w, panels * plan->w->tensor.shape[1]);
        window->panel_bytes /= 2;
    } else {
        memcpy(task->own.group_weights, window->w, (size_t)(panels * window->panel_bytes));
    }
    window->w = (const char *)task->own.group_weights;
}

static void place_filters(const part *task, ht_depthwise_window *window)
{
    const ht_depthwise *plan = task->plan;
    window->steps = task->own.steps;
    window->inside = task->own.inside;
    window->form = plan->form;
    window->filters = task->count[FILTERS];
    window->group_filters = plan->layer->filters;
    window->lost_filters = task->first[FILTERS] % plan->layer->filters;
    window->group_words = group_words(plan);
    window->panel_bytes = plan->w->panel_bytes;
    window->w = plan->w->panels + task->first[FILTERS] / plan->w->panel_width * window->panel_bytes;
    if (plan->form != HT_OWN_CHANNEL)
        copy_group_weights(task, window);
}

static void convolve(const part *task, ht_depthwise_window *window)
{
    const ht_depthwise *plan = task->plan;
    const ht_layer *layer = plan->layer;
    ht_rectangle results = {task->first[IMAGES] * layer->down.outputs + task->first[ROWS],
                            task->count[ROWS], task->first[COLUMNS], task->count[COLUMNS]};
    ht_pixel_writer writer = {
        plan->result,
        layer->across.outputs,
        {task->own.sums, sums_pitch(plan), task->first[FILTERS], task->count[FILTERS],
         ht_read_bias(plan->result, task->own.bias, task->first[FILTERS], task->count[FILTERS])}};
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
    const ht_depthwise *plan = job;
    part task = {.plan = plan, .own = lay_out_worker(plan, scratch)};
    ht_unravel(task.first, number, 4, plan->tasks);
    for (int axis = 0; axis < 4; axis++) {
        task.first[axis] *= plan->size[axis];
        task.count[axis] = ht_min(plan->extents[axis] - task.first[axis], plan->size[axis]);
    }
    ht_depthwise_window window;
    place_pixels(&task, &window);
    place_filters(&task, &window);
    convolve(&task, &window);
}

void ht_run_depthwise(const ht_call *call, const ht_depthwise *plan)
{
    const int64_t *tasks = plan->tasks;
    ht_parallel(call, tasks[IMAGES] * tasks[ROWS] * tasks[COLUMNS] * tasks[FILTERS], run_task,
                plan);
}
