/* Weights are broadcast, so any number of filters fills the lanes. Sums are made for the padding
 * between lines too, and are never read. */
#include "kernels/planes.h"

#include "kernels/vector/span.h"
#include "kernels/vector/tile.h"

enum {
    REGISTERS = TILE_ROWS * TILE_VECTORS, /* for sums */
    WIDTH = MOST_TILE_VECTORS * LANES
};

INLINE void multiply_pixels(const ht_plane_product *p, int64_t filter, int64_t pixel,
                            tile_shape shape)
{
    tile sums;
    clear_tile(&sums, shape);
    for (int64_t tap = 0; tap < p->taps; tap++) {
        const uint32_t *w = p->w + tap * p->w_tap_stride + filter;
        const uint32_t *x = p->x.words + p->tap_offsets[tap] + pixel;
        for (int64_t left = p->x.count; left > 0; left--, w += p->w_pitch, x += p->x.stride) {
            u32v words[MOST_TILE_VECTORS];
            UNROLLED_FOR (i, shape.vectors)
                words[i] = (u32v)in_register(load(x + i * LANES));
            UNROLLED_FOR (row, shape.rows)
                UNROLLED_FOR (i, shape.vectors)
                    add_dot(&sums, shape.kind, row, i, w[row], words[i]);
        }
    }
    int64_t stride = p->sums.stride;
    uint32_t *to = p->sums.words + filter * stride + pixel;
    if (p->accumulates) {
        UNROLLED_FOR (row, shape.rows)
            UNROLLED_FOR (i, shape.vectors)
                sums.floats[row][i] += load(to + row * stride + i * LANES);
    }
    UNROLLED_FOR (row, shape.rows)
        UNROLLED_FOR (i, shape.vectors)
            store(to + row * stride + i * LANES, sums.floats[row][i]);
}

/* Up to WIDTH pixels. */
INLINE void multiply_filters(const ht_plane_product *p, int64_t filter, int64_t pixel,
                             dot_kind kind, int filters)
{
    bool is_wide = p->pixels - pixel > WIDTH / 2;
    if (is_wide && filters * MOST_TILE_VECTORS <= REGISTERS) {
        multiply_pixels(p, filter, pixel, (tile_shape){kind, filters, MOST_TILE_VECTORS});
        return;
    }
    for (int half = 0; half <= is_wide; half++)
        multiply_pixels(p, filter, pixel + half * WIDTH / 2,
                        (tile_shape){kind, filters, MOST_TILE_VECTORS / 2});
}

INLINE void multiply_as(dot_kind kind, const ht_plane_product *p, int64_t filter, int64_t filters,
                        int64_t pixel)
{
    switch (filters) {
    case 1: multiply_filters(p, filter, pixel, kind, 1); break;
    case 2: multiply_filters(p, filter, pixel, kind, 2); break;
    case 3: multiply_filters(p, filter, pixel, kind, 3); break;
    case 4: multiply_filters(p, filter, pixel, kind, 4); break;
    case 5: multiply_filters(p, filter, pixel, kind, 5); break;
    default: multiply_filters(p, filter, pixel, kind, HT_PLANE_TILE_FILTERS);
    }
}

APART void multiply_one_tile(const ht_plane_product *p, int64_t filter, int64_t filters,
                             int64_t pixel)
{
#ifdef HAS_BF16_DOT
    if (p->are_pairs) {
        multiply_as(DOT_BF16, p, filter, filters, pixel);
        return;
    }
#endif
    multiply_as(DOT_F32, p, filter, filters, pixel);
}

static void multiply(const ht_plane_product *p)
{
    int64_t tiles = ht_ceil_div(p->sums.count, HT_PLANE_TILE_FILTERS);
    int64_t share = p->sums.count / tiles, extra = p->sums.count % tiles;
    for (int64_t pixel = 0; pixel < p->pixels; pixel += WIDTH)
        for (int64_t i = 0; i < tiles; i++)
            multiply_one_tile(p, i * share + ht_min(i, extra), share + (i < extra), pixel);
}

INLINE u32v load_weights(ht_weight_rows from, int64_t element, int64_t filter)
{
    u32v words = (u32v)load(from.words + (element >> from.are_pairs) * from.pitch + filter);
    if (!from.are_pairs)
        return words;
    return element & 1 ? words & 0xFFFF0000 : words << 16;
}

static void copy_weights(const ht_weight_rows *to, const ht_weight_rows *from, int64_t taps,
                         int64_t spacing, int64_t channels, int64_t filters)
{
    ht_weight_rows row = *to, source = *from;
    for (int64_t tap = 0; tap < taps; tap++)
        for (int64_t channel = 0; channel < channels; channel += 1 + row.are_pairs) {
            for (int64_t filter = 0; filter < filters; filter += LANES) {
                u32v words = load_weights(source, tap * spacing + channel, filter);
                if (row.are_pairs)
                    words >>= 16;
                if (row.are_pairs && channel + 1 < channels)
                    words |= load_weights(source, tap * spacing + channel + 1, filter);
                store_bytes(row.words + filter, words, 4 * (size_t)ht_min(filters - filter, LANES));
            }
            row.words += row.pitch;
        }
}

const ht_planes_kernels HT_HERE(ht_planes_kernels) = {.multiply = multiply,
                                                      .copy_weights = copy_weights};
