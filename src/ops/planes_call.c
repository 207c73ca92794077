/* Takes a call of conv2d through the planes, and lays out its filters. */
#include "ops/depthwise.h"
#include "ops/operand.h"
#include "ops/planes.h"

static int64_t taps_of(const ht_layer *layer)
{
    return layer->down.taps * layer->across.taps;
}

static size_t lay_out_filters(const ht_plane_plan *plan, char *base)
{
    const ht_layer *layer = &plan->conv->layer;
    size_t row_bytes = 4 * (size_t)plan->w_pitch;
    ht_arena arena = {.base = base};
    ht_plane_filters *place = ht_take(&arena, 1, sizeof *place), parts = {0};
    parts.tap_offsets = ht_take(&arena, taps_of(layer), sizeof *parts.tap_offsets);
    parts.unpaired = parts.w = ht_take(&arena, taps_of(layer) * plan->group_words, row_bytes);
    if (plan->are_pairs && !plan->conv->packed)
        parts.unpaired = ht_take(&arena, taps_of(layer) * layer->channels, row_bytes);
    ht_take(&arena, 1, HT_CACHE_LINE); /* to read whole vectors */
    if (place) {
        parts.rest = base + arena.used;
        *place = parts;
    }
    return arena.used;
}

static void copy_packed_filters(const ht_plane_plan *plan, uint32_t *to)
{
    const ht_layer *layer = &plan->conv->layer;
    const ht_packed *packed = plan->conv->packed;
    const ht_weights *w = &packed->weights;
    int64_t all = packed->shape[0], taps = taps_of(layer);
    /* Each run of so many starts a panel. */
    int64_t run =
        ht_depthwise_suits(plan->target, packed->shape, layer->groups) ? all : layer->filters;
    ht_weight_rows panel = {(uint32_t *)w->panels, w->width, w->kind == HT_BF16_PAIRS};
    for (int64_t first = 0; first < all; first += run)
        for (int64_t filter = 0; filter < run; filter += w->width) {
            HT_KERNELS(ht_planes_kernels, plan)
                ->copy_weights(
                    &(ht_weight_rows){to + first + filter, plan->w_pitch, plan->are_pairs}, &panel,
                    taps, w->tensor.shape[1] / taps, layer->channels,
                    ht_min(run - filter, w->width));
            panel.words += w->panel_bytes / 4;
        }
}

static void read_filters(const ht_plane_plan *plan, const ht_plane_filters *parts)
{
    const ht_tensor *w = plan->conv->w;
    int64_t taps = taps_of(&plan->conv->layer), channels = w->shape[3];
    ht_tensor merged;
    bool is_matrix = ht_filters_as_matrix(&merged, w, true);
    for (int64_t tap = 0; tap < (is_matrix ? 1 : taps); tap++) {
        const int64_t index[] = {0, tap / w->shape[2], tap % w->shape[2], 0};
        ht_matrix some =
            is_matrix ? ht_matrix_at(&merged, NULL, 1, 0) : ht_matrix_at(w, index, 3, 0);
        HT_KERNELS(ht_matrix_kernels, plan)
            ->read((float *)parts->unpaired + tap * channels * plan->w_pitch, plan->w_pitch, &some);
    }
    if (plan->are_pairs)
        HT_KERNELS(ht_planes_kernels, plan)
            ->copy_weights(&(ht_weight_rows){parts->w, plan->w_pitch, true},
                           &(ht_weight_rows){parts->unpaired, plan->w_pitch, false}, taps, channels,
                           channels, w->shape[0]);
}

static int64_t offset_along(const ht_plane_axis *axis, int64_t tap, int64_t phase_stride,
                            int64_t pitch)
{
    return tap % axis->phases * phase_stride + tap / axis->phases * axis->hop * pitch;
}

static void place_taps(const ht_plane_plan *plan, int64_t *offsets)
{
    const ht_layer *layer = &plan->conv->layer;
    for (int64_t column = 0; column < layer->across.taps; column++)
        offsets[column] = offset_along(&plan->across, column, plan->phase_stride, 1);
    for (int64_t row = 1; row < layer->down.taps; row++) {
        int64_t start =
            offset_along(&plan->down, row, plan->across.phases * plan->phase_stride, plan->pitch);
        for (int64_t column = 0; column < layer->across.taps; column++)
            offsets[row * layer->across.taps + column] = start + offsets[column];
    }
}

const ht_plane_filters *ht_hold_plane_filters(const ht_plane_plan *plan, void *worker_scratch)
{
    ht_plane_filters *filters = worker_scratch;
    if (filters->are_ready)
        return filters;
    if (plan->conv->packed)
        copy_packed_filters(plan, filters->w);
    else
        read_filters(plan, filters);
    place_taps(plan, filters->tap_offsets);
    filters->are_ready = true;
    return filters;
}

ht_status ht_convolve_planes(ht_call *call, ht_plane_plan *plan, ht_convolution *conv)
{
    ht_arena scratch = {.used = lay_out_filters(plan, NULL)};
    ht_take(&scratch, 1, ht_plane_worker_bytes(plan));
    HT_TRY(ht_reserve(call, plan->workers, 0, scratch.used));
    ht_start_result(&conv->result);
    for (int i = 0; i < call->workers; i++)
        lay_out_filters(plan, ht_worker_scratch(call, i));
    ht_flush_for_layer(call, conv);
    ht_run_planes(call, plan);
    return HT_OK;
}
