/* Reads the input of a convolution: lines of pixels with their padding, and whole patches. */
#ifndef HT_OPS_PATCHES_H
#define HT_OPS_PATCHES_H

#include "kernels/depthwise.h"
#include "kernels/product.h"
#include "kernels/winograd.h"

typedef struct ht_layer {
    const ht_tensor *x;
    ht_conv_axis down, across;
    int64_t images, groups, channels, filters; /* the last two are of one group */
    /* NULL for all; or, for each tile of each image, whether its results are to be computed. */
    const bool *wanted;
} ht_layer;

/* Moves `pixel` on to the next wanted result before `end`, and returns how many lie together. */
int64_t ht_next_wanted(const ht_layer *layer, int64_t *pixel, int64_t end);

/* How rows are read: as f32 values, or as bf16 codes that leave their scales out. */
typedef struct ht_row_reader {
    int target;
    bool as_bf16;
    int64_t pitch; /* in elements */
    float *scales; /* NULL, or where ht_read_patches puts each row's scale */
} ht_row_reader;

static inline int64_t ht_reader_bytes(const ht_row_reader *reader)
{
    return reader->as_bf16 ? 2 : 4;
}

void ht_read_elements(const ht_row_reader *reader, void *to, const ht_matrix *from);

/* [width][channels]; it has no rows where it lies in the padding. */
ht_matrix ht_input_line(const ht_layer *layer, int64_t image, int64_t row, int64_t channel,
                        int64_t channels);
/* `count` pixels of a line, `step` apart from `first` on. Those outside it are zero. */
void ht_read_pixels(const ht_row_reader *reader, void *to, const ht_matrix *line, int64_t first,
                    int64_t step, int64_t count);

/* Lines that are slow to read, such as NCHW's, or that have few channels, are read once for all
 * their taps. */
size_t ht_line_cache_bytes(const ht_layer *layer);
void ht_clear_line_cache(const ht_layer *layer, void *cache);

/* One row, [tap][channel], for each of `count` results from row-major `pixel` on. Rows need a
 * cache line to spare. */
void ht_read_patches(const ht_layer *layer, ht_row_reader reader, void *to, int64_t group,
                     int64_t pixel, int64_t count, void *cache);

#endif
