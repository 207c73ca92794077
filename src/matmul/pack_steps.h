/* Reads w [O, KH, KW, C] of any order, type and scales into the steps of a panel. */
#pragma once

#include "matmul/engines/engine.h"

enum {
    HT_STEP_READING_BYTES = HT_STAGING_BYTES + 8 * 1024
};

/* w as [O, K], if its strides and scales allow. Without `with_data`, only the scales need to. */
bool ht_filters_as_matrix(ht_tensor *matrix, const ht_tensor *w, bool with_data);

/* At most a panel's width of filters. */
typedef struct ht_filter_part {
    int64_t filter, filters, channel, channels;
} ht_filter_part;

/* words[tap * tap_pitch + channel][width]. For pairs, an odd last channel is paired with zero. */
typedef struct ht_filter_steps {
    void *words;
    int64_t tap_pitch;
    bool pairs;    /* of bf16, which must hold the values; or else f32 */
    int64_t lanes; /* the lanes up to here get zeros where there is no filter */
} ht_filter_steps;

/* `scratch` has HT_STEP_READING_BYTES. */
void ht_read_filters(int target, ht_filter_steps to, const ht_tensor *w, ht_filter_part part,
                     void *scratch);
