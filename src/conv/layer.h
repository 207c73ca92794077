/* A convolution's shapes, and the reading of its input. */
#pragma once

#include "conv/axis.h"
#include "conv/pixels.h"
#include "matmul/engines/engine.h"

typedef struct ht_layer {
    const ht_tensor *x;
    ht_conv_axis down, across;
    int64_t images, groups, channels, filters; /* the last two are of one group */
} ht_layer;

static inline int64_t ht_lanes(int target)
{
    return ht_panel_width(target) / 4;
}

/* How rows are read: as f32 values, or as bf16 codes that leave their scales out. */
typedef struct ht_row_reader {
    int target;
    bool as_bf16;
    int64_t pitch; /* in elements */
} ht_row_reader;

static inline int64_t ht_reader_bytes(const ht_row_reader *reader)
{
    return reader->as_bf16 ? 2 : 4;
}

/* Whether a bf16 holds each code of x, and each image has at most one scale, for its sums. */
bool ht_image_suits_bf16(const ht_tensor *x);
/* That scale, for each of some results, which are counted through all the images. */
void ht_read_image_scales(const ht_layer *layer, int target, float *to, ht_range results);

/* Some pixels of an image, which are so many steps apart. Those outside it are zero. */
typedef struct ht_region {
    int64_t image;
    int64_t row, rows, row_step;
    int64_t column, columns, column_step;
    int64_t channel, channels;
} ht_region;

/* Line after line. Nothing between the pixels is touched. */
void ht_read_region(const ht_layer *layer, const ht_row_reader *reader, char *to,
                    const ht_region *region);

/* Whether kernels can read x where it lies. */
bool ht_has_plain_pixels(const ht_tensor *x);
/* A region within the image: copied to `staged`, or else if that is NULL, where it lies. */
ht_pixels ht_take_pixels(const ht_layer *layer, const ht_region *region,
                         const ht_row_reader *reader, char *staged);
