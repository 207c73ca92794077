#include "ops/depthwise_lines.h"

#include "ops/depthwise.h"
#include "ops/line_outlet.h"
#include "ops/operand.h"

enum {
    TASK_PIXELS = 16 << 10, /* of x */
    LONGEST_LINE = 1 << 30,
    TASKS_PER_WORKER = 2,
    CYCLES_PER_NANOSECOND = 4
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
    return layer->channels == 1 && layer->filters == 1 && conv->x.strides[2] == 1 &&
           layer->down.stride == layer->across.stride && is_near(&layer->down) &&
           is_near(&layer->across) && ht_can_write_lines(&conv->result, layer) &&
           ht_depthwise_suits(call->target, ht_filter_shape(conv), layer->groups);
}

/* False if there are too many. */
static bool list_runs(ht_depthwise_lines *plan)
{
    const ht_conv_axis *down = &plan->conv->layer.down, *across = &plan->conv->layer.across;
    bool slides = down->dilation <= down->stride;
    int64_t phases = slides ? down->stride / down->dilation : 1;
    plan->tap_step = phases * across->taps;
    plan->run_count = 0;
    for (int64_t phase = 0; phase < phases; phase++)
        for (int64_t row = phase, taps; row < down->taps; row += taps * phases) {
            int64_t left = ht_ceil_div(down->taps - row, phases);
            taps = slides ? ht_even_share(left, HT_MOST_SLIDING_TAPS) : 1;
            if (plan->run_count + across->taps > HT_MOST_TAP_RUNS)
                return false;
            for (int64_t column = 0; column < across->taps; column++)
                plan->runs[plan->run_count++] = (ht_tap_run){
                    (int32_t)(row * down->dilation), (int32_t)(column * across->dilation),
                    (int32_t)(row * across->taps + column), (int32_t)taps};
        }
    return true;
}

/* For a channel of an image. These costs are fitted to times on Zen 5. */
static double cycles_in_lines(const ht_depthwise_lines *plan)
{
    const ht_layer *layer = &plan->conv->layer;
    double rows = (double)ht_ceil_div(layer->down.outputs, HT_SLIDING_LINES);
    double tiles = (double)ht_ceil_div(layer->across.outputs, ht_lanes(plan->target));
    double taps = (double)(layer->down.taps * layer->across.taps);
    return rows * (4 + tiles * (21 + 2.3 * taps + 8 * (double)plan->run_count));
}

static double cycles_transposed(const ht_depthwise_lines *plan)
{
    const ht_layer *layer = &plan->conv->layer;
    double results = (double)layer->down.outputs * (double)layer->across.outputs;
    double pixels = (double)layer->down.size * (double)layer->across.size;
    double taps = (double)(layer->down.taps * layer->across.taps);
    double vectors = (double)ht_ceil_div(layer->groups, ht_lanes(plan->target));
    return (3.5 * pixels + (13 + 0.7 * taps) * results) * vectors / (double)layer->groups;
}

typedef struct {
    char *decoded;
    float *bias, *sums;
    size_t bytes;
} worker;

static worker lay_out_worker(const ht_depthwise_lines *plan, char *base)
{
    const ht_layer *layer = &plan->conv->layer;
    int64_t lines = ht_min(ht_pixels_under(&layer->down, plan->lines), layer->down.size);
    bool is_plain = ht_has_plain_epilogue(&plan->conv->result);
    ht_arena arena = {.base = base};
    worker own;
    ht_take(&arena, 1, HT_LINE_OVERREACH);
    own.decoded = ht_take(&arena, plan->channels * lines, 4 * (size_t)layer->across.size);
    ht_take(&arena, 1, HT_LINE_OVERREACH);
    own.bias = ht_take(&arena, plan->channels, sizeof(float));
    own.sums = ht_take(&arena, is_plain ? 0 : plan->channels * plan->lines,
                       4 * (size_t)layer->across.outputs);
    own.bytes = arena.used;
    return own;
}

static int64_t count_tasks(const ht_depthwise_lines *plan, int64_t tasks[3])
{
    const ht_layer *layer = &plan->conv->layer;
    tasks[0] = layer->images;
    tasks[1] = ht_ceil_div(layer->groups, plan->channels);
    tasks[2] = ht_ceil_div(layer->down.outputs, plan->lines);
    return tasks[0] * tasks[1] * tasks[2];
}

/* A power of two of channels lie in one panel. */
static void plan_tasks(const ht_call *call, ht_depthwise_lines *plan)
{
    const ht_layer *layer = &plan->conv->layer;
    int64_t planes = layer->images * layer->groups, tasks[3];
    int64_t lines = TASK_PIXELS / (layer->across.size * layer->down.stride);
    lines = ht_even_share(layer->down.outputs, ht_max(lines, ht_pixels_under(&layer->down, 1)));
    plan->lines = ht_min(ht_round_up(lines, HT_SLIDING_LINES), layer->down.outputs);
    plan->workers = ht_workers_for(call, planes * layer->down.outputs,
                                   (double)planes * cycles_in_lines(plan) / CYCLES_PER_NANOSECOND);
    int64_t wanted = plan->workers > 1 ? TASKS_PER_WORKER * plan->workers : 1;
    plan->channels = 4 * ht_lanes(plan->target);
    while (plan->channels > 1 &&
           (plan->channels * layer->down.size > TASK_PIXELS / layer->across.size ||
            count_tasks(plan, tasks) < wanted))
        plan->channels /= 2;
    plan->channels = ht_min(plan->channels, layer->groups);
    plan->worker_bytes = lay_out_worker(plan, NULL).bytes;
}

bool ht_plan_depthwise_lines(const ht_call *call, ht_depthwise_lines *plan,
                             const ht_convolution *conv)
{
    plan->conv = conv;
    plan->target = call->target;
    if (!is_possible(call, conv) || !list_runs(plan))
        return false;
    if (cycles_in_lines(plan) > cycles_transposed(plan))
        return false;
    plan_tasks(call, plan);
    return true;
}

/* Whether so many elements, and all that is read around them, are x's. */
static bool lies_well_within(const ht_tensor *x, int64_t image, int64_t first, int64_t count)
{
    int64_t area = x->shape[1] * x->shape[2], size = area * x->shape[3];
    int64_t margin = HT_LINE_OVERREACH / 4;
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
    const ht_tensor *x = &plan->conv->x;
    int64_t lines = window->down.size, width = x->shape[2];
    bool as_bf16 = HT_KERNELS(ht_product_kernels, plan)->has_bf16_pairs &&
                   ht_is_exact_in_bf16(x->dtype) && !x->scales.data && window->down.stride > 1;
    bool are_joined = x->strides[1] == width && !x->scales.data;
    ht_row_reader reader = {plan->target, as_bf16, are_joined ? lines * width : width};
    int64_t bytes = ht_reader_bytes(&reader);
    window->x = (ht_pixels){to, as_bf16 ? HT_BF16 : HT_F32, width * bytes, bytes};
    window->channel_stride = lines * width * bytes;
    for (int64_t i = 0; lines > 0 && i < (are_joined ? 1 : window->channels); i++, index[3]++) {
        ht_matrix some;
        ht_place_matrix(&some, x, index, are_joined ? 3 : 1, 2);
        some.rows = are_joined ? window->channels : lines;
        some.columns = reader.pitch;
        ht_read_elements(&reader, to + i * window->channel_stride, &some);
    }
}

static void place_pixels(ht_line_window *window, const ht_depthwise_lines *plan, char *decoded,
                         int64_t index[4])
{
    const ht_tensor *x = &plan->conv->x;
    int64_t width = x->shape[2], area = x->shape[1] * width, bytes = ht_element_bytes(x->dtype);
    int64_t first = index[3] * area + index[1] * width;
    if (x->scales.data || ht_is_fp8(x->dtype) ||
        !lies_well_within(x, index[0], first,
                          (window->channels - 1) * area + window->down.size * width)) {
        decode(window, plan, decoded, index);
        return;
    }
    window->x = (ht_pixels){(char *)x->data + (index[0] * x->strides[0] + first) * bytes, x->dtype,
                            width * bytes, bytes};
    window->channel_stride = area * bytes;
}

static void run_task(const void *job, int64_t number, void *scratch)
{
    const ht_depthwise_lines *plan = job;
    const ht_layer *layer = &plan->conv->layer;
    worker own = lay_out_worker(plan, scratch);
    int64_t tasks[3], place[3];
    count_tasks(plan, tasks);
    ht_unravel(place, number, 3, tasks);
    int64_t channel = place[1] * plan->channels, line = place[2] * plan->lines;
    ht_line_writer writer = {&plan->conv->result,
                             layer->across.outputs,
                             {place[0] * layer->down.outputs + line,
                              ht_min(layer->down.outputs - line, plan->lines), 0,
                              layer->across.outputs},
                             channel,
                             ht_min(layer->groups - channel, plan->channels),
                             own.bias,
                             own.sums};
    int64_t index[] = {place[0], 0, 0, channel};
    const char *panel = plan->w->panels + channel / plan->w->width * plan->w->panel_bytes;
    ht_line_window window = {
        .down = ht_part_of_axis(layer->down, line, writer.results.lines, &index[1]),
        .across = layer->across,
        .channels = writer.filters,
        .w = (const float *)panel + channel % plan->w->width,
        .tap_step = plan->tap_step,
        .runs = plan->runs,
        .run_count = plan->run_count,
        .out = ht_open_line_outlet(&writer)};
    place_pixels(&window, plan, own.decoded, index);
    HT_KERNELS(ht_depthwise_lines_kernels, plan)->convolve(&window);
    ht_close_line_outlet(&writer);
}

void ht_run_depthwise_lines(const ht_call *call, const ht_depthwise_lines *plan)
{
    int64_t tasks[3];
    ht_parallel(call, count_tasks(plan, tasks), run_task, plan);
}
