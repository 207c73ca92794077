/* Says where a kernel is to write a rectangle of results: in the result itself if the epilogue is
 * plain, and else in scratch, from which the general epilogue takes the sums. */
#pragma once

#include "conv/pixels.h"
#include "matmul/result.h"

/* Whether kernels can write the result itself. */
bool ht_has_plain_epilogue(const ht_result *result);

/* For some filters. Unless the epilogue is plain, the sums have room for the largest rectangle. */
typedef struct ht_pixel_writer {
    const ht_result *result;
    int64_t width; /* of the result's lines */
    ht_sums sums;
} ht_pixel_writer;

/* Lines are counted through all the images. */
typedef struct ht_rectangle {
    int64_t line, lines, column, columns;
} ht_rectangle;

ht_pixel_epilogue ht_open_pixels(const ht_pixel_writer *writer, ht_rectangle results);
void ht_close_pixels(const ht_pixel_writer *writer, ht_rectangle results);
