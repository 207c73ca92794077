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
    PIECE_BYTES = 512 /* of each stream, that the passes take turns on */
};

INLINE int streams_for(int rows)
{
    return rows * STREAMS <= SUMS ? STREAMS : STREAMS / 2;
}

/* The order in which rows are read. Memory is fastest when each stream goes on and on, so long rows
 * are taken from far-apart sections. */
typedef struct {
    int streams;
    int64_t groups, group_rows, stream_rows;
    bool in_pieces;
    int64_t first_end, piece; /* of the columns */
    int64_t tail_start, tail_bytes;
    run_cursor ahead; /* counted from each row */
} dot_plan;

static void plan_dots(dot_plan *plan, const part *p)
{
    const ht_matrix *w = p->w;
    int64_t element_bytes = ht_element_bytes(w->dtype), bytes = w->columns * element_bytes;
    bool far = bytes >= LONG_ROW_BYTES, by_segment = p->scales && !p->fine;
    plan->streams = streams_for(p->rows);
    plan->groups = (w->rows + plan->streams - 1) >> __builtin_ctz((unsigned)plan->streams);
    plan->group_rows = far ? 1 : plan->streams;
    plan->stream_rows = far ? plan->groups : 1;
    plan->in_pieces = by_segment || (p->passes > 1 && far);
    plan->piece = by_segment ? w->scales.columns.block : PIECE_BYTES >> element_bytes / 2;
    plan->first_end =
        plan->in_pieces ? plan->piece - (by_segment ? w->scales.columns.origin : 0) : w->columns;

    plan->tail_bytes = (w->columns & (SPAN_ELEMENTS - 1)) * element_bytes;
    plan->tail_start = bytes - plan->tail_bytes;

    uint32_t distance = far ? STREAM_AHEAD_BYTES : STREAM_AHEAD_BYTES / 2;
    uint32_t rows_ahead = distance / (uint32_t)ht_max(bytes, HT_CACHE_LINE);
    uintptr_t stride = (uintptr_t)plan->group_rows * (uintptr_t)w->row_stride;
    plan->ahead = start_cursor(rows_ahead * stride, bytes, (int64_t)stride,
                               SPAN_ELEMENTS * element_bytes, p->passes);
    plan->ahead.at += far ? distance - rows_ahead * (uint32_t)bytes : 0;
}

/* The rows that are read side by side. What they have past a whole span is copied, with zeros. */
typedef struct {
    const char *rows[STREAMS];
    const float *scales[STREAMS];
    f32v tails[STREAMS][SPAN_VECTORS];
} row_group;

INLINE int64_t row_of(const part *p, const dot_plan *plan, int64_t group, int stream)
{
    return ht_min(group * plan->group_rows + stream * plan->stream_rows, p->w->rows - 1);
}

static __attribute__((noinline)) void find_scales(row_group *rows, const part *p,
                                                  const dot_plan *plan, int64_t group)
{
    for (int stream = 0; stream < plan->streams; stream++) {
        int64_t block = ht_scales_used(p->w->scales.rows, row_of(p, plan, group, stream) + 1) - 1;
        rows->scales[stream] = p->scales + block * p->scales_pitch;
    }
}

static __attribute__((noinline)) void copy_tails(row_group *rows, const dot_plan *plan)
{
    for (int64_t i = 0, at = 0; at < plan->tail_bytes; i++, at += VECTOR_BYTES)
        for (int stream = 0; stream < plan->streams; stream++) {
            const char *from = rows->rows[stream] + plan->tail_start + at;
            fetch_line((uintptr_t)from + plan->ahead.at);
            rows->tails[stream][i] =
                (f32v)load_bytes(from, piece_of(plan->tail_bytes, at, VECTOR_BYTES));
        }
}

static void clear_group(row_group *rows)
{
    static const float one = 1;
    UNROLLED_FOR (stream, STREAMS) {
        rows->scales[stream] = &one;
        UNROLLED_FOR (i, SPAN_VECTORS)
            rows->tails[stream][i] = splat(0);
    }
}

INLINE void start_group(row_group *rows, const part *p, const dot_plan *plan, int64_t group,
                        variant v)
{
    UNROLLED_FOR (stream, streams_for(v.rows))
        rows->rows[stream] = p->w->data + row_of(p, plan, group, stream) * p->w->row_stride;
    if (p->scales)
        find_scales(rows, p, plan, group);
    if (plan->tail_bytes > 0)
        copy_tails(rows, plan);
}

typedef struct {
    const row_group *from;
    uintptr_t rows[STREAMS];
    run_cursor ahead;
    int64_t last_segment;
    weight_decoder type;
    f32v sums[STREAMS][PASS_ROWS];
} streams;

INLINE void decode_stream(f32v *values, streams *w, int stream, int64_t column, variant v)
{
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const char *from =
        (const char *)(w->rows[stream] + (uintptr_t)(column * ht_element_bytes(v.dtype)));
    if (v.pairs) {
        decode_to_bf16((u32v *)values, from, SPAN_ELEMENTS, v.dtype, &w->type.table);
        return;
    }
    decode_part(values, SPAN_VECTORS, from, SPAN_ELEMENTS, &w->type, v);
    UNROLLED_FOR (i, v.fine * SPAN_VECTORS) {
        int64_t segment = (int64_t)((uint64_t)column / FINEST_SEGMENT) + i * LANES / FINEST_SEGMENT;
        values[i] *= w->from->scales[stream][i < 2 ? segment : ht_min(segment, w->last_segment)] *
                     fp8_shortfall(v.dtype);
    }
}

INLINE void dot_span(streams *w, const uint32_t *x, int64_t column, variant v)
{
    int lines = (int)ht_ceil_div(SPAN_ELEMENTS * ht_element_bytes(v.dtype), HT_CACHE_LINE);
    UNROLLED_FOR (stream, streams_for(v.rows))
        UNROLLED_FOR (line, lines)
            fetch_line(w->rows[stream] + w->ahead.at + (uintptr_t)line * HT_CACHE_LINE);
    move_cursor(&w->ahead, lines);

    int together = STRIP_VECTORS / 2; /* streams that share a load of x */
    int vectors = SPAN_VECTORS >> v.pairs;
    UNROLLED_FOR (turn, streams_for(v.rows) / together) {
        f32v values[STRIP_VECTORS / 2][SPAN_VECTORS];
        UNROLLED_FOR (j, together)
            decode_stream(values[j], w, turn * together + j, column, v);
        UNROLLED_FOR (i, vectors)
            UNROLLED_FOR (row, v.rows) {
                f32v words = load(x + (row * vectors + i) * LANES);
                UNROLLED_FOR (j, together) {
                    f32v *sum = &w->sums[turn * together + j][row];
                    *sum = multiply_add(*sum, words, values[j][i], v);
                }
            }
        if (v.rows > 2 || together == 1)
            __asm__("" : "+r"(x)); /* x is reloaded, as holding it would spill the sums */
    }
}

INLINE void dot_columns(streams *w, const uint32_t *x, int64_t column, int64_t end, variant v)
{
    UNROLLED_FOR (stream, streams_for(v.rows))
        UNROLLED_FOR (row, v.rows)
            w->sums[stream][row] = splat(0);
    UNROLLED_FOR (stream, streams_for(v.rows))
        w->rows[stream] = (uintptr_t)w->from->rows[stream];
    x += (column >> v.pairs) * v.rows;
    for (; column < end; column += SPAN_ELEMENTS, x += (SPAN_ELEMENTS >> v.pairs) * v.rows) {
        if (__builtin_expect(end - column < SPAN_ELEMENTS, false)) {
            UNROLLED_FOR (stream, streams_for(v.rows))
                w->rows[stream] = (uintptr_t)w->from->tails[stream] -
                                  (uintptr_t)(column * ht_element_bytes(v.dtype));
        }
        dot_span(w, x, column, v);
    }
}

INLINE void add_sums(f32v *dots, const streams *w, int64_t segment, bool accumulates, variant v)
{
    if (!accumulates) {
        UNROLLED_FOR (stream, streams_for(v.rows))
            UNROLLED_FOR (row, v.rows)
                dots[row * LANES + stream] = w->sums[stream][row];
        return;
    }
    UNROLLED_FOR (stream, streams_for(v.rows)) {
        f32v scale = splat(v.fine ? 1 : w->from->scales[stream][segment]);
        UNROLLED_FOR (row, v.rows)
            dots[row * LANES + stream] =
                fmadd(w->sums[stream][row], scale, dots[row * LANES + stream]);
    }
}

/* Leaves a vector of partial sums for each row of x and each stream in dots[row * LANES + stream].
 */
INLINE void dot_group(f32v *dots, streams *w, const part *p, const dot_plan *plan, variant v)
{
    int64_t columns = p->w->columns, step = p->scales != NULL;
    w->ahead = plan->ahead;
    for (int64_t segment = 0, column = 0, end = plan->first_end; column < columns;
         segment += step, column = end, end += plan->piece)
        for (int pass = 0; pass < p->passes; pass++) {
            dot_columns(w, p->x + pass * v.rows * p->x_pitch, column, ht_min(end, columns), v);
            add_sums(dots + pass * v.rows * LANES, w, segment, plan->in_pieces, v);
        }
}

static void clear_dots(f32v *dots, const part *p)
{
    for (int row = 0; row < p->rows * p->passes; row++)
        UNROLLED_FOR (i, LANES)
            dots[row * LANES + i] = splat(0);
}

/* For `groups` groups from `first` on. */
static void add_dots(const part *p, const dot_plan *plan, const f32v *dots, int64_t first,
                     int64_t groups)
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
        for (int stream = 0; stream < plan->streams; stream++)
            for (int64_t i = 0, at = start + stream * plan->stream_rows; i < groups && at < rows;
                 i++, at++)
                totals[at] += sums[i * plan->streams + stream];
    }
}

INLINE bool dot_rows(const part *p, variant v)
{
    f32v dots[MOST_PASSES * PASS_ROWS * LANES];
    dot_plan plan;
    plan_dots(&plan, p);
    row_group rows;
    clear_group(&rows);
    streams w;
    w.from = &rows;
    w.last_segment = (p->w->columns - 1) / FINEST_SEGMENT;
    start_decoder(&w.type, p, v);
    for (int64_t first = 0, most = LANES / streams_for(v.rows); first < plan.groups;
         first += most) {
        int64_t groups = ht_min(plan.groups - first, most);
        if (plan.in_pieces || groups < most)
            clear_dots(dots, p);
        for (int64_t i = 0; i < groups; i++) {
            start_group(&rows, p, &plan, first + i, v);
            dot_group(dots + i * streams_for(v.rows), &w, p, &plan, v);
        }
        add_dots(p, &plan, dots, first, groups);
    }
    return has_seen_nan(w.type.watch);
}

#endif
