#include "ops/depthwise_lines.h"

#include "ops/depthwise.h"
#include "ops/line_outlet.h"
#include "ops/operand.h"

#include <string.h>

enum {
    TASK_ELEMENTS = 16 << 10, /* of x */
    LONGEST_LINE = 1 << 24,
    TASKS_PER_WORKER = 2
};

static bool is_near(const ht_conv_axis *axis)
{
    int64_t after = ht_pixels_under(axis, axis->outputs) - axis->before - axis->size;
    return axis->stride <= 2 && axis->size > 0 && axis->size <= LONGEST_LINE &&
           ht_max(ht_max(axis->before, after), ht_pixels_under(axis, 1)) <= HT_MOST_LINE_REACH;
}

static bool is_possible(const ht_call *call, const ht_convolution *conv)
{
    const ht_layer *layer = &conv->layer;
    return layer->channels == 1 && layer->filters == 1 &&
           layer->down.stride == layer->across.stride && is_near(&layer->down) &&
           is_near(&layer->across) &&
           ht_depthwise_suits(call->target, ht_filter_shape(conv), layer->groups);
}

/* It ignores gaps between images, which a batch of one lacks, so that strict bits do too. */
static bool leaves_gaps_between_pixels(const ht_result *result, int64_t channels)
{
    const int64_t *strides = result->out.strides + result->out.rank - 2;
    return ht_has_plain_epilogue(result) && strides[1] == 1 && strides[0] != channels;
}

/* Within a panel, and with no gaps between the pixels of x or of the result. */
static bool has_whole_pixels(const ht_depthwise_lines *plan)
{
    const ht_tensor *x = &plan->conv->x;
    int64_t channels = x->shape[3];
    const int64_t *scales = x->scales.strides;
    return channels > 1 && channels <= 4 * ht_lanes(plan->target) && plan->across.stride == 1 &&
           x->strides[3] == 1 && x->strides[2] == channels &&
           !(x->scales.data && (scales[2] | scales[3])) &&
           !leaves_gaps_between_pixels(&plan->conv->result, channels);
}

static bool find_lines(ht_depthwise_lines *plan)
{
    const ht_convolution *conv = plan->conv;
    ht_conv_axis *across = &plan->across;
    *across = conv->layer.across;
    plan->x = conv->x;
    plan->period = 1;
    if (!has_whole_pixels(plan))
        return conv->x.strides[2] == 1 && ht_can_write_lines(&conv->result, &conv->layer);
    int64_t period = plan->period = conv->layer.groups;
    across->size *= period;
    across->outputs *= period;
    across->dilation *= period;
    across->before *= period;
    plan->x.shape[2] = across->size;
    plan->x.strides[2] = plan->x.shape[3] = 1;
    return true;
}

static void list_runs(ht_depthwise_lines *plan)
{
    const ht_conv_axis *down = &plan->conv->layer.down;
    bool slides = down->dilation <= down->stride;
    int64_t step = plan->row_step = slides ? down->stride / down->dilation : 1;
    plan->run_count = 0;
    for (int64_t phase = 0; phase < step; phase++)
        for (int64_t row = phase, rows; row < down->taps; row += rows * step) {
            int64_t left = ht_ceil_div(down->taps - row, step);
            rows = slides ? ht_even_share(left, HT_MOST_SLIDING_ROWS) : 1;
            plan->runs[plan->run_count++] = (ht_row_run){(int32_t)row, (int32_t)rows};
        }
}

/* For an image. These costs are fitted to times on Zen 5. */
static double cycles_in_lines(const ht_depthwise_lines *plan)
{
    const ht_layer *layer = &plan->conv->layer;
    int64_t rows = plan->x.shape[3] * ht_ceil_div(layer->down.outputs, HT_SLIDING_LINES);
    double tiles = (double)ht_ceil_div(plan->across.outputs, ht_lanes(plan->target));
    double per_row =
        (plan->period > 1 ? 100 : 10) + 2 * (double)ht_pixels_under(&layer->down, HT_SLIDING_LINES);
    double per_column = 2.8 * (double)layer->down.taps + 8 * (double)plan->run_count;
    return (double)rows * (per_row + tiles * (27 + per_column * (double)layer->across.taps));
}

/* With a channel in each lane. */
static double cycles_by_pixel(const ht_depthwise_lines *plan)
{
    const ht_conv_axis *down = &plan->conv->layer.down, *across = &plan->conv->layer.across;
    int64_t lanes = ht_lanes(plan->target);
    double results = (double)down->outputs * (double)across->outputs;
    double vectors = (double)ht_ceil_div(plan->conv->layer.groups, lanes);
    int64_t unslid = ht_unslid_taps(across);
    double arithmetic = (double)down->taps * (0.62 * (double)across->taps + 0.4 * (double)unslid);
    if (plan->period > 1)
        return results * (5 + vectors * (1.5 + arithmetic));
    double transposing = 4 * (double)down->size * (double)across->size + 15 * results;
    return vectors * (transposing * (double)(lanes + 16) / 32 + arithmetic * results);
}

/* The elements that may be read before and after a line. */
static int64_t margin_of(const ht_depthwise_lines *plan)
{
    const ht_conv_axis *across = &plan->across;
    int64_t after = ht_pixels_under(across, across->outputs) - across->before - across->size;
    return ht_max(across->before, after) + HT_LINE_OVERREACH;
}

static int64_t repeated_pitch(const ht_depthwise_lines *plan)
{
    return plan->period + ht_lanes(plan->target);
}

typedef struct {
    char *decoded, *zeros;
    float *bias, *sums, *repeated; /* the last has the bias, and then each tap's weights */
    size_t bytes;
} worker;

static worker lay_out_worker(const ht_depthwise_lines *plan, char *base)
{
    const ht_layer *layer = &plan->conv->layer;
    const ht_result *result = &plan->conv->result;
    int64_t lines = ht_min(ht_pixels_under(&layer->down, plan->lines), layer->down.size);
    bool has_outlet = plan->period > 1 ? ht_has_outlet(result) : ht_has_plain_epilogue(result);
    ht_arena arena = {.base = base};
    worker own;
    ht_take(&arena, margin_of(plan), sizeof(float));
    own.decoded = ht_take(&arena, plan->planes * lines, 4 * (size_t)plan->across.size);
    ht_take(&arena, margin_of(plan), sizeof(float));
    own.zeros = ht_take(&arena, plan->across.size, sizeof(float));
    ht_take(&arena, margin_of(plan), sizeof(float));
    own.bias = ht_take(&arena, 2 * plan->planes * plan->period, sizeof(float));
    own.sums = ht_take(&arena, has_outlet ? 0 : plan->planes * plan->lines,
                       4 * (size_t)plan->across.outputs);
    own.repeated = ht_take(&arena, 1 + layer->down.taps * layer->across.taps,
                           4 * (size_t)repeated_pitch(plan));
    own.bytes = arena.used;
    return own;
}

static int64_t count_tasks(const ht_depthwise_lines *plan, int64_t tasks[3])
{
    tasks[0] = plan->x.shape[0];
    tasks[1] = ht_ceil_div(plan->x.shape[3], plan->planes);
    tasks[2] = ht_ceil_div(plan->conv->layer.down.outputs, plan->lines);
    return tasks[0] * tasks[1] * tasks[2];
}

/* A power of two of planes have their weights in one panel. */
static void plan_tasks(const ht_call *call, ht_depthwise_lines *plan)
{
    const ht_conv_axis *down = &plan->conv->layer.down;
    int64_t images = plan->x.shape[0], planes = images * plan->x.shape[3], tasks[3];
    plan->workers =
        ht_workers_for(call, planes * ht_ceil_div(down->outputs, HT_SLIDING_LINES),
                       (double)images * cycles_in_lines(plan) / HT_CYCLES_PER_NANOSECOND);
    int64_t wanted = plan->workers > 1 ? TASKS_PER_WORKER * plan->workers : 1;
    int64_t lines =
        ht_max(TASK_ELEMENTS / (plan->across.size * down->stride), ht_pixels_under(down, 1));
    lines = ht_min(lines, ht_ceil_div(down->outputs, ht_ceil_div(wanted, planes)));
    plan->lines =
        ht_min(ht_round_up(ht_even_share(down->outputs, lines), HT_SLIDING_LINES), down->outputs);
    plan->planes = 4 * ht_lanes(plan->target);
    while (plan->planes > 1 && (plan->planes * down->size > TASK_ELEMENTS / plan->across.size ||
                                count_tasks(plan, tasks) < wanted))
        plan->planes /= 2;
    plan->planes = ht_min(plan->planes, plan->x.shape[3]);
    plan->worker_bytes = lay_out_worker(plan, NULL).bytes;
}

bool ht_plan_depthwise_lines(const ht_call *call, ht_depthwise_lines *plan,
                             const ht_convolution *conv)
{
    plan->conv = conv;
    plan->target = call->target;
    if (!is_possible(call, conv) || !find_lines(plan))
        return false;
    list_runs(plan);
    if (cycles_in_lines(plan) > cycles_by_pixel(plan))
        return false;
    plan_tasks(call, plan);
    return true;
}

/* Whether so many elements, and all that is read around them, are x's. */
static bool lies_well_within(const ht_depthwise_lines *plan, int64_t image, int64_t first,
                             int64_t count)
{
    const ht_tensor *x = &plan->x;
    int64_t area = x->shape[1] * x->shape[2], size = area * x->shape[3];
    int64_t margin = margin_of(plan);
    if (x->strides[1] != x->shape[2] || (x->shape[3] > 1 && x->strides[3] != area))
        return false;
    if (x->strides[0] == size) {
        first += image * size;
        size *= x->shape[0];
    }
    return first >= margin && first + count + margin <= size;
}

static void decode(ht_line_window *window, const ht_depthwise_lines *plan, char *to,
                   int64_t index[4])
{
    const ht_tensor *x = &plan->x;
    int64_t lines = window->down.size, width = x->shape[2];
    bool as_bf16 = HT_KERNELS(ht_product_kernels, plan)->has_bf16_pairs &&
                   ht_is_exact_in_bf16(x->dtype) && !x->scales.data && window->down.stride > 1;
    bool are_joined = x->strides[1] == width && !x->scales.data;
    ht_row_reader reader = {plan->target, as_bf16, are_joined ? lines * width : width};
    int64_t bytes = ht_reader_bytes(&reader);
    window->x = (ht_pixels){to, as_bf16 ? HT_BF16 : HT_F32, width * bytes, bytes};
    window->plane_stride = lines * width * bytes;
    for (int64_t i = 0; lines > 0 && i < (are_joined ? 1 : window->planes); i++, index[3]++) {
        ht_matrix some;
        ht_place_matrix(&some, x, index, are_joined ? 3 : 1, 2);
        some.rows = are_joined ? window->planes : lines;
        some.columns = reader.pitch;
        ht_read_elements(&reader, to + i * window->plane_stride, &some);
    }
}

static void place_pixels(ht_line_window *window, const ht_depthwise_lines *plan, char *decoded,
                         int64_t index[4])
{
    const ht_tensor *x = &plan->x;
    int64_t width = x->shape[2], area = x->shape[1] * width, bytes = ht_element_bytes(x->dtype);
    int64_t first = index[3] * area + index[1] * width;
    if (x->scales.data || ht_is_fp8(x->dtype) ||
        !lies_well_within(plan, index[0], first,
                          (window->planes - 1) * area + window->down.size * width)) {
        decode(window, plan, decoded, index);
        return;
    }
    window->x = (ht_pixels){(char *)x->data + (index[0] * x->strides[0] + first) * bytes, x->dtype,
                            width * bytes, bytes};
    window->plane_stride = area * bytes;
}

static void convolve_planes(const ht_depthwise_lines *plan, ht_line_window *window,
                            const worker *own, ht_rectangle results, int64_t plane)
{
    const ht_weights *w = plan->w;
    ht_line_writer writer = {&plan->conv->result, results.columns, results,  plane,
                             window->planes,      own->bias,       own->sums};
    window->w = (const float *)(w->panels + plane / w->width * w->panel_bytes) + plane % w->width;
    window->w_pitch = w->width;
    window->out = ht_open_line_outlet(&writer);
    HT_KERNELS(ht_depthwise_lines_kernels, plan)->convolve(window);
    ht_close_line_outlet(&writer);
}

static void repeat(float *to, const float *from, const ht_depthwise_lines *plan)
{
    int64_t period = plan->period, count = repeated_pitch(plan);
    memcpy(to, from, (size_t)period * sizeof *to);
    for (int64_t done = period; done < count; done *= 2)
        memcpy(to + done, to, (size_t)ht_min(count - done, done) * sizeof *to);
}

static void convolve_pixels(const ht_depthwise_lines *plan, ht_line_window *window,
                            const worker *own, ht_rectangle results)
{
    ht_pixel_writer writer = {&plan->conv->result,
                              results.columns,
                              {own->sums, plan->period, 0, plan->period, NULL},
                              NULL};
    ht_start_pixel_writer(&writer, own->bias);
    ht_outlet *out = &window->out.at;
    *out = ht_open_outlet(&writer, results);
    out->pixel_stride /= plan->period;
    repeat(own->repeated, out->bias, plan);
    out->bias = own->repeated;
    window->w_pitch = repeated_pitch(plan);
    window->w = own->repeated + window->w_pitch;
    for (int64_t tap = 0; tap < window->down.taps * window->across.taps; tap++)
        repeat(own->repeated + (1 + tap) * window->w_pitch,
               (const float *)plan->w->panels + tap * plan->w->width, plan);
    HT_KERNELS(ht_depthwise_lines_kernels, plan)->convolve(window);
    ht_close_outlet(&writer, results);
}

static void run_task(const void *job, int64_t number, void *scratch)
{
    const ht_depthwise_lines *plan = job;
    const ht_layer *layer = &plan->conv->layer;
    worker own = lay_out_worker(plan, scratch);
    int64_t tasks[3], place[3];
    count_tasks(plan, tasks);
    ht_unravel(place, number, 3, tasks);
    int64_t plane = place[1] * plan->planes, line = place[2] * plan->lines;
    ht_rectangle results = {place[0] * layer->down.outputs + line,
                            ht_min(layer->down.outputs - line, plan->lines), 0,
                            layer->across.outputs};
    int64_t index[] = {place[0], 0, 0, plane};
    ht_line_window window = {.down = ht_part_of_axis(layer->down, line, results.lines, &index[1]),
                             .across = plan->across,
                             .planes = ht_min(plan->x.shape[3] - plane, plan->planes),
                             .period = plan->period,
                             .row_step = plan->row_step,
                             .runs = plan->runs,
                             .run_count = plan->run_count};
    window.zeros = own.zeros;
    place_pixels(&window, plan, own.decoded, index);
    if (window.down.size < ht_pixels_under(&window.down, results.lines))
        /* NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): a task has scratch */
        memset(own.zeros, 0, (size_t)window.x.line_stride);
    if (plan->period > 1)
        convolve_pixels(plan, &window, &own, results);
    else
        convolve_planes(plan, &window, &own, results, plane);
}

void ht_run_depthwise_lines(const ht_call *call, const ht_depthwise_lines *plan)
{
    int64_t tasks[3];
    ht_parallel(call, count_tasks(plan, tasks), run_task, plan);
}
