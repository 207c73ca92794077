#include "matmul/pack_steps.h"

#include "core/axes.h"
#include "formats/operand.h"
#include "matmul/kernels/steps.h"
#include "matmul/kernels/words.h"

#include <string.h>

enum {
    CLOSE_STEPS = 128 /* that are transposed at a time, and stay in the first cache */
};

bool ht_filters_as_matrix(ht_tensor *matrix, const ht_tensor *w, bool with_data)
{
    *matrix = *w;
    if (!with_data)
        memset(matrix->strides, 0, sizeof matrix->strides);
    ht_merge_axes(matrix, 1, 3);
    return matrix->rank == 2;
}

typedef struct {
    int target;
    ht_filter_steps to;
    ht_filter_part part;
    void *scratch;
    ht_matrix rows; /* the part's filters */
} reading;

/* From a column of the rows on, to a tap and a channel of the part. */
static void read_steps(const reading *job, int64_t column, int64_t tap, int64_t channel,
                       ht_step_move move)
{
    int64_t width = ht_panel_width(job->target);
    ht_weight_matrix some = {
        ht_submatrix(&job->rows, 0, job->part.filters, column, move.taps * move.channels),
        .format = ht_format_of(job->rows.dtype)};
    ht_panel_room room = {job->scratch, (float *)((char *)job->scratch + HT_STAGING_BYTES),
                          .staging = job->scratch};
    HT_KERNELS(ht_panel_kernels, job)->read_values(&room, &some);
    move.from = room.words;
    move.to =
        (uint32_t *)job->to.words + (tap * job->to.tap_pitch + (channel >> job->to.pairs)) * width;
    move.to_tap_pitch = job->to.tap_pitch;
    move.filters = job->part.filters;
    move.lanes = job->to.lanes;
    move.pairs = job->to.pairs;
    HT_KERNELS(ht_filter_kernels, job)->move_steps(&move);
}

static bool place_rows(reading *job, const ht_tensor *w)
{
    ht_tensor merged;
    if (!ht_filters_as_matrix(&merged, w, true))
        return false;
    ht_place_matrix(&job->rows, &merged, (int64_t[]){job->part.filter, 0}, 0, 1);
    return true;
}

/* PyTorch keeps each channel's taps together. */
static bool read_whole_channels(reading *job, const ht_tensor *w, int64_t taps)
{
    ht_tensor channels_first = ht_transpose(ht_transpose(*w, 2, 3), 1, 2);
    if (2 * taps > HT_KC || !place_rows(job, &channels_first))
        return false;
    int64_t most = 2 * ht_ceil_div(CLOSE_STEPS / 2, taps), channels = job->part.channels;
    for (int64_t first = 0; first < channels; first += most)
        read_steps(job, (job->part.channel + first) * taps, 0, first,
                   (ht_step_move){.tap_pitch = 1,
                                  .channel_pitch = taps,
                                  .taps = taps,
                                  .channels = ht_min(channels - first, most)});
    return true;
}

static bool read_whole_taps(reading *job, const ht_tensor *w, int64_t taps)
{
    int64_t channels = w->shape[3], most = CLOSE_STEPS / channels;
    if (job->part.channels < channels || most < 2 || !place_rows(job, w))
        return false;
    for (int64_t tap = 0; tap < taps; tap += most)
        read_steps(job, tap * channels, tap, 0,
                   (ht_step_move){.tap_pitch = channels,
                                  .channel_pitch = 1,
                                  .taps = ht_min(taps - tap, most),
                                  .channels = channels});
    return true;
}

void ht_read_filters(int target, ht_filter_steps to, const ht_tensor *w, ht_filter_part part,
                     void *scratch)
{
    reading job = {target, to, part, .scratch = scratch};
    int64_t taps = w->shape[1] * w->shape[2];
    if (taps > 1 && (read_whole_taps(&job, w, taps) || read_whole_channels(&job, w, taps)))
        return;
    for (int64_t tap = 0; tap < taps; tap++) {
        const int64_t index[] = {part.filter, tap / w->shape[2], tap % w->shape[2], part.channel};
        ht_place_matrix(&job.rows, w, index, 0, 3);
        for (int64_t first = 0; first < part.channels; first += CLOSE_STEPS)
            read_steps(&job, first, tap, first,
                       (ht_step_move){.channel_pitch = 1,
                                      .taps = 1,
                                      .channels = ht_min(part.channels - first, CLOSE_STEPS)});
    }
}
