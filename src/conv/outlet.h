/* Gives a convolution's kernel an outlet for a rectangle of results: the result itself if it can,
 * and else scratch, from which the general epilogue takes the sums. */
#ifndef HT_CONV_OUTLET_H
#define HT_CONV_OUTLET_H

#include "conv/pixels.h"
#include "matmul/result.h"

/* Whether an outlet can describe it. */
bool ht_has_plain_epilogue(const ht_result *result);
/* Whether kernels can write the result itself. */
bool ht_has_outlet(const ht_result *result);

/* For some filters. The sums have room for the largest rectangle, unless there is an outlet. */
typedef struct ht_pixel_writer {
    const ht_result *result;
    int64_t width; /* of the result's lines */
    ht_sums sums;
    const float *kernel_bias;
} ht_pixel_writer;

/* Lines are counted through all the images. */
typedef struct ht_rectangle {
    int64_t line, lines, column, columns;
} ht_rectangle;

/* `scratch` has room for twice the sums' pitch. */
void ht_start_pixel_writer(ht_pixel_writer *writer, float *scratch);
ht_outlet ht_open_outlet(const ht_pixel_writer *writer, ht_rectangle results);
void ht_close_outlet(const ht_pixel_writer *writer, ht_rectangle results);

#endif
