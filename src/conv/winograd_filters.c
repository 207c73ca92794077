#include "conv/winograd_filters.h"

#include "conv/kernels/winograd.h"
#include "matmul/kernels/words.h"

#include <stdatomic.h>

enum {
    TAP_STEPS = HT_TRANSFORMED_CHANNELS + 1 /* which keeps taps off one cache set */
};

/* Each is a multiple of 2^-11 below 1/4, so that one plus its square is exact. */
void ht_draw_slopes(float *slopes, int64_t first, int64_t count, int64_t channels)
{
    for (int64_t i = 0; i < count; i += 2) {
        uint32_t bits = (uint32_t)(first + i + 2) * 0x9E3779B9;
        bits = (bits ^ bits >> 15) * 0x85EBCA6B;
        slopes[i] = first + i + 1 < channels ? 0x1p-11F * (float)(bits >> 23) : 0;
        slopes[i + 1] = -slopes[i];
    }
}

int64_t ht_filter_point_pitch(int target, int64_t channels)
{
    return channels * ht_panel_width(target) + HT_POINT_GAP;
}

size_t ht_winograd_filter_bytes(int target, const int64_t w_shape[4])
{
    ht_arena arena = {0};
    ht_take(&arena, ht_ceil_div(w_shape[0], ht_panel_width(target)),
            (size_t)ht_filter_point_pitch(target, w_shape[3]) * HT_TILE_POINTS * sizeof(float));
    return arena.used;
}

size_t ht_winograd_filter_worker_bytes(int target)
{
    return HT_STEP_READING_BYTES + (size_t)ht_panel_width(target) * 9 * TAP_STEPS * sizeof(float);
}

/* Their steps are in the order of the taps already. */
static void read_panels(int target, const ht_filter_taps *to, const ht_plain_filters *w,
                        ht_filter_part part, void *scratch)
{
    ht_weight_matrix all, some;
    ht_place_weight_matrix(&all, w->panels, 0, w->shape[0], false);
    for (int64_t tap = 0; tap < 9; tap++) {
        int64_t first = tap * w->shape[3] + part.channel;
        ht_take_weights(&some, &all, (ht_range){part.filter, part.filter + part.filters},
                        (ht_range){first, first + part.channels});
        ht_panel_room room = {to->values + tap * to->tap_pitch,
                              (float *)((char *)scratch + HT_STAGING_BYTES), .staging = scratch};
        ht_panel_kernels_by_target[target]->read_values(&room, &some);
    }
}

bool ht_transform_part(int target, float *to, int64_t point_pitch, const ht_plain_filters *w,
                       ht_filter_part part, void *scratch)
{
    float slopes[HT_TRANSFORMED_CHANNELS];
    ht_draw_slopes(slopes, part.channel, part.channels, w->shape[3]);
    ht_filter_taps taps = {(float *)((char *)scratch + HT_STEP_READING_BYTES),
                           TAP_STEPS * ht_panel_width(target), part.channels, part.filters, slopes};
    if (w->panels)
        read_panels(target, &taps, w, part, scratch);
    else
        ht_read_filters(target, (ht_filter_steps){taps.values, TAP_STEPS, false, part.filters},
                        w->tensor, part, scratch);
    return ht_winograd_kernels_by_target[target]->transform_filters(to, point_pitch, &taps);
}

typedef struct {
    int target;
    float *to;
    const ht_plain_filters *w;
    int64_t parts, part_channels;
    atomic_bool *unsuited;
} filter_job;

static void run_task(const void *argument, int64_t task, void *scratch)
{
    const filter_job *job = argument;
    int64_t width = ht_panel_width(job->target), channels = job->w->shape[3];
    int64_t panel = task / job->parts, pitch = ht_filter_point_pitch(job->target, channels);
    ht_filter_part part = {.filter = panel * width,
                           .channel = task % job->parts * job->part_channels};
    part.filters = ht_min(job->w->shape[0] - part.filter, width);
    part.channels = ht_min(channels - part.channel, job->part_channels);
    float *to = job->to + panel * HT_TILE_POINTS * pitch + part.channel * width;
    if (!ht_transform_part(job->target, to, pitch, job->w, part, scratch))
        *job->unsuited = true;
}

bool ht_transform_filters(const ht_call *call, float *to, const ht_plain_filters *w)
{
    atomic_bool unsuited = false;
    int64_t panels = ht_ceil_div(w->shape[0], ht_panel_width(call->target));
    int64_t channels = ht_min(ht_round_up(ht_ceil_div(w->shape[3] * panels, call->workers), 2),
                              HT_TRANSFORMED_CHANNELS);
    filter_job job = {call->target, to, w, ht_ceil_div(w->shape[3], channels), channels, &unsuited};
    ht_parallel(call, panels * job.parts, run_task, &job);
    return !unsuited;
}
