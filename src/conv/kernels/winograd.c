#include "conv/kernels/winograd.h"

#include "conv/kernels/pixel_vectors.h"
#include "matmul/engines/engine.h"
#include "vector/lanes.h"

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

static bool filters_suit(const float *from, int64_t tap_pitch, int64_t channels)
{
    i32v top = {0};
    for (int64_t tap = 0; tap < 9; tap++)
        for (int64_t i = 0; i < channels; i++)
            top = max_int(top, (i32v)absolute(load(from + tap * tap_pitch + i * PANEL)));
    return !any(less_int((i32v)splat(0x1p40F), top));
}

/* A channel and the next. This also undoes the growth that both turns give. */
INLINE void turn_filters(float *taps, int64_t tap_pitch, float slope)
{
    float shrinkage = 1 / (1 + slope * slope);
    UNROLLED_FOR (tap, 9) {
        float *even = taps + tap * tap_pitch;
        f32v a = load(even) * shrinkage, b = load(even + PANEL) * shrinkage;
        store(even, fmadd(b, splat(slope), a));
        store(even + PANEL, fmadd(a, splat(-slope), b));
    }
}

INLINE void transform_kernels(float *to, int64_t point_pitch, const float *from, int64_t tap_pitch)
{
    f32v across[3][REACH];
    UNROLLED_FOR (row, 3) {
        f32v taps[3];
        UNROLLED_FOR (i, 3)
            taps[i] = load(from + (3 * row + i) * tap_pitch);
        transform_taps(across[row], taps);
    }
    UNROLLED_FOR (column, REACH) {
        f32v points[REACH];
        transform_taps(points, (f32v[]){across[0][column], across[1][column], across[2][column]});
        UNROLLED_FOR (row, REACH)
            store(to + (row * REACH + column) * point_pitch, points[row]);
    }
}

static bool transform_filters(float *to, int64_t point_pitch, const ht_filter_taps *from)
{
    int64_t channels = from->channels, tap_pitch = from->tap_pitch;
    for (int64_t first = 0; first < from->filters; first += LANES)
        if (!filters_suit(from->values + first, tap_pitch, channels))
            return false;
    for (int64_t channel = 0; channel < channels; channel++)
        for (int64_t at = channel * PANEL; at < channel * PANEL + from->filters; at += LANES) {
            if (channel % 2 == 0 && channel + 1 < channels)
                turn_filters(from->values + at, tap_pitch, from->slopes[channel]);
            transform_kernels(to + at, point_pitch, from->values + at, tap_pitch);
        }
    return true;
}

/* Each pixel's sum of squares, which are gathered as vectors and then added up many at a time. */
typedef struct {
    f32v pending[REACH][LANES];
    float of[REACH][MOST_PIXELS];
} energies;

static void add_up_energies(energies *e, int64_t first)
{
    for (int row = 0; row < REACH; row++) {
        store(e->of[row] + first, sum_each(e->pending[row]));
        store(e->of[row] + first + LANES, splat(0));
    }
}

INLINE f32v load_channels(const char *pixel, int64_t first, int64_t count, ht_dtype dtype)
{
    if (count >= LANES)
        return load_wide(pixel + first * ht_element_bytes(dtype), dtype);
    f32v values;
    decoder type = make_decoder(dtype);
    decode_span(&values, pixel, first, &type, VECTOR_SPAN(count));
    return values;
}

/* For a tile whose squares all vanished. */
static bool has_normal_value(const ht_tile_window *window, int64_t tile)
{
    const ht_pixels *x = &window->pixels;
    int64_t first = ht_max(tile * HT_TILE_SIDE, window->across.first) - window->across.first;
    int64_t end = ht_min(tile * HT_TILE_SIDE + REACH, window->across.end) - window->across.first;
    u32v bits = {0};
    for (int64_t row = 0; row < window->down.end - window->down.first; row++)
        for (int64_t pixel = first; pixel < end; pixel++) {
            const char *from = x->data + row * x->line_stride + pixel * x->pixel_stride;
            for (int64_t channel = 0; channel < window->channels; channel += LANES)
                bits |= (u32v)(load_channels(from, channel, window->channels - channel, x->dtype) *
                               load(window->gains + channel));
        }
    return any(less_int(splat_int(0), (i32v)bits & INFINITY_BITS));
}

/* A tile of zeros and subnormals is safe once it is flushed. */
static void flush_tile(float *points, int64_t point_pitch, int64_t channels)
{
    for (int64_t point = 0; point < HT_TILE_POINTS; point++)
        for (int64_t channel = 0; channel < channels; channel += LANES)
            store(points + point * point_pitch + channel, splat(0));
}

static void guard_tiles(float *points, int64_t point_pitch, bool *unsafe, const energies *e,
                        const ht_tile_window *window)
{
    float quietest[MOST_PIXELS] = {0}, columns[MOST_PIXELS] = {0};
    float most_ratio = 4 * window->most_contrast; /* a tile has the area of 4 patches */
    int64_t pixels = window->tiles * HT_TILE_SIDE + 2;
    for (int64_t at = 0; at < pixels; at += LANES) {
        f32v threes[REACH], total = splat(0), least = splat(INFINITY);
        UNROLLED_FOR (row, REACH) {
            const float *line = e->of[row] + at;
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
            safe &= quietest[tile * HT_TILE_SIDE + i] * most_ratio >= total;
        bool is_silent = total == 0 && !has_normal_value(window, tile);
        if (is_silent)
            flush_tile(points + tile * window->pitch, point_pitch, window->pitch);
        unsafe[tile] = !safe && !is_silent;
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

INLINE float *halfway_at(const ht_tile_window *window, int64_t pixel, int row)
{
    return window->halfway + ((pixel * REACH) % HT_HALFWAY_PIXELS + row) * window->pitch;
}

INLINE void transform_down(float *to, f32v squares[REACH], const char *const from[REACH],
                           const ht_tile_window *window, int64_t channel, int64_t count,
                           ht_dtype dtype)
{
    f32v slopes = load(window->slopes + channel), gains = load(window->gains + channel);
    f32v line[REACH], points[REACH];
    UNROLLED_FOR (row, REACH) {
        line[row] = load_channels(from[row], channel, count, dtype) * gains;
        squares[row] = fmadd(line[row], line[row], squares[row]);
        line[row] = fmadd(permute(line[row], lane_numbers() ^ 1), slopes, line[row]);
    }
    transform_pixels(points, line);
    UNROLLED_FOR (row, REACH)
        store(to + row * window->pitch + channel, points[row]);
}

/* Downwards first, which neighbouring tiles share. */
INLINE void transform_column(const ht_tile_window *window, int64_t pixel, energies *e,
                             ht_dtype dtype)
{
    bool is_inside = pixel >= window->across.first && pixel < window->across.end;
    const char *from[REACH];
    f32v squares[REACH];
    UNROLLED_FOR (row, REACH) {
        from[row] = is_inside && row >= window->down.first && row < window->down.end
                        ? window->pixels.data +
                              (row - window->down.first) * window->pixels.line_stride +
                              (pixel - window->across.first) * window->pixels.pixel_stride
                        : (const char *)window->zeros;
        squares[row] = splat(0);
    }
    float *to = halfway_at(window, pixel, 0);
    int64_t channel = 0;
    for (; channel + LANES <= window->channels; channel += LANES)
        transform_down(to, squares, from, window, channel, LANES, dtype);
    if (channel < window->channels)
        transform_down(to, squares, from, window, channel, window->channels % LANES, dtype);
    UNROLLED_FOR (row, REACH)
        e->pending[row][(uint64_t)pixel % LANES] = squares[row];
}

static void transform_rows(float *to, int64_t point_pitch, const ht_tile_window *window,
                           int64_t first)
{
    int64_t channels = window->pitch;
    const float *from[REACH];
    UNROLLED_FOR (i, REACH)
        from[i] = halfway_at(window, first + i, 0);
    for (int64_t row = 0; row < REACH; row++, to += REACH * point_pitch)
        for (int64_t channel = 0; channel < channels; channel += LANES) {
            f32v line[REACH], points[REACH];
            UNROLLED_FOR (i, REACH)
                line[i] = load(from[i] + row * channels + channel);
            transform_pixels(points, line);
            UNROLLED_FOR (i, REACH)
                store(to + i * point_pitch + channel, points[i]);
        }
}

static void transform_tiles(float *to, int64_t point_pitch, bool *unsafe,
                            const ht_tile_window *given)
{
    const ht_tile_window window = *given;
    energies e;
    memset(e.pending, 0, sizeof e.pending);
    for (int64_t pixel = 0, last = window.tiles * HT_TILE_SIDE + 1; pixel <= last; pixel++) {
        if (window.pixels.dtype == HT_F16)
            transform_column(&window, pixel, &e, HT_F16);
        else if (window.pixels.dtype == HT_BF16)
            transform_column(&window, pixel, &e, HT_BF16);
        else
            transform_column(&window, pixel, &e, HT_F32);
        if (pixel % LANES == LANES - 1 || pixel == last)
            add_up_energies(&e, pixel / LANES * LANES);
        int64_t first = pixel + 1 - REACH;
        if (first >= 0 && first % HT_TILE_SIDE == 0)
            transform_rows(to + first / HT_TILE_SIDE * window.pitch, point_pitch, given, first);
    }
    guard_tiles(to, point_pitch, unsafe, &e, given);
}

static void multiply_points(const ht_point_product *p)
{
    const ht_engine *engine = &HT_HERE(ht_f32_engine);
    ht_piece run = {.group_end = 1};
    ht_tiles tiles = {p->tiles, p->columns, .x_stride = 4 * p->tile_pitch, .pieces = &run,
                      .piece_count = 1};
    ht_memory_runs steps = {0, p->prefetches ? p->run : 0, 4 * ht_round_up(p->columns, LANES),
                            4 * PANEL};
    ht_prefetcher ahead = ht_start_prefetcher(
        steps, ht_ceil_div(p->tiles * ht_prefetch_chances(engine, p->columns, p->run), HT_TALL_MR));
    for (int64_t point = 0; point < p->count; point++)
        for (int64_t first = 0; first < p->channels; first += p->run) {
            const float *filters = p->filters + point * p->filter_pitch + first * PANEL;
            int64_t to_next =
                first + p->run < p->channels ? p->run * PANEL : p->filter_pitch - first * PANEL;
            run.steps = (int16_t)ht_min(p->channels - first, p->run);
            tiles.x = (const char *)(p->points + point * p->point_pitch + first);
            tiles.w.words = (const uint32_t *)filters;
            tiles.sums = p->products + point * p->product_pitch;
            tiles.accumulates = p->accumulate || first > 0;
            tiles.w_ahead = ahead;
            tiles.w_ahead.at = tiles.w_ahead.left.start = (uintptr_t)filters + 4 * (size_t)to_next;
            engine->multiply(&tiles);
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

INLINE void restore_tile(const ht_pixel_epilogue *out, pixel_place at, int64_t rows,
                         const float *from, int64_t point_pitch, span extent)
{
    f32v down[REACH][HT_TILE_SIDE], points[REACH], results[HT_TILE_SIDE],
        pixels[HT_TILE_SIDE][SPAN_VECTORS];
    UNROLLED_FOR (column, REACH) {
        UNROLLED_FOR (row, REACH)
            points[row] = load(from + column * point_pitch + row * (REACH * point_pitch));
        restore_points(down[column], points);
    }
    UNROLLED_FOR (row, HT_TILE_SIDE) {
        UNROLLED_FOR (column, REACH)
            points[column] = down[column][row];
        restore_points(results, points);
        UNROLLED_FOR (column, HT_TILE_SIDE)
            pixels[column][0] = results[column];
        at.line = row;
        if (row < rows)
            write_pixels(out, at, pixels, HT_TILE_SIDE, extent);
    }
}

/* Apart from the loops, in which gcc would keep a pointer for each point. */
static __attribute__((noinline)) void restore_vector(const ht_pixel_epilogue *given,
                                                     const pixel_place *at, int64_t rows,
                                                     int64_t filters, const float *from,
                                                     int64_t point_pitch)
{
    const ht_pixel_epilogue out = *given;
    if (filters >= LANES)
        restore_tile(&out, *at, rows, from, point_pitch, VECTOR_SPAN(LANES));
    else
        restore_tile(&out, *at, rows, from, point_pitch, VECTOR_SPAN(filters));
}

static void restore_tiles(const ht_pixel_epilogue *out, int64_t filters, const float *from,
                          int64_t point_pitch, const ht_tile_window *window)
{
    for (int64_t pixel = 0; pixel < window->columns; pixel += HT_TILE_SIDE, from += PANEL)
        for (pixel_place at = {0, pixel, window->columns - pixel, 0}; at.filter < filters;
             at.filter += LANES)
            restore_vector(out, &at, window->rows, filters - at.filter, from + at.filter,
                           point_pitch);
}

const ht_winograd_kernels HT_HERE(ht_winograd_kernels) = {.transform_filters = transform_filters,
                                                          .transform_tiles = transform_tiles,
                                                          .multiply_points = multiply_points,
                                                          .restore_tiles = restore_tiles};
