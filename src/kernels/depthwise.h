/* Convolution whose groups are too narrow for the register tile. Each lane is a filter, and meets
 * its own channel. Pitches are in floats. */
#ifndef HT_KERNELS_DEPTHWISE_H
#define HT_KERNELS_DEPTHWISE_H

#include "kernels/table.h"

#include <stdint.h>

/* One line of results. Sums and pixels are padded to half a panel. */
typedef struct ht_depthwise_line {
    float *sums;
    int64_t sums_pitch, count, filters;
    const float *const *taps; /* for each step, what the first result meets */
    int64_t steps, pixel_pitch;
    const float *w; /* panels of f32 words */
    int64_t panel_pitch;
} ht_depthwise_line;

/* The groups of some filters. The first group may have lost some of its own. */
typedef struct ht_narrow_groups {
    int64_t count, channels, filters, lost;
} ht_narrow_groups;

typedef struct ht_depthwise_kernels {
    void (*convolve)(const ht_depthwise_line *line);
    /* From [pixel][group][channel] to [pixel][channel][pitch], where each filter of a group has a
     * copy. It writes up to a vector past the end. */
    void (*spread)(float *to, int64_t pitch, const float *from, int64_t pixels,
                   const ht_narrow_groups *groups);
} ht_depthwise_kernels;
HT_DECLARE_KERNELS(ht_depthwise_kernels);

#endif
