/* Puts some steps of a panel of filters in the order [tap][channel]. */
#pragma once

#include "core/common.h"
#include "core/kernels.h"

/* Pitches count steps, each of which is a panel's width of words. */
typedef struct ht_step_move {
    uint32_t *to;
    int64_t to_tap_pitch;
    const uint32_t *from;
    int64_t tap_pitch, channel_pitch;
    int64_t taps, channels;
    int64_t filters, lanes; /* the lanes beyond the filters get zeros */
    bool pairs;             /* two channels of f32 become one step of bf16 */
} ht_step_move;

typedef struct ht_filter_kernels {
    void (*move_steps)(const ht_step_move *move);
} ht_filter_kernels;
HT_DECLARE_KERNELS(ht_filter_kernels);
