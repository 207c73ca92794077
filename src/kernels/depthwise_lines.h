/* Depthwise convolution where each channel's pixels lie side by side, so that they fill the lanes
 * and nothing is transposed. */
#ifndef HT_KERNELS_DEPTHWISE_LINES_H
#define HT_KERNELS_DEPTHWISE_LINES_H

#include "kernels/conv_axis.h"
#include "kernels/pixels.h"
#include "kernels/table.h"

enum {
    HT_SLIDING_LINES = 7, /* of results, whose sums stay in registers */
    HT_MOST_SLIDING_TAPS = 5,
    HT_MOST_LINE_REACH = 48,                          /* pixels, of a filter or of padding */
    HT_LINE_OVERREACH = (HT_MOST_LINE_REACH + 34) * 4 /* bytes, at either end of a line */
};

/* Taps in a column that are a stride apart, so that neighbouring results share their pixels. */
typedef struct ht_tap_run {
    int32_t row, column; /* of the first one's pixel, in a patch */
    int32_t tap, taps;
} ht_tap_run;

/* Whole lines of results, for some channels. Both axes have the same stride, of 1 or 2. */
typedef struct ht_line_window {
    ht_conv_axis down, across;
    ht_pixels x; /* which may be read to HT_LINE_OVERREACH */
    int64_t channels, channel_stride;
    const float *w;   /* [tap][panel], from the first channel on, and within its panel */
    int64_t tap_step; /* between the taps of a run */
    const ht_tap_run *runs;
    int64_t run_count;
    ht_line_outlet out;
} ht_line_window;

typedef struct ht_depthwise_lines_kernels {
    void (*convolve)(const ht_line_window *window);
} ht_depthwise_lines_kernels;
HT_DECLARE_KERNELS(ht_depthwise_lines_kernels);

#endif
