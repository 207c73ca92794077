/* Convolution with a pixel in each lane. Each channel, or pair of bf16 channels, is a plane of
 * words whose lines run on through their padding, so a tap is one offset for all its pixels. */
#ifndef HT_KERNELS_PLANES_H
#define HT_KERNELS_PLANES_H

#include "kernels/pixels.h"
#include "kernels/table.h"

enum {
    HT_PLANE_TILE_FILTERS = 6,
    HT_PLANE_TILE_PIXELS = 64 /* at most; sums are made for whole tiles */
};

/* Strides are in words. */
typedef struct ht_planes {
    uint32_t *words;
    int64_t count, stride, pitch; /* the last is from line to line */
} ht_planes;

/* Some filters of a group over some of its planes. */
typedef struct ht_plane_product {
    ht_planes x, sums; /* the latter has a plane for each filter, at the same pitch */
    bool are_pairs, accumulates;
    int64_t pixels;    /* with the padding between their lines */
    const uint32_t *w; /* [tap][plane][filter] */
    int64_t w_tap_stride, w_pitch;
    const int64_t *tap_offsets; /* in a plane */
    int64_t taps;
} ht_plane_product;

/* Rows of weights, as f32 or as bf16 pairs along the summed axis. */
typedef struct ht_weight_rows {
    uint32_t *words;
    int64_t pitch;
    bool are_pairs;
} ht_weight_rows;

typedef struct ht_planes_kernels {
    void (*multiply)(const ht_plane_product *product);
    /* For each tap, from `spacing` elements that start with its channels. Each has a zero added
     * where pairs need one. Rows of `from` have room for whole vectors. */
    void (*copy_weights)(const ht_weight_rows *to, const ht_weight_rows *from, int64_t taps,
                         int64_t spacing, int64_t channels, int64_t filters);
} ht_planes_kernels;
HT_DECLARE_KERNELS(ht_planes_kernels);

/* Some channels of some lines. Strides are in bytes. */
typedef struct ht_channel_block {
    ht_pixels at;
    int64_t channel_stride, channels, lines, columns;
    uintptr_t end; /* 0, or the address up to which whatever follows a pixel may be read */
} ht_channel_block;

/* A line of x's planes is followed by up to a vector of zeros. */
typedef struct ht_plane_moves_kernels {
    /* From channels that lie side by side, and for pairs are bf16. */
    void (*spread_pixels)(const ht_planes *to, bool as_pairs, const ht_channel_block *from);
    /* From pixels that are one or two elements apart, and for pairs are bf16. */
    void (*copy_lines)(const ht_planes *to, bool as_pairs, const ht_channel_block *from);
    /* The sums of each filter to its place in a pixel. It spoils them. */
    void (*write_pixels)(const ht_outlet *out, const ht_planes *sums, int64_t lines,
                         int64_t columns);
    void (*write_lines)(const ht_line_outlet *out, const ht_planes *sums, int64_t lines,
                        int64_t columns);
} ht_plane_moves_kernels;
HT_DECLARE_KERNELS(ht_plane_moves_kernels);

#endif
