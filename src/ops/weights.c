#include "ops/weights.h"

#include "ops/operand.h"
#include "ops/rows.h"

#include <string.h>

enum {
    FEWEST_PADDED_CHANNELS = 15,
    REORDERED_FLOATS = 4096
};

bool ht_scales_suit_pairs(const ht_tensor *w)
{
    const ht_scales *scales = &w->scales;
    int axis = w->rank - 1;
    if (scales->data && ht_has_f32_range(w->dtype))
        return false;
    return !scales->data || scales->strides[axis] == 0 ||
           (scales->block[axis] >= HT_FINEST_PAIR_SEGMENT && scales->block[axis] % 2 == 0 &&
            scales->origin[axis] % 2 == 0);
}

bool ht_filters_as_matrix(ht_tensor *matrix, const ht_tensor *w, bool with_data)
{
    *matrix = *w;
    if (!with_data)
        memset(matrix->strides, 0, sizeof matrix->strides);
    ht_merge_axes(matrix, 1, 3);
    return matrix->rank == 2;
}

/* PyTorch keeps each channel's taps together, so they are read that way and then sorted. */
static bool read_by_channel(int target, float *to, const ht_tensor *w, ht_filter_part part)
{
    int64_t width = ht_product_kernels_by_target[target]->panel_width;
    int64_t taps = w->shape[1] * w->shape[2], step = REORDERED_FLOATS / width;
    if (taps == 1)
        return false;
    ht_tensor channels_first = ht_transpose(ht_transpose(*w, 2, 3), 1, 2), merged;
    if (!ht_filters_as_matrix(&merged, &channels_first, true))
        return false;

    float unsorted[REORDERED_FLOATS];
    ht_matrix all = ht_matrix_at(&merged, NULL, 1, 0);
    for (int64_t done = 0, channel = 0, tap = 0; done < part.channels * taps; done += step) {
        ht_matrix some =
            ht_submatrix(&all, part.channel * taps + done,
                         ht_min(part.channels * taps - done, step), part.filter, part.filters);
        ht_matrix_kernels_by_target[target]->read(unsorted, width, &some);
        for (int64_t i = 0; i < some.rows; i++) {
            memcpy(to + (tap * part.channels + channel) * width, unsorted + i * width,
                   (size_t)part.filters * sizeof *to);
            tap = tap + 1 < taps ? tap + 1 : 0;
            channel += tap == 0;
        }
    }
    return true;
}

void ht_read_filters(int target, float *to, const ht_tensor *w, ht_filter_part part)
{
    int64_t width = ht_product_kernels_by_target[target]->panel_width;
    int64_t taps = w->shape[1] * w->shape[2];
    if (part.filters < width)
        memset(to, 0, (size_t)(taps * part.channels * width) * sizeof *to);
    if (read_by_channel(target, to, w, part))
        return;
    for (int64_t tap = 0; tap < taps; tap++) {
        const int64_t index[] = {part.filter, tap / w->shape[2], tap % w->shape[2], part.channel};
        ht_matrix some = ht_matrix_at(w, index, 3, 0);
        some.rows = part.channels;
        some.columns = part.filters;
        ht_matrix_kernels_by_target[target]->read(to + tap * part.channels * width, width, &some);
    }
}

static size_t lay_out(ht_packing *packing, char *memory)
{
    ht_weights *w = &packing->weights;
    ht_arena arena = {.base = memory};
    w->panels = ht_take(&arena, packing->tasks, (size_t)w->panel_bytes);
    if (w->kind == HT_I16_PAIRS) {
        int64_t filters = w->tensor.shape[0];
        w->tensor.scales =
            (ht_scales){.dtype = HT_F32, .strides = {1, filters}, .block = {1, HT_I16_BLOCK}};
        w->tensor.scales.data =
            ht_take(&arena, filters * ht_ceil_div(w->tensor.shape[1], HT_I16_BLOCK), sizeof(float));
    }
    return arena.used;
}

static size_t array_bytes(int64_t count, int64_t element_bytes)
{
    ht_arena arena = {0};
    ht_take(&arena, count, (size_t)element_bytes);
    return ht_min((int64_t)(arena.used / 2), INT64_MAX / 4) * 2;
}

/* With an even number of channels, each tap starts a pair, so that patches can be read in place. */
static bool gains_from_spare_channel(const ht_tensor *w, const ht_tensor *matrix, ht_words kind)
{
    return kind == HT_BF16_PAIRS && w->shape[1] * w->shape[2] > 1 && w->shape[3] % 2 != 0 &&
           w->shape[3] >= FEWEST_PADDED_CHANNELS &&
           (!matrix->scales.data || matrix->scales.strides[1] == 0);
}

void ht_plan_packing(ht_packing *packing, int target, const ht_tensor *w, int64_t groups,
                     ht_words kind, ht_dtype dtype, bool applies_scales)
{
    int64_t width = ht_product_kernels_by_target[target]->panel_width;
    int64_t taps = w->shape[1] * w->shape[2];
    *packing = (ht_packing){
        .target = target,
        .source = *w,
        .weights = {.in_panels = true, .kind = kind, .width = width},
        .groups = groups,
        .tasks = w->shape[3] == 0 ? 0 : groups * ht_ceil_div(w->shape[0] / groups, width),
        .channels_at_once = taps == 1 ? HT_I16_BLOCK : w->shape[3]};
    ht_tensor codes = *w, *matrix = &packing->weights.tensor;
    (applies_scales || kind == HT_I16_PAIRS ? &codes : &packing->source)->scales.data = NULL;
    ht_filters_as_matrix(matrix, &codes, false);
    matrix->data = NULL;
    packing->spare_channels = gains_from_spare_channel(w, matrix, kind);
    int64_t depth = matrix->shape[1] = taps * (w->shape[3] + packing->spare_channels);
    packing->weights.are_bf16_values =
        ht_is_exact_in_bf16(w->dtype) && !packing->source.scales.data && kind != HT_I16_PAIRS;
    matrix->dtype = kind == HT_F32_WORDS ? dtype : HT_BF16;
    packing->weights.panel_bytes = (int64_t)array_bytes(
        ht_round_up(depth, kind == HT_F32_WORDS ? 1 : 2), width * ht_element_bytes(matrix->dtype));
    packing->bytes = lay_out(packing, NULL);
    packing->worker_bytes =
        array_bytes(taps * (packing->channels_at_once + packing->spare_channels) + 1, width * 4);
}

/* For at most HT_I16_BLOCK steps. */
static void store_steps(const ht_packing *packing, char *panel, ht_filter_part part, int64_t first,
                        const float *values, int64_t steps, float *scales)
{
    const ht_weights *w = &packing->weights;
    int64_t bytes = ht_element_bytes(w->tensor.dtype);
    ht_matrix to = {.data = panel + first * w->width * bytes,
                    .dtype = w->tensor.dtype,
                    .rows = 1,
                    .columns = steps * w->width,
                    .column_stride = bytes};
    if (w->kind == HT_F32_WORDS)
        HT_KERNELS(ht_matrix_kernels, packing)
            ->write(&to, values, 0, &(ht_encoding){.saturate = HT_SATURATE_OFF});
    else if (!HT_KERNELS(ht_pairs_kernels, packing)
                  ->pair_panel(to.data, scales, values, steps, w->kind))
        *packing->misfit = true;
    if (w->kind == HT_I16_PAIRS)
        memcpy((float *)w->tensor.scales.data + first / HT_I16_BLOCK * w->tensor.shape[0] +
                   part.filter,
               scales, (size_t)part.filters * sizeof *scales);
}

static void add_spare_channel(float *values, int64_t taps, int64_t channels, int64_t width)
{
    size_t step_bytes = (size_t)width * sizeof *values;
    for (int64_t tap = taps - 1; tap >= 0; tap--) {
        float *to = values + tap * (channels + 1) * width;
        memmove(to, values + tap * channels * width, (size_t)channels * step_bytes);
        memset(to + channels * width, 0, step_bytes);
    }
}

static void pack_panel(const void *job, int64_t task, void *scratch)
{
    const ht_packing *packing = job;
    const ht_tensor *source = &packing->source;
    int64_t width = packing->weights.width, taps = source->shape[1] * source->shape[2];
    int64_t panels = packing->tasks / packing->groups, filters = source->shape[0] / packing->groups;
    char *panel = packing->weights.panels + task * packing->weights.panel_bytes;
    float *scales = scratch, *values = scales + width;
    ht_filter_part part = {.filter = task / panels * filters + task % panels * width,
                           .filters = ht_min(filters - task % panels * width, width)};
    for (; part.channel < source->shape[3]; part.channel += part.channels) {
        part.channels = ht_min(source->shape[3] - part.channel, packing->channels_at_once);
        ht_read_filters(packing->target, values, source, part);
        if (packing->spare_channels)
            add_spare_channel(values, taps, part.channels, width);
        int64_t steps = taps * (part.channels + packing->spare_channels);
        for (int64_t step = 0; step < steps; step += HT_I16_BLOCK)
            store_steps(packing, panel, part, part.channel + step, values + step * width,
                        ht_min(steps - step, HT_I16_BLOCK), scales);
    }
}

bool ht_run_packing(const ht_call *call, ht_packing *packing, void *memory)
{
    atomic_bool misfit = false;
    packing->misfit = &misfit;
    lay_out(packing, memory);
    ht_parallel(call, packing->tasks, pack_panel, packing);
    packing->misfit = NULL;
    return !misfit;
}
