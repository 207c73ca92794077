/* Winograd's F(4 x 4, 3 x 3) at the points 0, +-5/8, +-3/2 and infinity, in f32. A tile of 6 x 6
 * pixels and a filter each become 36 points, whose 36 products give 4 x 4 results. Pitches are in
 * floats, and lanes are channels or filters.
 *
 * Equal terms would all round the same way in a sum over channels. So each pair of channels, in the
 * pixels and in the filters, is first turned through an angle of its own, which keeps its dot
 * product: each channel gains the other times its `slope`. */
#pragma once

#include "conv/pixels.h"
#include "core/kernels.h"

enum {
    HT_TILE_SIDE = 4, /* in results */
    HT_TILE_REACH = HT_TILE_SIDE + 2,
    HT_TILE_POINTS = HT_TILE_REACH * HT_TILE_REACH,
    HT_MOST_TILES = 16, /* in a window */
    HT_HALFWAY_PIXELS = 8 * HT_TILE_REACH,
    HT_POINT_GAP = HT_CACHE_LINE / 4 /* in floats, to keep points off one cache set */
};

/* Tiles side by side, and the HT_TILE_REACH lines of pixels under them. */
typedef struct ht_tile_window {
    int64_t tiles;
    int64_t rows, columns;   /* of results that lie within the image */
    ht_range down, across;   /* the lines and pixels that are not padding */
    ht_pixels pixels;        /* from the first of those */
    int64_t channels, pitch; /* the second is in whole vectors */
    const float *zeros;      /* a pitch of them */
    const float *slopes;     /* likewise */
    const float *gains;      /* likewise: 0 for a channel that no filter uses, and else 1 */
    float most_contrast;     /* of a safe tile's mean square to any of its patches' */
    float *halfway;          /* scratch, for HT_HALFWAY_PIXELS pixels */
} ht_tile_window;

/* Some channels of a panel's filters, from an even one on. */
typedef struct ht_filter_taps {
    float *values; /* [tap][channel][panel] */
    int64_t tap_pitch, channels, filters;
    const float *slopes;
} ht_filter_taps;

/* For some points, some channels of a block of tiles times those of at most a panel's filters. */
typedef struct ht_point_product {
    float *products;      /* [point][tile][panel], with room for HT_LEAST_MR tiles */
    const float *points;  /* [point][tile][tile_pitch] */
    const float *filters; /* [point][channel][panel] */
    int64_t product_pitch, point_pitch, tile_pitch, filter_pitch;
    int64_t count; /* of points */
    int64_t tiles, channels, columns;
    int64_t run; /* of channels, that are summed on their own */
    bool accumulate, prefetches;
} ht_point_product;

typedef struct ht_winograd_kernels {
    /* To [point][channel][panel]; it overwrites the taps. False if they are huge or not finite. */
    bool (*transform_filters)(float *to, int64_t point_pitch, const ht_filter_taps *from);
    /* To [point][tile][channel]. The transform smears rounding errors over a tile, which is safe if
     * its squares are well within f32's range, and its contrast is low enough. */
    void (*transform_tiles)(float *to, int64_t point_pitch, bool *unsafe,
                            const ht_tile_window *window);
    void (*multiply_points)(const ht_point_product *product);
    /* From [point][tile][panel], to the window's rows and columns of some filters. */
    void (*restore_tiles)(const ht_pixel_epilogue *out, int64_t filters, const float *from,
                          int64_t point_pitch, const ht_tile_window *window);
} ht_winograd_kernels;
HT_DECLARE_KERNELS(ht_winograd_kernels);
