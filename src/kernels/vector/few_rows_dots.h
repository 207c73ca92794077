/* Where the rows of w are dense, the lanes run along the sum, and a few rows are read side by side.
 * Each pass of x lies as [span][row][words], and scales as [block of rows][segment]. */
#ifndef HT_KERNELS_VECTOR_FEW_ROWS_DOTS_H
#define HT_KERNELS_VECTOR_FEW_ROWS_DOTS_H

#include "kernels/vector/few_rows_part.h"
#include "kernels/vector/lanes.h"

enum {
    STREAMS = 4,
    LONG_ROW_BYTES = 1024,
    STREAM_AHEAD_BYTES = 2048,
    PIECE_COLUMNS = 1024 /* that the passes take turns on */
};

typedef struct {
    const char *rows[STREAMS];
    const float *scales[STREAMS];
    run_cursor ahead; /* counted from each row */
    weight_decoder type;
    f32v sums[STREAMS][PASS_ROWS];
} streams;

INLINE int streams_of(variant v)
{
    return v.rows * STREAMS <= SUMS ? STREAMS : STREAMS / 2;
}

INLINE void decode_stream(f32v *values, streams *w, int stream, int64_t column, int64_t count,
                          variant v)
{
    const char *from = w->rows[stream] + column * ht_element_bytes(v.dtype);
    if (v.pairs) {
        decode_to_bf16((u32v *)values, from, count, v.dtype, &w->type.table);
        return;
    }
    decode_part(values, SPAN_VECTORS, from, count, &w->type, v);
    UNROLLED_FOR (i, v.fine * SPAN_VECTORS) {
        int later = i / 2 * 2 * LANES < count ? i * LANES / FINEST_SEGMENT : 0;
        values[i] *= w->scales[stream][(uint64_t)column / FINEST_SEGMENT + (uint64_t)later] *
                     fp8_shortfall(v.dtype);
    }
}

INLINE void dot_span(streams *w, const uint32_t *x, int64_t column, int64_t count, variant v)
{
    int lines = (int)ht_ceil_div(SPAN_ELEMENTS * ht_element_bytes(v.dtype), HT_CACHE_LINE);
    UNROLLED_FOR (stream, streams_of(v))
        UNROLLED_FOR (line, lines)
            fetch_line((uintptr_t)w->rows[stream] + w->ahead.at + (uintptr_t)line * HT_CACHE_LINE);
    move_cursor(&w->ahead, lines);

    int together = STRIP_VECTORS / 2; /* streams that share a load of x */
    int vectors = SPAN_VECTORS >> v.pairs;
    UNROLLED_FOR (group, streams_of(v) / together) {
        f32v values[STRIP_VECTORS / 2][SPAN_VECTORS];
        UNROLLED_FOR (j, together)
            decode_stream(values[j], w, group * together + j, column, count, v);
        UNROLLED_FOR (i, vectors)
            UNROLLED_FOR (row, v.rows) {
                f32v words = load(x + (row * vectors + i) * LANES);
                UNROLLED_FOR (j, together) {
                    f32v *sum = &w->sums[group * together + j][row];
                    *sum = multiply_add(*sum, words, values[j][i], v);
                }
            }
        if (v.rows > 2 || together == 1)
            __asm__("" : "+r"(x)); /* x is reloaded, as holding it would spill the sums */
    }
}

INLINE void dot_columns(streams *w, const uint32_t *x, int64_t column, int64_t end, variant v)
{
    UNROLLED_FOR (stream, streams_of(v))
        UNROLLED_FOR (row, v.rows)
            w->sums[stream][row] = splat(0);
    x += (column >> v.pairs) * v.rows;
    for (; column + SPAN_ELEMENTS <= end;
         column += SPAN_ELEMENTS, x += (SPAN_ELEMENTS >> v.pairs) * v.rows)
        dot_span(w, x, column, SPAN_ELEMENTS, v);
    if (column < end)
        dot_span(w, x, column, end - column, v);
}

/* The order in which rows are read. Memory is fastest when each stream goes on and on, so long rows
 * are taken from far-apart sections. */
typedef struct {
    int64_t groups, group_rows, stream_rows;
    int64_t first_end, piece; /* of the columns */
    bool in_pieces;
    run_cursor ahead;
} dot_plan;

INLINE dot_plan plan_dots(const part *p, variant v)
{
    const ht_matrix *w = p->w;
    int64_t bytes = w->columns * ht_element_bytes(v.dtype),
            groups = ht_ceil_div(w->rows, streams_of(v));
    bool far = bytes >= LONG_ROW_BYTES, by_segment = p->scales && !v.fine;
    dot_plan plan = {.groups = groups,
                     .group_rows = far ? 1 : streams_of(v),
                     .stream_rows = far ? groups : 1,
                     .piece = by_segment ? w->scales.columns.block : PIECE_COLUMNS,
                     .in_pieces = by_segment || (p->passes > 1 && w->columns > PIECE_COLUMNS)};
    plan.first_end =
        plan.in_pieces ? plan.piece - (by_segment ? w->scales.columns.origin : 0) : w->columns;
    uint32_t distance = far ? STREAM_AHEAD_BYTES : STREAM_AHEAD_BYTES / 2;
    uint32_t rows_ahead = distance / (uint32_t)ht_max(bytes, HT_CACHE_LINE);
    uintptr_t stride = (uintptr_t)plan.group_rows * (uintptr_t)w->row_stride;
    plan.ahead = start_cursor(rows_ahead * stride, bytes, (int64_t)stride,
                              SPAN_ELEMENTS * ht_element_bytes(v.dtype), p->passes);
    plan.ahead.at += far ? distance - rows_ahead * (uint32_t)bytes : 0;
    return plan;
}

INLINE void start_streams(streams *from, const part *p, const dot_plan *plan, int64_t group,
                          variant v)
{
    const ht_matrix *w = p->w;
    from->ahead = plan->ahead;
    UNROLLED_FOR (stream, streams_of(v)) {
        int64_t row = ht_min(group * plan->group_rows + stream * plan->stream_rows, w->rows - 1);
        from->rows[stream] = w->data + row * w->row_stride;
        static const float one = 1;
        from->scales[stream] =
            p->scales ? p->scales + (ht_scales_used(w->scales.rows, row + 1) - 1) * p->scales_pitch
                      : &one;
    }
}

/* Adds a vector of partial sums for each row of x and each stream to dots[row * LANES + stream]. */
INLINE void dot_streams(f32v *dots, streams *from, const part *p, const dot_plan *plan, variant v)
{
    int64_t columns = p->w->columns, step = p->scales && !v.fine;
    for (int64_t segment = 0, column = 0, end = plan->first_end; column < columns;
         segment += step, column = end, end += plan->piece) {
        for (int pass = 0; pass < p->passes; pass++) {
            dot_columns(from, p->x + pass * v.rows * p->x_pitch, column, ht_min(end, columns), v);
            f32v *to = dots + pass * v.rows * LANES;
            if (!plan->in_pieces) {
                UNROLLED_FOR (stream, streams_of(v))
                    UNROLLED_FOR (row, v.rows)
                        to[row * LANES + stream] = from->sums[stream][row];
                continue;
            }
            UNROLLED_FOR (stream, streams_of(v)) {
                f32v scale = splat(v.fine ? 1 : from->scales[stream][segment]);
                UNROLLED_FOR (row, v.rows)
                    to[row * LANES + stream] =
                        fmadd(from->sums[stream][row], scale, to[row * LANES + stream]);
            }
        }
    }
}

/* For `groups` groups of `count` streams from `first` on. */
static void add_dots(const part *p, const dot_plan *plan, const f32v *dots, int64_t first,
                     int64_t groups, int count)
{
    int64_t rows = p->w->rows, start = first * plan->group_rows;
    for (int row = 0; row < p->rows * p->passes; row++) {
        float *totals = p->totals + row * p->totals_pitch;
        f32v sums = sum_each(dots + row * LANES);
        if (plan->group_rows > 1) {
            store(totals + start,
                  load(totals + start) + blend(first_lanes(rows - start), sums, splat(0)));
            continue;
        }
        for (int stream = 0; stream < count; stream++)
            for (int64_t group = 0, at = start + stream * plan->stream_rows;
                 group < groups && at < rows; group++, at++)
                totals[at] += sums[group * count + stream];
    }
}

INLINE bool dot_rows(const part *p, variant v)
{
    f32v dots[MOST_PASSES * PASS_ROWS * LANES];
    dot_plan plan = plan_dots(p, v);
    streams from;
    start_decoder(&from.type, p, v);
    for (int64_t first = 0, most = LANES / streams_of(v); first < plan.groups; first += most) {
        int64_t groups = ht_min(plan.groups - first, most);
        for (int row = 0; (plan.in_pieces || groups < most) && row < p->passes * v.rows; row++)
            UNROLLED_FOR (i, LANES)
                dots[row * LANES + i] = splat(0);
        for (int64_t i = 0; i < groups; i++) {
            start_streams(&from, p, &plan, first + i, v);
            dot_streams(dots + i * streams_of(v), &from, p, &plan, v);
        }
        add_dots(p, &plan, dots, first, groups, streams_of(v));
    }
    return has_seen_nan(from.type.watch);
}

#endif
