/* GEMV where the rows of w are dense. The lanes run along K, and a few rows, the streams, are read
 * side by side. Each pass of x lies as [span][row][words], and scales as [block of rows][scale
 * group]. */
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
INLINE int streams_for(int rows, ht_weight_format format, bool very_long)
{
    bool is_light = very_long && rows <= 2 && ht_code_bytes(format, SPAN_ELEMENTS) > HT_CACHE_LINE;
    return is_light || rows * STREAMS > SUMS ? STREAMS / 2 : STREAMS;
}

/* The order in which rows are read, a bundle of streams at a time. A stream is fastest when it goes
 * on and on, so long rows are taken from far-apart sections. */
typedef struct {
    int streams;
    int64_t bundles, bundle_rows, stream_rows;
    bool in_pieces;
    int64_t first_end, piece; /* of the columns */
    int64_t tail_start, tail_bytes;
    run_cursor ahead; /* of the first stream, counted from its row */
    uintptr_t prefetch_spacing;
} dot_plan;

/* Short rows that follow each other are prefetched in order, as if they were one. */
static void plan_prefetching(dot_plan *plan, const gemv_part *p, bool far)
{
    const ht_matrix *w = &p->w->codes;
    int64_t span_bytes = ht_code_bytes(p->w->format, SPAN_ELEMENTS),
            bytes = plan->tail_start + plan->tail_bytes;
    if (!far && bytes == w->row_stride) {
        plan->ahead = start_cursor(AHEAD_BYTES / 2, bytes, bytes, span_bytes, p->passes);
        plan->ahead.pace *= (uintptr_t)plan->streams;
        plan->prefetch_spacing = (uintptr_t)span_bytes;
        return;
    }
    uint32_t distance = AHEAD_BYTES >> (__builtin_ctz((unsigned)plan->streams) + !far);
    distance <<= far && p->rows == 1 && !p->fine;
    uint32_t rows_ahead = distance / (uint32_t)ht_max(bytes, HT_CACHE_LINE);
    uintptr_t stride = (uintptr_t)plan->bundle_rows * (uintptr_t)w->row_stride;
    plan->ahead = start_cursor(rows_ahead * stride, bytes, (int64_t)stride, span_bytes, p->passes);
    plan->ahead.at += far ? distance - rows_ahead * (uint32_t)bytes : 0;
    plan->prefetch_spacing = (uintptr_t)plan->stream_rows * (uintptr_t)w->row_stride;
}

static void plan_dots(dot_plan *plan, const gemv_part *p)
{
    const ht_matrix *w = &p->w->codes;
    ht_weight_format format = p->w->format;
    int64_t bytes = ht_code_bytes(format, w->columns);
    bool far = bytes >= LONG_ROW_BYTES, by_group = p->scales && !p->fine;
    plan->streams = streams_for(p->rows, format, bytes >= 4 * LONG_ROW_BYTES);
    plan->bundles = (w->rows + plan->streams - 1) >> __builtin_ctz((unsigned)plan->streams);
    plan->bundle_rows = far ? 1 : plan->streams;
    plan->stream_rows = far ? plan->bundles : 1;
    plan->in_pieces = by_group || (p->passes > 1 && far);
    plan->piece = by_group ? w->scales.columns.block : PIECE_BYTES / ht_code_bytes(format, 1);
    plan->first_end =
        plan->in_pieces ? plan->piece - (by_group ? w->scales.columns.origin : 0) : w->columns;

    plan->tail_bytes = ht_code_bytes(format, w->columns & (SPAN_ELEMENTS - 1));
    plan->tail_start = bytes - plan->tail_bytes;
    plan_prefetching(plan, p, far);
}

/* The bundles of streams whose sums are added up together: at most LANES rows. */
typedef struct {
    const gemv_part *part;
    dot_plan plan;
    int64_t first_bundle, count;
    bool has_missed_nan;
    const char *rows[LANES];
    const float *scales[LANES];
    f32v tails[STREAMS][SPAN_VECTORS]; /* what a bundle has past whole spans, and zeros */
    f32v dots[HT_GEMV_ROWS][LANES];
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
    uintptr_t prefetch_spacing;
    int64_t last_group;
    code_reader reader;
    f32v sums[STREAMS][ROW_MAJOR_ROWS];
} streams;

/* Where registers are spare, each stream has a second set of sums, to hide their latency. */
INLINE int sets_of(variant v)
{
    return v.streams < STREAMS && v.rows * STREAMS <= SUMS ? 2 : 1;
}

INLINE void decode_stream(f32v *values, streams *w, int stream, int64_t column, variant v)
{
    uintptr_t address = w->rows[stream] + (uintptr_t)(ht_code_bytes(v.format, column));
    const char *from = (const char *)address; /* NOLINT(performance-no-int-to-ptr) */
    code_run run = {v.format, SPAN_VECTORS, SPAN_ELEMENTS, .at = from};
    load_codes(values, run, v.pairs ? AS_BF16 : AS_MIXED_F32, &w->reader);
    UNROLLED_FOR (i, (v.rows > 1) * (SPAN_VECTORS >> v.pairs))
        values[i] = in_register(values[i]);
    UNROLLED_FOR (i, v.fine * SPAN_VECTORS) {
        int64_t group = (int64_t)((uint64_t)column / FINE_GROUP) + i * LANES / FINE_GROUP;
        group = i * LANES < FINE_GROUP ? group : ht_min(group, w->last_group);
        values[i] *= w->scales[stream][group] * shortfall_of(v.format);
    }
}

INLINE void dot_span(streams *w, const uint32_t *x, int64_t column, variant v)
{
    int lines = (int)ht_ceil_div(ht_code_bytes(v.format, SPAN_ELEMENTS), HT_CACHE_LINE);
    /* Wide weights and few rows leave time to ask for each line twice, which brings them sooner. */
    int asks = lines > 1 && v.rows <= 2 ? 2 * lines : lines;
    UNROLLED_FOR (stream, v.streams)
        UNROLLED_FOR (line, asks)
            prefetch_line(w->ahead.at + (uintptr_t)stream * w->prefetch_spacing +
                          (uintptr_t)((line + lines - asks) * HT_CACHE_LINE));
    move_cursor(&w->ahead, lines);

    /* Streams that share a load of x. */
    int together =
        (int)ht_min(PRODUCT_VECTORS / 2 << (v.pairs && v.format == HT_BF16_CODES), v.streams);
    int vectors = SPAN_VECTORS >> v.pairs;
    UNROLLED_FOR (some, v.streams / together) {
        f32v values[PRODUCT_VECTORS][SPAN_VECTORS];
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

/* One pass of x over one piece of a bundle. */
typedef struct {
    int64_t first, pass, group, column, end;
} turn;

INLINE void dot_columns(streams *w, const batch *b, const gemv_part *p, turn now, variant v)
{
    UNROLLED_FOR (stream, v.streams)
        w->rows[stream] = (uintptr_t)b->rows[now.first + stream];
    UNROLLED_FOR (i, sets_of(v) * v.streams)
        UNROLLED_FOR (row, v.rows)
            w->sums[i][row] = splat(0);
    w->scales = b->scales + now.first;
    const uint32_t *x = p->x + (now.pass * p->x_pitch + (now.column >> v.pairs)) * v.rows;
    int64_t column = now.column, end = ht_min(now.end, p->w->codes.columns);
    do {
        if (__builtin_expect(end - column < SPAN_ELEMENTS, false)) {
            UNROLLED_FOR (stream, v.streams)
                w->rows[stream] =
                    (uintptr_t)b->tails[stream] - (uintptr_t)(ht_code_bytes(v.format, column));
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
        f32v scale = splat(v.fine ? 1 : w->scales[stream][now.group]);
        UNROLLED_FOR (row, v.rows)
            dots[row][now.first + stream] =
                fmadd(w->sums[stream][row], scale, dots[row][now.first + stream]);
    }
}

INLINE turn start_bundle(streams *w, batch *b, int64_t first)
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
INLINE void take_turns(batch *b, variant v)
{
    const gemv_part *p = b->part;
    streams w;
    w.prefetch_spacing = b->plan.prefetch_spacing;
    w.last_group = (p->w->codes.columns - 1) / FINE_GROUP;
    start_reader(&w.reader, v.format, p->w->format);
    for (turn now = start_bundle(&w, b, 0); now.first < b->count;) {
        __asm__("" : "+r"(b), "+r"(p));
        dot_columns(&w, b, p, now, v);
        add_sums(b, &w, now, v);
        if (now.pass + 1 < p->passes)
            now.pass++;
        else if (now.end < p->w->codes.columns)
            now = (turn){now.first, 0, now.group + (p->scales != NULL), now.end,
                         now.end + b->plan.piece};
        else if ((now.first += v.streams) < b->count)
            now = start_bundle(&w, b, now.first);
    }
    b->has_missed_nan |= has_missed_nan(&w.reader);
}

INLINE void dot_variant(void *state, variant v)
{
    batch *b = state;
    v.streams = streams_for(v.rows, v.format, false);
    if (v.streams == streams_for(v.rows, v.format, true) || v.streams == b->plan.streams) {
        take_turns(b, v);
        return;
    }
    v.streams = streams_for(v.rows, v.format, true);
    take_turns(b, v);
}

INLINE void dot_batch(void *state, ht_weight_format format)
{
    with_constant_variant(dot_variant, state, ((const batch *)state)->part, format, true);
}
COMPILE_PER_FORMAT(dot_batch)

static void start_batch(batch *b, const gemv_part *p, int64_t first_bundle)
{
    static const float one = 1;
    const ht_matrix *w = &p->w->codes;
    const dot_plan *plan = &b->plan;
    b->first_bundle = first_bundle;
    b->count = ht_min((plan->bundles - first_bundle) * plan->streams, LANES);
    for (int64_t first = 0, start = first_bundle * plan->bundle_rows; first < b->count;
         first += plan->streams, start += plan->bundle_rows)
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

static void add_to_totals(const batch *b, const gemv_part *p)
{
    const dot_plan *plan = &b->plan;
    int64_t rows = p->w->codes.rows, start = b->first_bundle * plan->bundle_rows;
    for (int row = 0; row < p->rows * p->passes; row++) {
        float *totals = p->totals + row * p->totals_pitch;
        f32v sums = sum_each(b->dots[row]);
        if (plan->bundle_rows > 1) {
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

bool HT_HERE(ht_gemv_row_major)(const gemv_part *p)
{
    batch b;
    b.part = p;
    b.has_missed_nan = false;
    plan_dots(&b.plan, p);
    for (int stream = 0; b.plan.tail_bytes > 0 && stream < STREAMS; stream++)
        UNROLLED_FOR (i, SPAN_VECTORS)
            b.tails[stream][i] = splat(0);

    for (int64_t bundle = 0; bundle < b.plan.bundles;
         bundle += LANES >> __builtin_ctz((unsigned)b.plan.streams)) {
        start_batch(&b, p, bundle);
        dot_batch_by_format(&b, p->w->format);
        add_to_totals(&b, p);
    }
    return b.has_missed_nan;
}
