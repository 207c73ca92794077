/* A tile is a vector of results from each of some lines. A branch skips each line that is padding,
 * and a mask clears each column that is. */
#include "kernels/depthwise_lines.h"

#include "kernels/vector/pixels.h"

enum {
    PANEL = SPAN_ELEMENTS,
    LINES = HT_SLIDING_LINES
};

typedef struct {
    const ht_line_window *window;
    uintptr_t patch; /* the first result's first pixel, which may be padding */
    uint64_t inside; /* a bit for each line from that one's on, unless it is padding */
    const float *w;
    ht_outlet out; /* whose pixels are the lines */
    int64_t lines;
} tile_row;

INLINE f32v load_pixels(uintptr_t address, u32v mask, ht_dtype dtype, int stride)
{
    const char *from = (const char *)address; /* NOLINT(performance-no-int-to-ptr) */
    if (stride == 1)
        return (f32v)((u32v)load_wide(from, dtype) & mask);
    if (dtype == HT_F32)
        return (f32v)((u32v)even_lanes(load(from), load(from + VECTOR_BYTES)) & mask);
    u32v high = (u32v)load(from - 2) & (mask & 0xFFFF0000);
    return dtype == HT_BF16 ? (f32v)high : widen_f16(narrow_high_halves((u32v[]){high, high}));
}

/* Result i and tap t meet the run's line i + t. */
INLINE void add_run(f32v sums[LINES][2], const tile_row *row, const ht_tap_run *run, uintptr_t x,
                    u32v mask, int taps, ht_dtype dtype, int stride)
{
    f32v weights[HT_MOST_SLIDING_TAPS];
    UNROLLED_FOR (tap, taps)
        weights[tap] = splat(row->w[(run->tap + tap * row->window->tap_step) * PANEL]);
    uintptr_t step = (uintptr_t)row->window->x.line_stride;
    uint64_t inside = row->inside >> run->row;
    x += (uintptr_t)run->row * step + (uintptr_t)(run->column * ht_element_bytes(dtype));
    UNROLLED_FOR (line, LINES + taps - 1) {
        if (__builtin_expect(inside >> line * stride & 1, true)) {
            f32v values = load_pixels(x, mask, dtype, stride);
            UNROLLED_FOR (tap, taps)
                if (tap <= line && line - tap < LINES)
                    sums[line - tap][0] = fmadd(values, weights[tap], sums[line - tap][0]);
        }
        x += stride * step;
    }
}

INLINE void convolve_tile(const tile_row *row, int64_t column, ht_dtype dtype, int stride)
{
    const ht_line_window *window = row->window;
    f32v sums[LINES][2];
    UNROLLED_FOR (line, LINES)
        sums[line][0] = splat(0);
    uintptr_t x = row->patch + (uintptr_t)(column * stride * ht_element_bytes(dtype));
    /* With the sign flipped, one comparison finds what lies beyond either end. */
    u32v places = (u32v)lane_numbers() * stride +
                  ((uint32_t)ht_first_pixel(&window->across, column) ^ SIGN_BIT);
    i32v end = (i32v)splat_bits((uint32_t)window->across.size ^ SIGN_BIT);
    for (const ht_tap_run *run = window->runs; run < window->runs + window->run_count; run++) {
        u32v mask = (u32v)((i32v)(places + (uint32_t)run->column) < end);
        switch (run->taps) {
        case 1: add_run(sums, row, run, x, mask, 1, dtype, stride); break;
        case 2: add_run(sums, row, run, x, mask, 2, dtype, stride); break;
        case 3: add_run(sums, row, run, x, mask, 3, dtype, stride); break;
        case 4: add_run(sums, row, run, x, mask, 4, dtype, stride); break;
        default: add_run(sums, row, run, x, mask, HT_MOST_SLIDING_TAPS, dtype, stride);
        }
    }
    outlet_place at = {column, 0, row->lines, 0};
    int64_t left = window->across.outputs - column;
    if (left >= LANES)
        write_pixels(&row->out, at, sums, LINES, VECTOR_SPAN(LANES));
    else
        write_pixels(&row->out, at, sums, LINES, VECTOR_SPAN(left));
}

INLINE void convolve_row_as(ht_dtype dtype, int stride, const tile_row *row)
{
    for (int64_t column = 0; column < row->window->across.outputs; column += LANES)
        convolve_tile(row, column, dtype, stride);
}

APART void convolve_row(const tile_row *row)
{
    if (row->window->across.stride == 1)
        WITH_WIDE_TYPE(row->window->x.dtype, convolve_row_as, 1, row)
    else
        WITH_WIDE_TYPE(row->window->x.dtype, convolve_row_as, 2, row)
}

static void convolve(const ht_line_window *window)
{
    const ht_outlet *out = &window->out.at;
    const ht_pixels *x = &window->x;
    float bias[LANES];
    tile_row row = {
        window, .out = {NULL, out->dtype, out->pixel_stride, out->line_stride, bias, out->floor}};
    for (int64_t channel = 0; channel < window->channels; channel++) {
        store(bias, splat(out->bias[channel]));
        row.w = window->w + channel;
        for (int64_t line = 0; line < window->down.outputs; line += LINES) {
            int64_t top = ht_first_pixel(&window->down, line);
            ht_range inside = ht_places_within(&window->down, top, 1, 63);
            row.inside = ((uint64_t)1 << inside.end) - ((uint64_t)1 << inside.first);
            row.patch = (uintptr_t)x->data +
                        (uintptr_t)(channel * window->channel_stride + top * x->line_stride -
                                    window->across.before * x->pixel_stride);
            row.out.data =
                out->data + channel * window->out.filter_stride + line * out->line_stride;
            row.lines = window->down.outputs - line;
            convolve_row(&row);
        }
    }
}

const ht_depthwise_lines_kernels HT_HERE(ht_depthwise_lines_kernels) = {.convolve = convolve};
