/* The height or the width of a convolution. */
#pragma once

#include "core/common.h"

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
    if (limit > first + (count - 1) * step)
        return count;
    return step == 1 ? limit - first : ht_ceil_div(limit - first, step);
}

/* Those of such places that are pixels, and not padding. */
static inline ht_range ht_places_within(const ht_conv_axis *axis, int64_t first, int64_t step,
                                        int64_t count)
{
    return (ht_range){ht_places_before(0, first, step, count),
                      ht_places_before(axis->size, first, step, count)};
}

static inline int64_t ht_first_pixel(const ht_conv_axis *axis, int64_t output)
{
    return output * axis->stride - axis->before;
}

static inline ht_range ht_taps_within(const ht_conv_axis *axis, int64_t output)
{
    return ht_places_within(axis, ht_first_pixel(axis, output), axis->dilation, axis->taps);
}

/* The axis as some of its results see it, with the first pixel that they meet. */
static inline ht_conv_axis ht_part_of_axis(ht_conv_axis axis, ht_range results, int64_t *pixel)
{
    int64_t start = ht_first_pixel(&axis, results.first), outputs = ht_length(results);
    *pixel = ht_clamp(start, 0, axis.size);
    axis.size = ht_clamp(start + ht_pixels_under(&axis, outputs), *pixel, axis.size) - *pixel;
    axis.before = *pixel - start;
    axis.outputs = outputs;
    return axis;
}
