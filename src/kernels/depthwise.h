/* Convolution whose groups are too narrow for the register tile. Each lane is a filter, and meets
 * its own channel. */
#ifndef HT_KERNELS_DEPTHWISE_H
#define HT_KERNELS_DEPTHWISE_H

#include "common.h"
#include "kernels/table.h"

/* Output i meets the pixels at i * stride + tap * dilation - before, among `size`. */
typedef struct ht_conv_axis {
    int64_t size, outputs, taps, stride, dilation, before;
} ht_conv_axis;

static inline int64_t ht_pixels_under(const ht_conv_axis *axis, int64_t outputs)
{
    return (outputs - 1) * axis->stride + (axis->taps - 1) * axis->dilation + 1;
}

/* How many of `count` places, `step` apart from `first` on, come before `limit`. */
static inline int64_t ht_places_before(int64_t limit, int64_t first, int64_t step, int64_t count)
{
    if (limit <= first)
        return 0;
    return ht_min(step == 1 ? limit - first : ht_ceil_div(limit - first, step), count);
}

typedef struct ht_depthwise_step {
    int64_t x, w; /* offsets in bytes */
} ht_depthwise_step;

/* A rectangle of results, and the pixels under it. Each pixel has a plane for each of a group's
 * channels, whose elements lie side by side, one for each filter. */
typedef struct ht_depthwise_window {
    ht_conv_axis down, across;
    const char *x;
    ht_dtype dtype;
    float scale;                                     /* of FP8 codes */
    int64_t line_stride, pixel_stride, plane_stride; /* in bytes */
    int64_t planes, filters;
    const char *w; /* panels of f32 words */
    int64_t panel_bytes;
    float *sums; /* [result][pitch], where the pitch is a multiple of half a panel */
    int64_t pitch;
    ht_depthwise_step *steps; /* scratch, for each tap of each plane */
} ht_depthwise_window;

/* The groups of some filters. The first group may have lost some of its own. */
typedef struct ht_narrow_groups {
    int64_t count, channels, filters, lost;
} ht_narrow_groups;

typedef struct ht_depthwise_kernels {
    /* Taps that lie in the padding are left out. */
    void (*convolve)(const ht_depthwise_window *window);
    /* From [pixel][group][channel] to [pixel][channel][filter], where each filter of a group has a
     * copy. It writes up to half a vector past the end. */
    void (*spread)(float *to, int64_t pixel_pitch, int64_t pitch, const float *from, int64_t pixels,
                   const ht_narrow_groups *groups);
} ht_depthwise_kernels;
HT_DECLARE_KERNELS(ht_depthwise_kernels);

#endif
