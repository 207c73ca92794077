/* Convolution whose groups are too narrow for the register tile. Each lane is a filter, and meets
 * the channels of its own group. */
#pragma once

#include "conv/axis.h"
#include "conv/pixels.h"
#include "core/kernels.h"

enum {
    HT_MOST_DEPTHWISE_FILTERS = 256, /* in a window */
    HT_DEPTHWISE_MR = 7              /* results side by side, whose sums fill the registers */
};

/* How a filter finds its channels. */
typedef enum ht_group_form {
    HT_OWN_CHANNEL, /* one of f32, f16 or bf16, in its own lane */
    HT_F32_GROUPS,
    HT_BF16_GROUPS /* as pairs, which the weights are too */
} ht_group_form;

/* A tap, or a few side by side, and one word of each group. */
typedef struct ht_depthwise_step {
    uintptr_t x; /* bytes from the start of the patch, to a vector of the group */
    int64_t w;   /* words from the start of the filter */
    const uint32_t *inside;
    int32_t word; /* from there */
} ht_depthwise_step;

/* A rectangle of results of some filters, and the pixels under it from the first one's group on. */
typedef struct ht_depthwise_window {
    ht_conv_axis down, across;
    ht_group_form form;
    ht_pixels x; /* with room to read whole vectors */
    float scale; /* of the sums */
    int64_t filters, group_filters, group_words;
    int64_t lost_filters; /* of the first group, which come before these */
    /* Panels of words, [tap][group_words][panel]; for groups, with a vector to spare. */
    const char *w;
    int64_t panel_bytes;
    ht_pixel_epilogue out;
    ht_depthwise_step *steps; /* scratch, for each word of a filter */
    uint32_t *inside;         /* and for each tap across */
} ht_depthwise_window;

typedef struct ht_depthwise_kernels {
    void (*convolve)(const ht_depthwise_window *window);
} ht_depthwise_kernels;
HT_DECLARE_KERNELS(ht_depthwise_kernels);
