/* Where the rows of w are dense, the lanes run along the sum, and a few rows are read side by side.
 * Each pass of x lies as [span][row][words], and scales as [block of rows][segment]. */
#ifndef HT_MATMUL_KERNELS_GEMV_ROW_MAJOR_H
#define HT_MATMUL_KERNELS_GEMV_ROW_MAJOR_H

#include "matmul/kernels/gemv_part.h"
#include "vector/lanes.h"

enum {
    STREAMS = 4,
    LONG_ROW_BYTES = 1024,
    AHEAD_BYTES = 8192, /* of all the streams together; twice that for one row */
    PIECE_BYTES = 512   /* of each stream, that the passes take turns on */
};

/* Memory is fastest with few streams. More share the loads of x, hide the latency of the sums, and
 * spread the cost of starting a short row. */
INLINE int streams_for(int rows, ht_dtype dtype, bool very_long)
{
    bool is_light =
        very_long && rows <= 2 && SPAN_ELEMENTS * ht_element_bytes(dtype) > HT_CACHE_LINE;
    return is_light || rows * STREAMS > SUMS ? STREAMS / 2 : STREAMS;
}

/* The order in which rows are read. A stream is fastest when it goes on and on, so long rows
 * are taken from far-apart sections. */
typedef struct {
    int streams;
    int64_t groups, group_rows, stream_rows;
    bool in_pieces;
    int64_t first_end, piece; /* of the columns */
    int64_t tail_start, tail_bytes;
    run_cursor ahead; /* of the first stream, counted from its row */
    uintptr_t fetch_spacing;
} dot_plan;

/* Short rows that follow each other are fetched in order, as if they were one. */
static void plan_fetching(dot_plan *plan, const part *p, bool far)
{
    const ht_matrix *w = p->w;
    int64_t span_bytes = SPAN_ELEMENTS * ht_element_bytes(w->dtype),
            bytes = plan->tail_start + plan->tail_bytes;
    if (!far && bytes == w->row_stride) {
        plan->ahead = start_cursor(AHEAD_BYTES / 2, bytes, bytes, span_bytes, p->passes);
        plan->ahead.pace *= (uintptr_t)plan->streams;
        plan->fetch_spacing = (uintptr_t)span_bytes;
        return;
    }
    uint32_t distance = AHEAD_BYTES >> (__builtin_ctz((unsigned)plan->streams) + !far);
    distance <<= far && p->rows == 1 && !p->fine;
    uint32_t rows_ahead = distance / (uint32_t)ht_max(bytes, HT_CACHE_LINE);
    uintptr_t stride = (uintptr_t)plan->group_rows * (uintptr_t)w->row_stride;
    plan->ahead = start_cursor(rows_ahead * stride, bytes, (int64_t)stride, span_bytes, p->passes);
    plan->ahead.at += far ? distance - rows_ahead * (uint32_t)bytes : 0;
    plan->fetch_spacing = (uintptr_t)plan->stream_rows * (uintptr_t)w->row_stride;
}

static void plan_dots(dot_plan *plan, const part *p)
{
    const ht_matrix *w = p->w;
    int64_t element_bytes = ht_element_bytes(w->dtype), bytes = w->columns * element_bytes;
    bool far = bytes >= LONG_ROW_BYTES, by_segment = p->scales && !p->fine;
    plan->streams = streams_for(p->rows, w->dtype, bytes >= 4 * LONG_ROW_BYTES);
    plan->groups = (w->rows + plan->streams - 1) >> __builtin_ctz((unsigned)plan->streams);
    plan->group_rows = far ? 1 : plan->streams;
    plan->stream_rows = far ? plan->groups : 1;
    plan->in_pieces = by_segment || (p->passes > 1 && far);
    plan->piece = by_segment ? w->scales.columns.block : PIECE_BYTES >> element_bytes / 2;
    plan->first_end =
        plan->in_pieces ? plan->piece - (by_segment ? w->scales.columns.origin : 0) : w->columns;

    plan->tail_bytes = (w->columns & (SPAN_ELEMENTS - 1)) * element_bytes;
    plan->tail_start = bytes - plan->tail_bytes;
    plan_fetching(plan, p, far);
}

/* The groups of streams whose sums are added up together: at most LANES rows. */
typedef struct {
    dot_plan plan;
    int64_t first_group, count;
    const char *rows[LANES];
    const float *scales[LANES];
    f32v tails[STREAMS][SPAN_VECTORS]; /* what a group has past whole spans, and zeros */
    f32v dots[MOST_PASSES * PASS_ROWS][LANES];
} batch;

static __attribute__((noinline)) void copy_tails(batch *b, int64_t first)
{
    for (int64_t i = 0, at = 0; at < b->plan.tail_bytes; i++, at += VECTOR_BYTES)
        for (int stream = 0; stream < b->plan.streams; stream++)
            b->tails[stream][i] =
                (f32v)load_bytes(b->rows[first + stream] + b->plan.tail_start + at,
                                 piece_of(b->plan.tail_bytes, at, VECTOR_BYTES));
}

typedef struct {
    uintptr_t rows[STREAMS];
    const float *const *scales;
    run_cursor ahead;
    uintptr_t fetch_spacing;
    int64_t last_segment;
    weight_decoder type;
    f32v sums[STREAMS][PASS_ROWS];
} streams;

/* Where registers are spare, each stream has a second set of sums, to hide their latency. */
INLINE int sets_of(variant v)
{
    return v.streams < STREAMS && v.rows * STREAMS <= SUMS ? 2 : 1;
}

INLINE void decode_stream(f32v *values, streams *w, int stream, int64_t column, variant v)
{
    uintptr_t address = w->rows[stream] + (uintptr_t)(column * ht_element_bytes(v.dtype));
    const char *from = (const char *)address; /* NOLINT(performance-no-int-to-ptr) */
    if (v.pairs) {
        decode_to_bf16((u32v *)values, from, SPAN_ELEMENTS, v.dtype, &w->type.table);
        return;
    }
    decode_part(values, SPAN_VECTORS, from, SPAN_ELEMENTS, &w->type, v);
    UNROLLED_FOR (i, v.fine * SPAN_VECTORS) {
        int64_t segment = (int64_t)((uint64_t)column / FINEST_SEGMENT) + i * LANES / FINEST_SEGMENT;
        segment = i * LANES < FINEST_SEGMENT ? segment : ht_min(segment, w->last_segment);
        values[i] *= w->scales[stream][segment] * fp8_shortfall(v.dtype);
    }
}

INLINE void dot_span(streams *w, const uint32_t *x, int64_t column, variant v)
{
    int lines = (int)ht_ceil_div(SPAN_ELEMENTS * ht_element_bytes(v.dtype), HT_CACHE_LINE);
    /* Wide weights leave time to ask for each line twice, which brings them sooner. */
    int asks = lines > 1 ? 2 * lines : 1;
    UNROLLED_FOR (stream, v.streams)
        UNROLLED_FOR (line, asks)
            prefetch_line(w->ahead.at + (uintptr_t)stream * w->fetch_spacing +
                          (uintptr_t)((line + lines - asks) * HT_CACHE_LINE));
    move_cursor(&w->ahead, lines);

    int together = STRIP_VECTORS / 2; /* streams that share a load of x */
    int vectors = SPAN_VECTORS >> v.pairs;
    UNROLLED_FOR (some, v.streams / together) {
        f32v values[STRIP_VECTORS / 2][SPAN_VECTORS];
        UNROLLED_FOR (j, together)
            decode_stream(values[j], w, some * together + j, column, v);
        UNROLLED_FOR (i, vectors)
            UNROLLED_FOR (row, v.rows) {
                f32v words = in_register(load(x + (row * vectors + i) * LANES));
                UNROLLED_FOR (j, together) {
                    f32v *sum = &w->sums[i % sets_of(v) * v.streams + some * together + j][row];
                    *sum = add_products(*sum, words, values[j][i], v.pairs);
                }
            }
        if (v.rows > 2 || together == 1)
            __asm__("" : "+r"(x)); /* x is reloaded, as holding it would spill the sums */
    }
}

/* One pass of x over one piece of a group. */
typedef struct {
    int64_t first, pass, segment, column, end;
} turn;

INLINE void dot_columns(streams *w, const batch *b, const part *p, turn now, variant v)
{
    UNROLLED_FOR (stream, v.streams)
        w->rows[stream] = (uintptr_t)b->rows[now.first + stream];
    UNROLLED_FOR (i, sets_of(v) * v.streams)
        UNROLLED_FOR (row, v.rows)
            w->sums[i][row] = splat(0);
    w->scales = b->scales + now.first;
    const uint32_t *x = p->x + (now.pass * p->x_pitch + (now.column >> v.pairs)) * v.rows;
    int64_t column = now.column, end = ht_min(now.end, p->w->columns);
    do {
        if (__builtin_expect(end - column < SPAN_ELEMENTS, false)) {
            UNROLLED_FOR (stream, v.streams)
                w->rows[stream] =
                    (uintptr_t)b->tails[stream] - (uintptr_t)(column * ht_element_bytes(v.dtype));
        }
        dot_span(w, x, column, v);
        x += (SPAN_ELEMENTS >> v.pairs) * v.rows;
        column += SPAN_ELEMENTS;
    } while (column < end);
    UNROLLED_FOR (stream, (sets_of(v) - 1) * v.streams)
        UNROLLED_FOR (row, v.rows)
            w->sums[stream][row] += w->sums[v.streams + stream][row];
}

INLINE void add_sums(batch *b, const streams *w, turn now, variant v)
{
    f32v(*dots)[LANES] = b->dots + now.pass * v.rows;
    if (!b->plan.in_pieces) {
        UNROLLED_FOR (stream, v.streams)
            UNROLLED_FOR (row, v.rows)
                dots[row][now.first + stream] = w->sums[stream][row];
        return;
    }
    UNROLLED_FOR (stream, v.streams) {
        f32v scale = splat(v.fine ? 1 : w->scales[stream][now.segment]);
        UNROLLED_FOR (row, v.rows)
            dots[row][now.first + stream] =
                fmadd(w->sums[stream][row], scale, dots[row][now.first + stream]);
    }
}

INLINE turn start_group(streams *w, batch *b, int64_t first)
{
    if (b->plan.tail_bytes > 0)
        copy_tails(b, first);
    w->ahead = b->plan.ahead;
    w->ahead.at += (uintptr_t)b->rows[first];
    w->ahead.end += w->ahead.end == UINTPTR_MAX ? 0 : (uintptr_t)b->rows[first];
    return (turn){.first = first, .end = b->plan.first_end};
}

/* Leaves a vector of partial sums for each row of x and of the batch. It is one loop of turns, as
 * gcc prepares nested loops at more cost than short ones take. */
INLINE bool take_turns(const part *p, batch *b, variant v)
{
    streams w;
    w.fetch_spacing = b->plan.fetch_spacing;
    w.last_segment = (p->w->columns - 1) / FINEST_SEGMENT;
    start_decoder(&w.type, p, v);
    for (turn now = start_group(&w, b, 0); now.first < b->count;) {
        __asm__("" : "+r"(b), "+r"(p));
        dot_columns(&w, b, p, now, v);
        add_sums(b, &w, now, v);
        if (now.pass + 1 < p->passes)
            now.pass++;
        else if (now.end < p->w->columns)
            now = (turn){now.first, 0, now.segment + (p->scales != NULL), now.end,
                         now.end + b->plan.piece};
        else if ((now.first += v.streams) < b->count)
            now = start_group(&w, b, now.first);
    }
    return has_seen_nan(w.type.watch);
}

INLINE bool dot_batch(const part *p, void *state, variant v)
{
    batch *b = state;
    v.streams = streams_for(v.rows, v.dtype, false);
    if (v.streams == streams_for(v.rows, v.dtype, true) || v.streams == b->plan.streams)
        return take_turns(p, b, v);
    v.streams = streams_for(v.rows, v.dtype, true);
    return take_turns(p, b, v);
}

// clang-format off
static bool dots_f32(const part *p, void *b) { return with_constant_variant(dot_batch, p, b, HT_F32, true); }
static bool dots_f16(const part *p, void *b) { return with_constant_variant(dot_batch, p, b, HT_F16, true); }
static bool dots_bf16(const part *p, void *b) { return with_constant_variant(dot_batch, p, b, HT_BF16, true); }
static bool dots_e4m3fn(const part *p, void *b) { return with_constant_variant(dot_batch, p, b, HT_E4M3FN, true); }
static bool dots_e5m2(const part *p, void *b) { return with_constant_variant(dot_batch, p, b, HT_E5M2, true); }
static bool dots_e4m3fnuz(const part *p, void *b) { return with_constant_variant(dot_batch, p, b, HT_E4M3FNUZ, true); }
static bool dots_e5m2fnuz(const part *p, void *b) { return with_constant_variant(dot_batch, p, b, HT_E5M2FNUZ, true); }
// clang-format on

static void start_batch(batch *b, const part *p, int64_t first_group)
{
    static const float one = 1;
    const ht_matrix *w = p->w;
    const dot_plan *plan = &b->plan;
    b->first_group = first_group;
    b->count = ht_min((plan->groups - first_group) * plan->streams, LANES);
    for (int64_t first = 0, start = first_group * plan->group_rows; first < b->count;
         first += plan->streams, start += plan->group_rows)
        for (int stream = 0; stream < plan->streams; stream++) {
            int64_t row = ht_min(start + stream * plan->stream_rows, w->rows - 1);
            b->rows[first + stream] = w->data + row * w->row_stride;
            b->scales[first + stream] =
                p->scales
                    ? p->scales + (ht_scales_used(w->scales.rows, row + 1) - 1) * p->scales_pitch
                    : &one;
        }
    for (int row = 0; (plan->in_pieces || b->count < LANES) && row < p->rows * p->passes; row++)
        UNROLLED_FOR (i, LANES)
            b->dots[row][i] = splat(0);
}

static void add_to_totals(const batch *b, const part *p)
{
    const dot_plan *plan = &b->plan;
    int64_t rows = p->w->rows, start = b->first_group * plan->group_rows;
    for (int row = 0; row < p->rows * p->passes; row++) {
        float *totals = p->totals + row * p->totals_pitch;
        f32v sums = sum_each(b->dots[row]);
        if (plan->group_rows > 1) {
            store(totals + start,
                  load(totals + start) + blend(first_lanes(rows - start), sums, splat(0)));
            continue;
        }
        for (int stream = 0; stream < plan->streams; stream++)
            for (int64_t i = stream, at = start + stream * plan->stream_rows;
                 i < b->count && at < rows; i += plan->streams, at++)
                totals[at] += sums[i];
    }
}

/* Returns whether a NaN among the weights was taken for a number. */
static bool dot_rows(const part *p)
{
    static typed_loop *const by_type[] = LOOPS_BY_TYPE(dots);
    batch b;
    plan_dots(&b.plan, p);
    for (int stream = 0; b.plan.tail_bytes > 0 && stream < STREAMS; stream++)
        UNROLLED_FOR (i, SPAN_VECTORS)
            b.tails[stream][i] = splat(0);
    bool missed_nan = false;
    for (int64_t group = 0; group < b.plan.groups;
         group += LANES >> __builtin_ctz((unsigned)b.plan.streams)) {
        start_batch(&b, p, group);
        // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): every value type has a loop
        missed_nan |= by_type[p->w->dtype](p, &b);
        add_to_totals(&b, p);
    }
    return missed_nan;
}

#endif
