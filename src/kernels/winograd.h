/* Winograd's F(4 x 4, 3 x 3) at the points 0, +-5/8, +-3/2 and infinity, in f32. A tile of 6 x 6
 * pixels and a filter each become 36 points, whose 36 products give 4 x 4 results. Pitches are in
 * floats, and lanes are channels or filters. */
#ifndef HT_KERNELS_WINOGRAD_H
#define HT_KERNELS_WINOGRAD_H

#include "kernels/table.h"

#include <stdbool.h>
#include <stdint.h>

enum {
    HT_TILE_SIDE = 4, /* in results */
    HT_TILE_REACH = HT_TILE_SIDE + 2,
    HT_TILE_POINTS = HT_TILE_REACH * HT_TILE_REACH,
    HT_MOST_TILES = 16 /* in a window */
};

/* Tiles side by side: HT_TILE_REACH lines of pixels, each padded with zeros to whole vectors. */
typedef struct ht_tile_window {
    const float *pixels;
    int64_t line_pitch, pixel_pitch, tiles;
    int64_t rows, columns; /* of results that lie within the image */
} ht_tile_window;

typedef struct ht_winograd_kernels {
    /* From [tap][channel][panel] to [point][channel][panel]. False if the filters are huge or not
     * finite, or if one is made of integers, whose sums with integers have to be exact. */
    bool (*transform_filters)(float *to, int64_t point_pitch, const float *from, int64_t channels);
    /* The transform smears rounding errors over a tile. It is safe if its squares are well within
     * f32's range, and no patch's mean square is below 1/64 of the tile's. */
    void (*guard_tiles)(bool *unsafe, const ht_tile_window *window);
    /* To [point][tile][channel]. */
    void (*transform_tiles)(float *to, int64_t point_pitch, int64_t tile_pitch,
                            const ht_tile_window *window);
    /* From [point][tile][panel] to [HT_TILE_SIDE][pixel][panel]. */
    void (*restore_tiles)(float *to, int64_t line_pitch, const float *from, int64_t point_pitch,
                          int64_t tiles);
} ht_winograd_kernels;
HT_DECLARE_KERNELS(ht_winograd_kernels);

#endif
