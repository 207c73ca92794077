#include "kernels/depthwise.h"

#include "kernels/vector/weights.h"

enum {
    PANEL = SPAN_ELEMENTS,
    PIXELS = 4,
    VECTORS = SPAN_VECTORS / 2,
    HALF_PANEL = VECTORS * LANES
};

/* Results along an axis that all meet the image with the same taps. */
typedef struct {
    int64_t first, end, first_tap, end_tap;
} stretch;

static stretch stretch_from(const ht_conv_axis *axis, int64_t first)
{
    int64_t start = first * axis->stride - axis->before;
    stretch s = {first, first + 1, ht_places_before(0, start, axis->dilation, axis->taps),
                 ht_places_before(axis->size, start, axis->dilation, axis->taps)};
    if (s.end_tap - s.first_tap == axis->taps)
        s.end = ht_places_before(axis->size, ht_pixels_under(axis, 1) - 1 - axis->before,
                                 axis->stride, axis->outputs);
    return s;
}

typedef struct {
    const ht_depthwise_window *window;
    stretch down, across;
    int64_t steps;
    fp8_table table;
} rectangle;

typedef struct {
    const char *x[PIXELS];
    float *sums[PIXELS];
} strip;

INLINE void convolve_strip(const rectangle *r, const strip *at, int64_t filter, int64_t count,
                           ht_dtype dtype)
{
    const ht_depthwise_window *window = r->window;
    const char *w = window->w + (uint64_t)filter / PANEL * (uint64_t)window->panel_bytes +
                    (uint64_t)filter % PANEL * sizeof(float);
    f32v sums[PIXELS][VECTORS];
    const char *x[PIXELS];
    UNROLLED_FOR (p, PIXELS) {
        x[p] = at->x[p] + filter * ht_element_bytes(dtype);
        UNROLLED_FOR (i, VECTORS)
            sums[p][i] = splat(0);
    }
    for (const ht_depthwise_step *step = window->steps; step < window->steps + r->steps; step++)
        UNROLLED_FOR (p, PIXELS) {
            f32v values[VECTORS];
            decode_weights(values, VECTORS, x[p] + step->x, count, dtype, &r->table);
            UNROLLED_FOR (i, VECTORS)
                sums[p][i] = fmadd(values[i], load(w + step->w + i * VECTOR_BYTES), sums[p][i]);
        }
    if (ht_is_fp8(dtype)) {
        UNROLLED_FOR (p, PIXELS)
            UNROLLED_FOR (i, VECTORS)
                sums[p][i] = sums[p][i] * fp8_shortfall(dtype) * window->scale;
    }
    UNROLLED_FOR (p, PIXELS)
        UNROLLED_FOR (i, VECTORS)
            store(at->sums[p] + filter + i * LANES, sums[p][i]);
}

/* Past its end, a strip repeats the last result. */
INLINE void convolve_rectangle(const void *state, ht_dtype dtype)
{
    const rectangle *r = state;
    const ht_depthwise_window *window = r->window;
    const ht_conv_axis *down = &window->down, *across = &window->across;
    int64_t top = r->down.first_tap * down->dilation - down->before;
    int64_t left = r->across.first_tap * across->dilation - across->before;
    int64_t line_stride = r->steps ? window->line_stride : 0;
    int64_t pixel_stride = r->steps ? window->pixel_stride : 0;
    int64_t row = r->down.first, column = r->across.first, filters = window->filters;
    while (row < r->down.end) {
        strip at;
        UNROLLED_FOR (p, PIXELS) {
            if (p > 0 && row == r->down.end) {
                at.x[p] = at.x[0];
                at.sums[p] = at.sums[0];
                continue;
            }
            at.x[p] = window->x + (row * down->stride + top) * line_stride +
                      (column * across->stride + left) * pixel_stride;
            at.sums[p] = window->sums + (row * across->outputs + column) * window->pitch;
            if (++column == r->across.end) {
                column = r->across.first;
                row++;
            }
        }
        int64_t filter = 0;
        for (; filter + HALF_PANEL <= filters; filter += HALF_PANEL)
            convolve_strip(r, &at, filter, HALF_PANEL, dtype);
        if (filter < filters)
            convolve_strip(r, &at, filter, filters - filter, dtype);
    }
}

/* Offsets in x are from the first tap that meets the image. */
static void list_steps(rectangle *r)
{
    const ht_depthwise_window *window = r->window;
    r->steps = 0;
    for (int64_t i = r->down.first_tap; i < r->down.end_tap; i++)
        for (int64_t j = r->across.first_tap; j < r->across.end_tap; j++)
            for (int64_t plane = 0; plane < window->planes; plane++)
                window->steps[r->steps++] = (ht_depthwise_step){
                    (i - r->down.first_tap) * window->down.dilation * window->line_stride +
                        (j - r->across.first_tap) * window->across.dilation * window->pixel_stride +
                        plane * window->plane_stride,
                    ((i * window->across.taps + j) * window->planes + plane) * PANEL * 4};
}

static void convolve(const ht_depthwise_window *window)
{
    rectangle r;
    r.window = window;
    fill_fp8_table(&r.table, window->dtype);
    for (int64_t row = 0; row < window->down.outputs; row = r.down.end) {
        r.down = stretch_from(&window->down, row);
        for (int64_t column = 0; column < window->across.outputs; column = r.across.end) {
            r.across = stretch_from(&window->across, column);
            list_steps(&r);
            with_constant_type(convolve_rectangle, &r, window->dtype);
        }
    }
}

/* Each store's excess is overwritten by the next. */
static void spread(float *to, int64_t pitch, const float *from, int64_t pixels,
                   const ht_narrow_groups *given)
{
    ht_narrow_groups groups = *given;
    for (int64_t pixel = 0; pixel < pixels; pixel++, from += groups.count * groups.channels)
        for (int64_t channel = 0; channel < groups.channels; channel++, to += pitch) {
            store_bytes(to, (u32v)splat(from[channel]), VECTOR_BYTES / 2);
            for (int64_t group = 1; group < groups.count; group++)
                store_bytes(to + group * groups.filters - groups.lost,
                            (u32v)splat(from[group * groups.channels + channel]), VECTOR_BYTES / 2);
        }
}

const ht_depthwise_kernels HT_HERE(ht_depthwise_kernels) = {.convolve = convolve, .spread = spread};
