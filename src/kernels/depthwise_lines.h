/* Depthwise convolution with a line's elements in the lanes as they lie: the pixels of one channel,
 * or whole pixels one after another. Nothing is transposed, and few channels waste no lanes. */
#ifndef HT_KERNELS_DEPTHWISE_LINES_H
#define HT_KERNELS_DEPTHWISE_LINES_H

#include "kernels/conv_axis.h"
#include "kernels/pixels.h"
#include "kernels/table.h"

enum {
    HT_SLIDING_LINES = 7, /* of results, whose sums stay in registers */
    HT_MOST_SLIDING_ROWS = 5,
    HT_MOST_LINE_REACH = 48, /* lines, of a filter */
    HT_LINE_OVERREACH = 34   /* elements that are read beyond the padding */
};

/* Rows of a filter that are a stride apart, so that neighbouring results share their pixels. */
typedef struct ht_row_run {
    int32_t first, rows;
} ht_row_run;

/* Whole lines of results, for some planes. Both axes have the same stride, of 1 or 2. */
typedef struct ht_line_window {
    ht_conv_axis down, across; /* the latter counts elements */
    ht_pixels x;               /* likewise; its padding across is read, but makes no difference */
    const char *zeros;         /* a line of them, likewise */
    int64_t planes, plane_stride;
    /* The channels that take turns in a line. If there are several, the bias and each tap's weights
     * are repeated for a vector more; or else they have one for each plane. */
    int64_t period;
    const float *w;
    int64_t w_pitch, row_step; /* the latter is between the rows of a run */
    const ht_row_run *runs;
    int64_t run_count;
    ht_line_outlet out;
} ht_line_window;

typedef struct ht_depthwise_lines_kernels {
    void (*convolve)(const ht_line_window *window);
} ht_depthwise_lines_kernels;
HT_DECLARE_KERNELS(ht_depthwise_lines_kernels);

#endif
