#include "kernels/winograd.h"

#include "kernels/vector/lanes.h"
#include "kernels/vector/span.h"

#include <math.h>

enum {
    PANEL = SPAN_ELEMENTS,
    REACH = HT_TILE_REACH,
    MOST_PIXELS = HT_MOST_TILES * HT_TILE_SIDE + 2 * LANES
};

/* The two pairs of points. Their powers are exact in f32. */
#define NEAR 0.625F
#define FAR 1.5F

/* At +point and -point, where `other` is the other pair's. */
INLINE void filter_at(f32v to[2], const f32v taps[3], float point, float other)
{
    float weight = 1 / (2 * point * point * (point * point - other * other));
    f32v even = fmadd(taps[2], splat(point * point), taps[0]);
    to[0] = fmadd(taps[1], splat(point), even) * weight;
    to[1] = fmadd(taps[1], splat(-point), even) * weight;
}

INLINE void transform_taps(f32v to[REACH], const f32v taps[3])
{
    to[0] = taps[0] * (1 / (NEAR * NEAR * FAR * FAR));
    filter_at(to + 1, taps, NEAR, FAR);
    filter_at(to + 3, taps, FAR, NEAR);
    to[5] = taps[2];
}

static bool filters_suit(const float *from, int64_t count)
{
    f32v fractions = {0};
    i32v top = {0};
    for (int64_t i = 0; i < count; i++) {
        f32v size = absolute(load(from + i * PANEL)), small = min(size, splat(0x1p21F));
        top = max_int(top, (i32v)size);
        fractions = max(fractions, small - round_down(small));
    }
    return !any(less_int((i32v)splat(0x1p40F), top)) &&
           !any(less(splat(0), blend(equal(fractions, splat(0)), (f32v)top, splat(0))));
}

static bool transform_filters(float *to, int64_t point_pitch, const float *from, int64_t channels)
{
    for (int64_t at = 0; at < channels * PANEL; at += LANES) {
        f32v across[3][REACH];
        UNROLLED_FOR (row, 3) {
            f32v taps[3];
            UNROLLED_FOR (i, 3)
                taps[i] = load(from + (3 * row + i) * channels * PANEL + at);
            transform_taps(across[row], taps);
        }
        UNROLLED_FOR (column, REACH) {
            f32v points[REACH];
            transform_taps(points,
                           (f32v[]){across[0][column], across[1][column], across[2][column]});
            UNROLLED_FOR (row, REACH)
                store(to + (row * REACH + column) * point_pitch + at, points[row]);
        }
    }
    bool suit = true;
    for (int64_t first = 0; first < PANEL; first += LANES)
        suit &= filters_suit(from + first, 9 * channels);
    return suit;
}

/* The sum of squares of each pixel, and zeros for a vector past the last. */
static void measure_line(float *energies, const float *line, int64_t pixels, int64_t pitch)
{
    for (int64_t first = 0; first < pixels; first += LANES) {
        f32v squares[LANES] = {0};
        for (int64_t channel = 0; channel < pitch; channel += LANES)
            UNROLLED_FOR (i, LANES)
                if (first + i < pixels) {
                    f32v values = load(line + (first + i) * pitch + channel);
                    squares[i] = fmadd(values, values, squares[i]);
                }
        store(energies + first, sum_each(squares));
        store(energies + first + LANES, splat(0));
    }
}

static void guard_tiles(bool *unsafe, const ht_tile_window *window)
{
    float energies[REACH][MOST_PIXELS], quietest[MOST_PIXELS], columns[MOST_PIXELS];
    int64_t pixels = window->tiles * HT_TILE_SIDE + 2;
    for (int row = 0; row < REACH; row++)
        measure_line(energies[row], window->pixels + row * window->line_pitch, pixels,
                     window->pixel_pitch);
    for (int64_t at = 0; at < pixels; at += LANES) {
        f32v threes[REACH], total = splat(0), least = splat(INFINITY);
        UNROLLED_FOR (row, REACH) {
            const float *line = energies[row] + at;
            threes[row] = load(line) + load(line + 1) + load(line + 2);
            total += load(line);
        }
        UNROLLED_FOR (row, HT_TILE_SIDE)
            if (row < window->rows)
                least = min(least, threes[row] + threes[row + 1] + threes[row + 2]);
        store(columns + at, total);
        store(quietest + at, blend(first_lanes(window->columns - at), least, splat(INFINITY)));
    }
    for (int64_t tile = 0; tile < window->tiles; tile++) {
        float total = 0;
        UNROLLED_FOR (i, REACH)
            total += columns[tile * HT_TILE_SIDE + i];
        bool safe = total > 0x1p-80F && total < 0x1p100F;
        UNROLLED_FOR (i, HT_TILE_SIDE)
            safe &= quietest[tile * HT_TILE_SIDE + i] * (64 * 4) >= total; /* 4 patches' area */
        unsafe[tile] = !safe;
    }
}

INLINE void pixels_at(f32v to[2], const f32v d[REACH], float point, float other)
{
    f32v even = fmadd(d[2], splat(-other * other), d[4]);
    f32v odd = fmadd(d[1], splat(-other * other), d[3]);
    to[0] = fmadd(odd, splat(point), even);
    to[1] = fmadd(odd, splat(-point), even);
}

INLINE void transform_pixels(f32v to[REACH], const f32v d[REACH])
{
    f32v product = splat(NEAR * NEAR * FAR * FAR), sum = splat(-NEAR * NEAR - FAR * FAR);
    to[0] = fmadd(d[0], product, fmadd(d[2], sum, d[4]));
    pixels_at(to + 1, d, NEAR, FAR);
    pixels_at(to + 3, d, FAR, NEAR);
    to[5] = fmadd(d[1], product, fmadd(d[3], sum, d[5]));
}

/* Downwards first, which neighbouring tiles share. */
static void transform_tiles(float *to, int64_t point_pitch, int64_t tile_pitch,
                            const ht_tile_window *window)
{
    int64_t line_pitch = window->line_pitch, pitch = window->pixel_pitch, tiles = window->tiles;
    for (int64_t channel = 0; channel < pitch; channel += LANES) {
        f32v halfway[MOST_PIXELS][REACH], line[REACH], points[REACH];
        for (int64_t pixel = 0; pixel < tiles * HT_TILE_SIDE + 2; pixel++) {
            UNROLLED_FOR (row, REACH)
                line[row] = load(window->pixels + row * line_pitch + pixel * pitch + channel);
            transform_pixels(halfway[pixel], line);
        }
        for (int64_t row = 0; row < REACH; row++)
            for (int64_t tile = 0; tile < tiles; tile++) {
                UNROLLED_FOR (i, REACH)
                    line[i] = halfway[tile * HT_TILE_SIDE + i][row];
                transform_pixels(points, line);
                UNROLLED_FOR (i, REACH)
                    store(to + (row * REACH + i) * point_pitch + tile * tile_pitch + channel,
                          points[i]);
            }
    }
}

INLINE void restore_points(f32v to[HT_TILE_SIDE], const f32v m[REACH])
{
    f32v near_sum = m[1] + m[2], near_gap = m[1] - m[2];
    f32v far_sum = m[3] + m[4], far_gap = m[3] - m[4];
    to[0] = m[0] + near_sum + far_sum;
    to[1] = fmadd(far_gap, splat(FAR), near_gap * NEAR);
    to[2] = fmadd(far_sum, splat(FAR * FAR), near_sum * (NEAR * NEAR));
    to[3] =
        fmadd(far_gap, splat(FAR * FAR * FAR), fmadd(near_gap, splat(NEAR * NEAR * NEAR), m[5]));
}

static void restore_tiles(float *to, int64_t line_pitch, const float *from, int64_t point_pitch,
                          int64_t tiles)
{
    for (int64_t at = 0; at < tiles * PANEL; at += LANES) {
        f32v across[REACH][HT_TILE_SIDE], points[REACH], results[HT_TILE_SIDE];
        UNROLLED_FOR (row, REACH) {
            UNROLLED_FOR (i, REACH)
                points[i] = load(from + (row * REACH + i) * point_pitch + at);
            restore_points(across[row], points);
        }
        float *corner = to + at / PANEL * (HT_TILE_SIDE - 1) * PANEL + at;
        UNROLLED_FOR (column, HT_TILE_SIDE) {
            UNROLLED_FOR (row, REACH)
                points[row] = across[row][column];
            restore_points(results, points);
            UNROLLED_FOR (row, HT_TILE_SIDE)
                store(corner + row * line_pitch + column * PANEL, results[row]);
        }
    }
}

const ht_winograd_kernels HT_HERE(ht_winograd_kernels) = {.transform_filters = transform_filters,
                                                          .guard_tiles = guard_tiles,
                                                          .transform_tiles = transform_tiles,
                                                          .restore_tiles = restore_tiles};
