#include "kernels/depthwise.h"

#include "kernels/vector/span.h"

enum {
    PANEL = SPAN_ELEMENTS,
    PIXELS = 4,
    VECTORS = SPAN_VECTORS / 2
};

/* Past the end of the line, it repeats the last result. */
INLINE void convolve_strip(const ht_depthwise_line *line, int64_t first, int64_t filter)
{
    int64_t pixels[PIXELS], offsets[PIXELS];
    UNROLLED_FOR (p, PIXELS) {
        pixels[p] = ht_min(first + p, line->count - 1);
        offsets[p] = pixels[p] * line->pixel_pitch + filter;
    }
    f32v sums[PIXELS][VECTORS] = {0};
    const float *w = line->w + filter / PANEL * line->panel_pitch + filter % PANEL;
    for (int64_t step = 0; step < line->steps; step++, w += PANEL) {
        const float *x = line->taps[step];
        UNROLLED_FOR (i, VECTORS)
            UNROLLED_FOR (p, PIXELS)
                sums[p][i] =
                    fmadd(load(x + offsets[p] + i * LANES), load(w + i * LANES), sums[p][i]);
    }
    UNROLLED_FOR (p, PIXELS)
        UNROLLED_FOR (i, VECTORS)
            store(line->sums + pixels[p] * line->sums_pitch + filter + i * LANES, sums[p][i]);
}

static void convolve(const ht_depthwise_line *given)
{
    ht_depthwise_line line = *given;
    for (int64_t filter = 0; filter < line.filters; filter += VECTORS * LANES)
        for (int64_t first = 0; first < line.count; first += PIXELS)
            convolve_strip(&line, first, filter);
}

/* Each store's excess is overwritten by the next. */
static void spread(float *to, int64_t pitch, const float *from, int64_t pixels,
                   const ht_narrow_groups *given)
{
    ht_narrow_groups groups = *given;
    for (int64_t pixel = 0; pixel < pixels; pixel++, from += groups.count * groups.channels)
        for (int64_t channel = 0; channel < groups.channels; channel++, to += pitch) {
            store(to, splat(from[channel]));
            for (int64_t group = 1; group < groups.count; group++)
                store(to + group * groups.filters - groups.lost,
                      splat(from[group * groups.channels + channel]));
        }
}

const ht_depthwise_kernels HT_HERE(ht_depthwise_kernels) = {.convolve = convolve, .spread = spread};
