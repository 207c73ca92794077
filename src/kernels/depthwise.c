#include "kernels/depthwise.h"

#include "kernels/vector/weights.h"

enum {
    PANEL = SPAN_ELEMENTS,
    PIXELS = 4,
    SLIDING_TAPS = 3,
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
    int64_t steps, origin, line_step, pixel_step; /* the last three in bytes of x */
    fp8_table table;
} rectangle;

typedef struct {
    const char *x[PIXELS];
    float *sums[PIXELS];
} strip;

typedef f32v strip_sums[PIXELS][VECTORS];

INLINE void add_any_taps(strip_sums sums, const rectangle *r, const strip *at, const char *w,
                         int64_t offset, int64_t count, ht_dtype dtype)
{
    const ht_depthwise_step *step = r->window->steps;
    for (const ht_depthwise_step *end = step + r->steps; step < end; step++)
        UNROLLED_FOR (p, PIXELS) {
            f32v values[VECTORS];
            decode_weights(values, VECTORS, at->x[p] + offset + step->x, count, dtype, &r->table);
            UNROLLED_FOR (i, VECTORS)
                sums[p][i] = fmadd(values[i], load(w + step->w + i * VECTOR_BYTES), sums[p][i]);
        }
}

/* Neighbours share pixels, so each is decoded once for all the results that meet it. The sums are
 * taken in the same order as above. */
INLINE void add_sliding_taps(strip_sums sums, const rectangle *r, const char *x, const char *w,
                             int64_t count, int stride, ht_dtype dtype)
{
    const ht_depthwise_step *step = r->window->steps;
    int64_t pixel_stride = r->window->pixel_stride, tap_bytes = r->window->planes * PANEL * 4;
    for (const ht_depthwise_step *end = step + r->steps; step < end; step += SLIDING_TAPS) {
        const char *pixel = x + step->x;
        UNROLLED_FOR (j, (PIXELS - 1) * stride + SLIDING_TAPS) {
            f32v values[VECTORS];
            decode_weights(values, VECTORS, pixel + j * pixel_stride, count, dtype, &r->table);
            UNROLLED_FOR (p, PIXELS) {
                int tap = j - p * stride;
                if (tap < 0 || tap >= SLIDING_TAPS)
                    continue;
                UNROLLED_FOR (i, VECTORS)
                    sums[p][i] =
                        fmadd(values[i], load(w + step->w + tap * tap_bytes + i * VECTOR_BYTES),
                              sums[p][i]);
            }
        }
    }
}

/* `slide` is the stride of a strip that can slide, and else 0. */
INLINE void convolve_strip(const rectangle *r, const strip *at, int64_t filter, int64_t count,
                           int slide, ht_dtype dtype)
{
    const ht_depthwise_window *window = r->window;
    const char *w = window->w + (uint64_t)filter / PANEL * (uint64_t)window->panel_bytes +
                    (uint64_t)filter % PANEL * sizeof(float);
    int64_t offset = filter * ht_element_bytes(dtype);
    strip_sums sums;
    UNROLLED_FOR (p, PIXELS)
        UNROLLED_FOR (i, VECTORS)
            sums[p][i] = splat(0);
    if (slide)
        add_sliding_taps(sums, r, at->x[0] + offset, w, count, slide, dtype);
    else
        add_any_taps(sums, r, at, w, offset, count, dtype);
    UNROLLED_FOR (p, PIXELS)
        UNROLLED_FOR (i, VECTORS)
            store(at->sums[p] + filter + i * LANES,
                  ht_is_fp8(dtype) ? sums[p][i] * fp8_shortfall(dtype) * window->scale
                                   : sums[p][i]);
}

INLINE const char *first_pixel(const rectangle *r, int64_t row, int64_t column)
{
    return r->window->x + (r->origin + (row - r->down.first) * r->line_step +
                           (column - r->across.first) * r->pixel_step);
}

INLINE float *sums_at(const ht_depthwise_window *window, int64_t row, int64_t column)
{
    return window->sums + (row * window->across.outputs + column) * window->pitch;
}

/* The last strip of a line overlaps the one before. */
INLINE void slide_over(const rectangle *r, int stride, ht_dtype dtype)
{
    int64_t filters = r->window->filters;
    for (int64_t row = r->down.first; row < r->down.end; row++)
        for (int64_t next = r->across.first; next < r->across.end; next += PIXELS) {
            int64_t column = ht_min(next, r->across.end - PIXELS), filter = 0;
            strip at;
            UNROLLED_FOR (p, PIXELS) {
                at.x[p] = first_pixel(r, row, column + p);
                at.sums[p] = sums_at(r->window, row, column + p);
            }
            for (; filter + HALF_PANEL <= filters; filter += HALF_PANEL)
                convolve_strip(r, &at, filter, HALF_PANEL, stride, dtype);
            if (!ht_is_fp8(dtype) && filters - filter == LANES)
                convolve_strip(r, &at, filter, LANES, stride, dtype);
            else if (filter < filters)
                convolve_strip(r, &at, filter, filters - filter, 0, dtype);
        }
}

/* Strips run on from line to line, and repeat a result past the end. */
INLINE void step_over(const rectangle *r, ht_dtype dtype)
{
    int64_t row = r->down.first, column = r->across.first, filters = r->window->filters;
    while (row < r->down.end) {
        strip at;
        UNROLLED_FOR (p, PIXELS) {
            bool past = p > 0 && row == r->down.end;
            at.x[p] = past ? at.x[0] : first_pixel(r, row, column);
            at.sums[p] = past ? at.sums[0] : sums_at(r->window, row, column);
            if (!past && ++column == r->across.end) {
                column = r->across.first;
                row++;
            }
        }
        int64_t filter = 0;
        for (; filter + HALF_PANEL <= filters; filter += HALF_PANEL)
            convolve_strip(r, &at, filter, HALF_PANEL, 0, dtype);
        if (filter < filters)
            convolve_strip(r, &at, filter, filters - filter, 0, dtype);
    }
}

INLINE void convolve_rectangle(const void *state, ht_dtype dtype)
{
    const rectangle *r = state;
    const ht_conv_axis *across = &r->window->across;
    bool slides = r->across.end_tap - r->across.first_tap == SLIDING_TAPS &&
                  across->dilation == 1 && r->across.end - r->across.first >= PIXELS;
    if (slides && across->stride == 1)
        slide_over(r, 1, dtype);
    else if (slides && across->stride == 2)
        slide_over(r, 2, dtype);
    else
        step_over(r, dtype);
}

/* Offsets in x are from the first tap that meets the image. */
static void list_steps(rectangle *r)
{
    const ht_depthwise_window *window = r->window;
    r->steps = 0;
    for (int64_t i = r->down.first_tap; i < r->down.end_tap; i++)
        for (int64_t plane = 0; plane < window->planes; plane++)
            for (int64_t j = r->across.first_tap; j < r->across.end_tap; j++)
                window->steps[r->steps++] = (ht_depthwise_step){
                    (i - r->down.first_tap) * window->down.dilation * window->line_stride +
                        (j - r->across.first_tap) * window->across.dilation * window->pixel_stride +
                        plane * window->plane_stride,
                    ((i * window->across.taps + j) * window->planes + plane) * PANEL * 4};
}

static void place_rectangle(rectangle *r)
{
    const ht_conv_axis *down = &r->window->down, *across = &r->window->across;
    int64_t line = r->steps ? r->window->line_stride : 0,
            pixel = r->steps ? r->window->pixel_stride : 0;
    int64_t top = r->down.first * down->stride + r->down.first_tap * down->dilation - down->before;
    int64_t left =
        r->across.first * across->stride + r->across.first_tap * across->dilation - across->before;
    r->origin = top * line + left * pixel;
    r->line_step = r->down.end - r->down.first > 1 ? down->stride * line : 0;
    r->pixel_step = r->across.end - r->across.first > 1 ? across->stride * pixel : 0;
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
            place_rectangle(&r);
            with_constant_type(convolve_rectangle, &r, window->dtype);
        }
    }
}

/* Each store's excess is overwritten by the next. */
static void spread(float *planes, int64_t pixel_pitch, int64_t pitch, const float *from,
                   int64_t pixels, const ht_narrow_groups *given)
{
    ht_narrow_groups groups = *given;
    for (int64_t pixel = 0; pixel < pixels; pixel++, from += groups.count * groups.channels)
        for (int64_t channel = 0; channel < groups.channels; channel++) {
            float *to = planes + pixel * pixel_pitch + channel * pitch;
            store_bytes(to, (u32v)splat(from[channel]), VECTOR_BYTES / 2);
            for (int64_t group = 1; group < groups.count; group++)
                store_bytes(to + group * groups.filters - groups.lost,
                            (u32v)splat(from[group * groups.channels + channel]), VECTOR_BYTES / 2);
        }
}

const ht_depthwise_kernels HT_HERE(ht_depthwise_kernels) = {.convolve = convolve, .spread = spread};
