/* A task has a band of an image's results, for some sets of filters. */
#include "ops/planes.h"

#include "ops/line_outlet.h"
#include "ops/operand.h"

#include <string.h>

enum {
    LINE_WORDS = HT_CACHE_LINE / 4
};

typedef struct {
    char *decoded;
    uint32_t *planes, *sums;
    float *pixels, *bias; /* the first is for the general epilogue */
    size_t bytes;
} worker;

static int64_t words_of(const ht_plane_plan *plan, int64_t channels)
{
    return (channels + plan->are_pairs) >> plan->are_pairs;
}

static int64_t staged_planes(const ht_plane_plan *plan)
{
    return words_of(plan, plan->staged_groups * plan->staged_channels);
}

static int64_t pixel_pitch(const ht_plane_plan *plan)
{
    return ht_round_up(plan->set_groups * plan->set_filters, LINE_WORDS);
}

static worker lay_out_worker(const ht_plane_plan *plan, char *base)
{
    const ht_layer *layer = &plan->conv->layer;
    int64_t under = ht_min(ht_pixels_under(&layer->down, plan->down.size), layer->down.size) *
                    ht_min(ht_pixels_under(&layer->across, plan->across.size), layer->across.size);
    const ht_result *result = &plan->conv->result;
    int64_t waiting_lines = !ht_has_outlet(result);
    if (plan->writes_lines)
        waiting_lines = ht_has_plain_epilogue(result) ? 0 : plan->down.size;
    ht_arena arena = {.base = base};
    worker own;
    own.decoded = ht_take(&arena, plan->decodes ? under + LINE_WORDS : 0, /* room to read on */
                          4 * (size_t)(plan->reads_lines ? 1 : staged_planes(plan)));
    own.planes = ht_take(&arena, staged_planes(plan), 4 * (size_t)plan->plane_stride);
    ht_take(&arena, HT_PLANE_TILE_PIXELS, 4); /* their overreach */
    own.sums = ht_take(&arena, plan->set_groups * plan->set_filters, 4 * (size_t)plan->sums_stride);
    own.pixels = ht_take(&arena, waiting_lines * plan->across.size, 4 * (size_t)pixel_pitch(plan));
    own.bias = ht_take(&arena, 2 * pixel_pitch(plan), sizeof(float));
    own.bytes = arena.used;
    return own;
}

size_t ht_plane_worker_bytes(const ht_plane_plan *plan)
{
    return lay_out_worker(plan, NULL).bytes;
}

/* A band along one axis. */
typedef struct {
    const ht_conv_axis *axis;
    const ht_plane_axis *planes;
    int64_t first, count;
    ht_range pixels; /* that it meets */
    bool is_padded;
} band_side;

static band_side side_of(const ht_conv_axis *axis, const ht_plane_axis *planes, int64_t index)
{
    int64_t first = index * planes->size, count = ht_min(axis->outputs - first, planes->size);
    int64_t start = ht_first_pixel(axis, first), end = start + ht_pixels_under(axis, count);
    ht_range pixels = {ht_clamp(start, 0, axis->size), ht_clamp(end, 0, axis->size)};
    return (band_side){axis, planes, first, count, pixels, start < 0 || end > axis->size};
}

/* The places of a phase that are pixels, and the first of those among the band's. */
static ht_range place_phase(const band_side *side, int64_t phase, int64_t *pixel)
{
    const ht_conv_axis *axis = side->axis;
    int64_t start = ht_first_pixel(axis, side->first) + phase * axis->dilation;
    ht_range inside = ht_places_within(axis, start, axis->stride,
                                       ht_phase_length(axis, side->planes, phase, side->count));
    *pixel = start + inside.first * axis->stride - side->pixels.first;
    return inside;
}

typedef struct {
    const ht_plane_plan *plan;
    const ht_plane_filters *filters;
    worker own;
    int64_t image;
    band_side down, across;
    int64_t staged; /* the first channel in the planes */
} band;

/* From all the pixels that the band meets. */
static void fill_phases(const band *task, ht_planes planes, const ht_channel_block *x)
{
    const ht_plane_plan *plan = task->plan;
    const ht_plane_moves_kernels *kernels = HT_KERNELS(ht_plane_moves_kernels, plan);
    for (int64_t i = 0, row, column; i < plan->down.phases; i++) {
        ht_range lines = place_phase(&task->down, i, &row);
        for (int64_t j = 0; j < plan->across.phases; j++, planes.words += plan->phase_stride) {
            ht_range columns = place_phase(&task->across, j, &column);
            if (lines.first >= lines.end || columns.first >= columns.end)
                continue;
            ht_channel_block from = *x;
            from.at.data += row * x->at.line_stride + column * x->at.pixel_stride;
            from.at.line_stride *= task->down.axis->stride;
            from.at.pixel_stride *= task->across.axis->stride;
            from.lines = lines.end - lines.first;
            from.columns = columns.end - columns.first;
            ht_planes to = planes;
            to.words += lines.first * to.pitch + columns.first;
            (plan->reads_lines ? kernels->copy_lines : kernels->spread_pixels)(&to, plan->are_pairs,
                                                                               &from);
        }
    }
}

/* A word's channels at a time, which stay in the first cache on their way. */
static void stage_decoded_lines(const band *task, ht_planes planes, const ht_region *under)
{
    const ht_plane_plan *plan = task->plan;
    const ht_tensor *x = plan->conv->layer.x;
    ht_row_reader reader = {plan->target, plan->are_pairs, under->columns};
    int64_t bytes = ht_reader_bytes(&reader), together = 1 + plan->are_pairs;
    ht_channel_block decoded = {
        {task->own.decoded, plan->are_pairs ? HT_BF16 : HT_F32, under->columns * bytes, bytes},
        .channel_stride = under->rows * under->columns * bytes};
    planes.count = 1;
    for (int64_t done = 0; done < under->channels; done += together) {
        decoded.channels = ht_min(under->channels - done, together);
        for (int64_t i = 0; i < decoded.channels; i++) {
            const int64_t index[] = {under->image, under->row, under->column,
                                     under->channel + done + i};
            ht_matrix lines;
            ht_place_matrix(&lines, x, index, 1, 2);
            lines.rows = under->rows;
            lines.columns = under->columns;
            ht_read_elements(&reader, task->own.decoded + i * decoded.channel_stride, &lines);
        }
        fill_phases(task, planes, &decoded);
        planes.words += planes.stride;
    }
}

/* Where a region's last pixel ends, or 0 if there may be gaps on the way. */
static uintptr_t end_of_run(const ht_tensor *x, const ht_region *region, const ht_pixels *first)
{
    if (x->strides[2] != x->shape[3] || x->strides[1] != x->shape[2] * x->shape[3])
        return 0;
    return (uintptr_t)(first->data + (region->rows - 1) * first->line_stride +
                       region->columns * first->pixel_stride -
                       region->channel * ht_element_bytes(x->dtype));
}

static void stage(band *task, int64_t channel, int64_t channels)
{
    const ht_plane_plan *plan = task->plan;
    const ht_layer *layer = &plan->conv->layer;
    ht_range rows = task->down.pixels, columns = task->across.pixels;
    if (rows.first == rows.end || columns.first == columns.end)
        return;
    task->staged = channel;
    ht_region under = {
        task->image, rows.first, rows.end - rows.first, columns.first, columns.end - columns.first,
        channel,     channels};
    ht_planes planes = {task->own.planes, words_of(plan, channels), plan->plane_stride,
                        plan->pitch};
    if (plan->reads_lines && plan->decodes) {
        stage_decoded_lines(task, planes, &under);
        return;
    }
    ht_row_reader reader = {plan->target, plan->are_pairs, channels};
    ht_channel_block x = {
        ht_take_pixels(layer, &under, &reader, plan->decodes ? task->own.decoded : NULL),
        .channels = channels};
    x.end = plan->decodes ? UINTPTR_MAX : end_of_run(layer->x, &under, &x.at);
    x.channel_stride = ht_element_bytes(x.at.dtype) * (plan->decodes ? 1 : layer->x->strides[3]);
    fill_phases(task, planes, &x);
}

/* The same filters of each of some groups. */
typedef struct {
    int64_t group, groups, filter, filters; /* `filter` counts through all the groups */
} filter_set;

/* For some of a set's groups, and the channels of theirs that are staged. */
static void multiply(const band *task, const filter_set *set, ht_range groups, ht_range channels)
{
    const ht_plane_plan *plan = task->plan;
    int64_t words = words_of(plan, channels.end - channels.first);
    int64_t filter = groups.first * set->filters;
    ht_plane_product product = {.x = {task->own.planes, words, plan->plane_stride, plan->pitch},
                                .sums = {task->own.sums + filter * plan->sums_stride, set->filters,
                                         plan->sums_stride, plan->pitch},
                                .are_pairs = plan->are_pairs,
                                .accumulates = channels.first > 0,
                                .pixels = (task->down.count - 1) * plan->pitch + task->across.count,
                                .w = task->filters->w +
                                     words_of(plan, channels.first) * plan->w_pitch + set->filter +
                                     filter,
                                .w_tap_stride = plan->group_words * plan->w_pitch,
                                .w_pitch = plan->w_pitch,
                                .tap_offsets = task->filters->tap_offsets,
                                .taps = task->down.axis->taps * task->across.axis->taps};
    for (int64_t group = groups.first; group < groups.end; group++) {
        HT_KERNELS(ht_planes_kernels, plan)->multiply(&product);
        product.x.words += words * plan->plane_stride;
        product.sums.words += set->filters * plan->sums_stride;
        product.w += set->filters;
    }
}

static ht_rectangle results_of(const band *task)
{
    return (ht_rectangle){task->image * task->down.axis->outputs + task->down.first,
                          task->down.count, task->across.first, task->across.count};
}

static void finish_lines(const band *task, const ht_planes *sums, int64_t filter)
{
    const ht_plane_plan *plan = task->plan;
    ht_line_writer writer = {&plan->conv->result, task->across.axis->outputs,
                             results_of(task),    filter,
                             sums->count,         task->own.bias,
                             task->own.pixels};
    ht_line_outlet out = ht_open_line_outlet(&writer);
    HT_KERNELS(ht_plane_moves_kernels, plan)
        ->write_lines(&out, sums, task->down.count, task->across.count);
    ht_close_line_outlet(&writer);
}

static void finish_pixels(const band *task, ht_planes sums, int64_t filter)
{
    const ht_plane_plan *plan = task->plan;
    ht_pixel_writer writer = {&plan->conv->result,
                              task->across.axis->outputs,
                              {task->own.pixels, pixel_pitch(plan), filter, sums.count, NULL},
                              NULL};
    ht_start_pixel_writer(&writer, task->own.bias);
    ht_rectangle results = results_of(task);
    results.lines = ht_has_outlet(writer.result) ? results.lines : 1;
    for (int64_t done = 0; done < task->down.count; done += results.lines) {
        ht_outlet out = ht_open_outlet(&writer, results);
        HT_KERNELS(ht_plane_moves_kernels, plan)
            ->write_pixels(&out, &sums, results.lines, results.columns);
        ht_close_outlet(&writer, results);
        results.line += results.lines;
        sums.words += results.lines * sums.pitch;
    }
}

static void convolve_set(band *task, int64_t number)
{
    const ht_plane_plan *plan = task->plan;
    const ht_layer *layer = &plan->conv->layer;
    int64_t group = number / plan->parts * plan->set_groups;
    int64_t skipped = number % plan->parts * plan->set_filters;
    filter_set set = {group, ht_min(layer->groups - group, plan->set_groups),
                      group * layer->filters + skipped,
                      ht_min(layer->filters - skipped, plan->set_filters)};
    for (ht_range groups = {0, 0}; groups.first < set.groups; groups.first = groups.end) {
        groups.end = ht_min(groups.first + plan->staged_groups, set.groups);
        for (ht_range some = {0, 0}; some.first < layer->channels; some.first = some.end) {
            some.end = ht_min(some.first + plan->staged_channels, layer->channels);
            int64_t channel = (group + groups.first) * layer->channels + some.first;
            if (channel != task->staged)
                stage(task, channel, (groups.end - groups.first) * (some.end - some.first));
            multiply(task, &set, groups, some);
        }
    }
    ht_planes sums = {task->own.sums, set.groups * set.filters, plan->sums_stride, plan->pitch};
    if (plan->writes_lines)
        finish_lines(task, &sums, set.filter);
    else
        finish_pixels(task, sums, set.filter);
}

static void run_task(const void *job, int64_t number, void *scratch)
{
    const ht_plane_plan *plan = job;
    const ht_layer *layer = &plan->conv->layer;
    int64_t splits = ht_ceil_div(plan->sets, plan->task_sets), index[5];
    const int64_t tasks[] = {layer->images, plan->shares_filters ? splits : 1, plan->down.tasks,
                             plan->across.tasks, plan->shares_filters ? 1 : splits};
    ht_unravel(index, number, 5, tasks);
    const ht_plane_filters *filters = ht_hold_plane_filters(plan, scratch);
    band task = {plan,
                 filters,
                 lay_out_worker(plan, filters->rest),
                 index[0],
                 side_of(&layer->down, &plan->down, index[2]),
                 side_of(&layer->across, &plan->across, index[3]),
                 -1};
    if (task.down.is_padded || task.across.is_padded)
        /* NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): a task has scratch */
        memset(task.own.planes, 0, 4 * (size_t)(staged_planes(plan) * plan->plane_stride));
    int64_t first = (index[1] + index[4]) * plan->task_sets;
    for (int64_t set = first; set < ht_min(first + plan->task_sets, plan->sets); set++)
        convolve_set(&task, set);
}

void ht_run_planes(const ht_call *call, const ht_plane_plan *plan)
{
    int64_t bands = plan->conv->layer.images * plan->down.tasks * plan->across.tasks;
    ht_parallel(call, bands * ht_ceil_div(plan->sets, plan->task_sets), run_task, plan);
}
