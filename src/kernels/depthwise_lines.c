/* A tile is a vector of results from each of some lines. Lines of padding are read from one of
 * zeros, and a mask clears each column that is padding. */
#include "kernels/depthwise_lines.h"

#include "kernels/vector/pixels.h"

enum {
    LINES = HT_SLIDING_LINES
};

typedef struct {
    const ht_line_window *window;
    const char *under[2 * LINES + HT_MOST_LINE_REACH]; /* the lines that the results meet */
    const float *w;
    ht_outlet out; /* whose pixels are the lines */
    int64_t lines;
    int64_t phase, phase_step; /* the channel in the first lane */
} tile_row;

INLINE f32v load_pixels(const char *from, u32v mask, ht_dtype dtype, int stride)
{
    if (stride == 1)
        return (f32v)((u32v)load_wide(from, dtype) & mask);
    if (dtype == HT_F32)
        return (f32v)((u32v)even_lanes(load(from), load(from + VECTOR_BYTES)) & mask);
    u32v high = (u32v)load(from - 2) & (mask & 0xFFFF0000);
    return dtype == HT_BF16 ? (f32v)high : widen_f16(narrow_high_halves((u32v[]){high, high}));
}

/* Result i and row r meet the run's line i + r. */
INLINE void add_run(f32v sums[LINES][2], const tile_row *row, ht_row_run run, int64_t first,
                    ht_dtype dtype, int stride)
{
    const ht_line_window *window = row->window;
    const ht_conv_axis *across = &window->across;
    const char *const *under = row->under + run.first * window->down.dilation;
    int64_t row_pitch = across->taps * window->w_pitch, step = window->row_step * row_pitch;
    const float *w = row->w + run.first * row_pitch + row->phase;
    /* With the sign flipped, one comparison finds what lies beyond either end. */
    u32v places = (u32v)lane_numbers() * stride + SIGN_BIT;
    i32v end = (i32v)splat_bits((uint32_t)across->size ^ SIGN_BIT);
    for (int64_t left = across->taps; left > 0;
         left--, first += across->dilation, w += window->w_pitch) {
        u32v mask = (u32v)((i32v)(places + (uint32_t)first) < end);
        f32v weights[HT_MOST_SLIDING_ROWS];
        UNROLLED_FOR (i, run.rows)
            weights[i] =
                stride == 1 && window->period > 1 ? load(w + i * step) : splat(w[i * step]);
        UNROLLED_FOR (line, LINES + run.rows - 1) {
            f32v values = load_pixels(under[line * stride] + first * ht_element_bytes(dtype), mask,
                                      dtype, stride);
            UNROLLED_FOR (i, run.rows)
                if (i <= line && line - i < LINES)
                    sums[line - i][0] = fmadd(values, weights[i], sums[line - i][0]);
        }
    }
}

INLINE void convolve_tile(const tile_row *row, int64_t column, ht_dtype dtype, int stride)
{
    const ht_line_window *window = row->window;
    f32v sums[LINES][2];
    UNROLLED_FOR (line, LINES)
        sums[line][0] = splat(0);
    int64_t first = column * stride - window->across.before;
    for (const ht_row_run *run = window->runs; run < window->runs + window->run_count; run++)
        switch (run->rows) {
        case 1: add_run(sums, row, (ht_row_run){run->first, 1}, first, dtype, stride); break;
        case 2: add_run(sums, row, (ht_row_run){run->first, 2}, first, dtype, stride); break;
        case 3: add_run(sums, row, (ht_row_run){run->first, 3}, first, dtype, stride); break;
        case 4: add_run(sums, row, (ht_row_run){run->first, 4}, first, dtype, stride); break;
        default: add_run(sums, row, (ht_row_run){run->first, 5}, first, dtype, stride);
        }
    ht_outlet out = row->out;
    out.bias += row->phase;
    outlet_place at = {column, 0, row->lines, 0};
    int64_t left = window->across.outputs - column;
    if (left >= LANES)
        write_pixels(&out, at, sums, LINES, VECTOR_SPAN(LANES));
    else
        write_pixels(&out, at, sums, LINES, VECTOR_SPAN(left));
}

INLINE void convolve_row_as(ht_dtype dtype, int stride, tile_row *row)
{
    const ht_line_window *window = row->window;
    row->phase = 0;
    for (int64_t column = 0; column < window->across.outputs; column += LANES) {
        convolve_tile(row, column, dtype, stride);
        row->phase += row->phase_step;
        row->phase -= row->phase < window->period ? 0 : window->period;
    }
}

APART void convolve_row(tile_row *row)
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
    int64_t reach = ht_pixels_under(&window->down, LINES);
    tile_row row;
    row.window = window;
    row.out = (ht_outlet){NULL,
                          out->dtype,
                          out->pixel_stride,
                          out->line_stride,
                          window->period > 1 ? out->bias : bias,
                          out->floor};
    row.phase_step = LANES % window->period;
    for (int64_t plane = 0; plane < window->planes; plane++) {
        store(bias, splat(out->bias[plane]));
        row.w = window->w + plane;
        for (int64_t line = 0; line < window->down.outputs; line += LINES) {
            int64_t top = ht_first_pixel(&window->down, line);
            for (int64_t i = 0; i < reach; i++)
                row.under[i] =
                    (uint64_t)(top + i) < (uint64_t)window->down.size
                        ? x->data + plane * window->plane_stride + (top + i) * x->line_stride
                        : window->zeros;
            row.out.data = out->data + plane * window->out.filter_stride + line * out->line_stride;
            row.lines = window->down.outputs - line;
            convolve_row(&row);
        }
    }
}

const ht_depthwise_lines_kernels HT_HERE(ht_depthwise_lines_kernels) = {.convolve = convolve};
