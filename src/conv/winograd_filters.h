/* Transforms 3 x 3 filters for Winograd's route, into [panel][point][channel][panel_width]. */
#pragma once

#include "core/call.h"
#include "matmul/pack_steps.h"
#include "matmul/weights.h"

enum {
    HT_TRANSFORMED_CHANNELS = 32 /* at a time */
};

/* Filters that are yet to be transformed: a tensor, or else panels that have whole taps. */
typedef struct ht_plain_filters {
    const int64_t *shape;
    const ht_tensor *tensor;
    const ht_weights *panels;
} ht_plain_filters;

/* Whether each tap starts a word. */
static inline bool ht_has_whole_taps(const ht_weights *panels, int64_t channels)
{
    return !ht_is_pair_format(panels->format) || channels % 2 == 0;
}

/* For `count` channels from an even one on, of a layer that has `channels`. */
void ht_draw_slopes(float *slopes, int64_t first, int64_t count, int64_t channels);

/* From one point to the next, in floats. */
int64_t ht_filter_point_pitch(int target, int64_t channels);
size_t ht_winograd_filter_bytes(int target, const int64_t w_shape[4]);
size_t ht_winograd_filter_worker_bytes(int target);

/* Both are false if the filters' values rule the route out. */
bool ht_transform_part(int target, float *to, int64_t point_pitch, const ht_plain_filters *w,
                       ht_filter_part part, void *scratch);
bool ht_transform_filters(const ht_call *call, float *to, const ht_plain_filters *w);
