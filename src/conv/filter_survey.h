/* Tells filters that were designed from those that were trained.
 *
 * Users rely on the structure of a designed filter: an edge detector gives zero on a flat image,
 * and a masked tap hides its pixel. Plain sums keep that. Winograd's transform and int16 patches do
 * not, as both let every pixel nearby into a result's rounding errors. */
#pragma once

#include "core/common.h"

#include <halftile/tensor.h>

enum {
    HT_LISTED_CHANNELS = 1024
};

typedef struct ht_filter_survey {
    bool is_designed;
    /* Otherwise: training leaves some channels zero in every filter. */
    bool has_dead_channel;
    uint64_t dead_channels[HT_LISTED_CHANNELS / 64]; /* a bit for each */
} ht_filter_survey;

static inline bool ht_is_dead_channel(const ht_filter_survey *survey, int64_t channel)
{
    return channel < HT_LISTED_CHANNELS && survey->dead_channels[channel / 64] >> channel % 64 & 1;
}

/* A patch's int16 scale follows all its pixels, whatever their weights. */
static inline bool ht_allows_i16(const ht_filter_survey *survey)
{
    return !survey->is_designed && !survey->has_dead_channel;
}

/* For w [O, KH, KW, C]. Of trained filters it reads little more than one filter and one channel. */
ht_filter_survey ht_survey_filters(int target, const ht_tensor *w);
