#include "matmul/packing.h"

#include "formats/operand.h"

#include <string.h>

enum {
    STEPS_PER_TASK = 1024,
    FEWEST_CHANNELS = 4 /* in a task, where there are many workers */
};

static size_t lay_out(ht_packing *packing, char *memory)
{
    ht_weights *w = &packing->weights;
    ht_arena arena = {.base = memory};
    w->panels = ht_take(&arena, packing->panels, (size_t)w->panel_bytes);
    if (w->format == HT_I16_PAIRS) {
        int64_t filters = w->tensor.shape[0];
        w->tensor.scales =
            (ht_scales){.dtype = HT_F32, .strides = {1, filters}, .block = {1, HT_KC}};
        w->tensor.scales.data =
            ht_take(&arena, filters * ht_ceil_div(w->tensor.shape[1], HT_KC), sizeof(float));
    }
    return arena.used;
}

/* A size that overflows comes out too large to allocate, but small enough to add to. */
static size_t array_bytes(int64_t count, int64_t element_bytes)
{
    ht_arena arena = {0};
    ht_take(&arena, count, (size_t)element_bytes);
    return ht_min((int64_t)(arena.used / 2), INT64_MAX / 4) * 2;
}

/* Whether words can go straight to their places: each tap starts one, and none needs rounding. */
static bool packs_directly(const ht_packing *packing)
{
    const ht_weights *w = &packing->weights;
    const int64_t *shape = packing->source.shape;
    if (w->format != HT_BF16_PAIRS)
        return w->format == HT_F32_CODES;
    return shape[1] * shape[2] == 1 || shape[3] % 2 == 0;
}

static void plan_tasks(ht_packing *packing, int64_t taps, int64_t channels)
{
    packing->worker_bytes = HT_STEP_READING_BYTES;
    if (packs_directly(packing)) {
        packing->channels_at_once = ht_round_up(ht_ceil_div(STEPS_PER_TASK, taps), 32);
    } else {
        packing->channels_at_once = taps == 1 ? HT_KC : ht_max(channels, 1);
        packing->worker_bytes +=
            array_bytes(taps * packing->channels_at_once + 1, packing->weights.panel_width * 4);
    }
    packing->tasks = packing->panels * ht_ceil_div(channels, packing->channels_at_once);
}

void ht_plan_packing(ht_packing *packing, int target, const ht_tensor *w, int64_t groups,
                     ht_weight_format format, bool applies_scales)
{
    int64_t width = ht_panel_width(target), taps = w->shape[1] * w->shape[2];
    *packing = (ht_packing){
        .target = target,
        .source = *w,
        .weights = {.format = format, .panel_width = width},
        .groups = groups,
        .panels = w->shape[3] == 0 ? 0 : groups * ht_ceil_div(w->shape[0] / groups, width)};
    ht_tensor codes = *w, *matrix = &packing->weights.tensor;
    (applies_scales || format == HT_I16_PAIRS ? &codes : &packing->source)->scales.data = NULL;
    ht_filters_as_matrix(matrix, &codes, false);
    matrix->data = NULL;
    if (packing->source.scales.data || format == HT_I16_PAIRS)
        matrix->dtype = HT_F32;
    int64_t depth = matrix->shape[1];
    packing->weights.panel_bytes = (int64_t)array_bytes(
        ht_round_up(depth, ht_is_pair_format(format) ? 2 : 1), ht_code_bytes(format, width));
    packing->bytes = lay_out(packing, NULL);
    plan_tasks(packing, taps, w->shape[3]);
}

/* For at most HT_KC steps. */
static void store_steps(const ht_packing *packing, char *panel, ht_filter_part part, int64_t first,
                        const float *values, int64_t steps, float *scales)
{
    const ht_weights *w = &packing->weights;
    char *to = panel + ht_code_bytes(w->format, first * w->panel_width);
    if (ht_is_value_format(w->format)) {
        ht_matrix codes = {to, (ht_dtype)w->format, 1, steps * w->panel_width,
                           .column_stride = ht_code_bytes(w->format, 1)};
        HT_KERNELS(ht_matrix_kernels, packing)
            ->write(&codes, values, 0, &(ht_encoding){.saturate = HT_SATURATE_OFF});
        return;
    }
    const ht_engine *engine = w->format == HT_I16_PAIRS ? HT_KERNELS(ht_i16_engine, packing)
                                                        : HT_KERNELS(ht_bf16_engine, packing);
    if (!engine->pair_steps(&(ht_panel_room){to, .scales = scales}, values, steps))
        *packing->misfit = true;
    if (w->format == HT_I16_PAIRS)
        memcpy((float *)w->tensor.scales.data + first / HT_KC * w->tensor.shape[0] + part.filter,
               scales, (size_t)part.filters * sizeof *scales);
}

static void pack_through_f32(const ht_packing *packing, char *panel, ht_filter_part part,
                             void *scratch)
{
    int64_t width = packing->weights.panel_width;
    int64_t steps = packing->source.shape[1] * packing->source.shape[2] * part.channels;
    float *scales = (float *)((char *)scratch + HT_STEP_READING_BYTES), *values = scales + width;
    ht_read_filters(packing->target, (ht_filter_steps){values, part.channels, false, width},
                    &packing->source, part, scratch);
    for (int64_t step = 0; step < steps; step += HT_KC)
        store_steps(packing, panel, part, part.channel + step, values + step * width,
                    ht_min(steps - step, HT_KC), scales);
}

static void pack_part(const void *job, int64_t task, void *scratch)
{
    const ht_packing *packing = job;
    const ht_tensor *source = &packing->source;
    int64_t width = packing->weights.panel_width, channels = source->shape[3],
            parts = ht_ceil_div(channels, packing->channels_at_once), number = task / parts;
    int64_t panels = packing->panels / packing->groups,
            filters = source->shape[0] / packing->groups;
    char *panel = packing->weights.panels + number * packing->weights.panel_bytes;
    ht_filter_part part = {.filter = number / panels * filters + number % panels * width,
                           .filters = ht_min(filters - number % panels * width, width),
                           .channel = task % parts * packing->channels_at_once};
    part.channels = ht_min(channels - part.channel, packing->channels_at_once);
    if (!packs_directly(packing)) {
        pack_through_f32(packing, panel, part, scratch);
        return;
    }
    bool pairs = packing->weights.format == HT_BF16_PAIRS;
    ht_filter_steps to = {panel + 4 * (part.channel >> pairs) * width, (channels + pairs) >> pairs,
                          pairs, packing->skips_unused_vectors ? part.filters : width};
    ht_read_filters(packing->target, to, source, part, scratch);
}

bool ht_run_packing(const ht_call *call, ht_packing *packing, void *memory)
{
    atomic_bool misfit = false;
    packing->misfit = &misfit;
    lay_out(packing, memory);
    int64_t channels = packing->source.shape[3];
    if (packs_directly(packing) && packing->tasks > 0 && packing->tasks < call->workers) {
        packing->channels_at_once =
            ht_round_up(ht_ceil_div(channels, call->workers / packing->panels), FEWEST_CHANNELS);
        packing->tasks = packing->panels * ht_ceil_div(channels, packing->channels_at_once);
    }
    ht_parallel(call, packing->tasks, pack_part, packing);
    packing->misfit = NULL;
    return !misfit;
}
