/* The two inner loops of few_rows.c. Each adds the products of a part of w, decoded in registers,
 * to rows of totals. */
#ifndef HT_KERNELS_VECTOR_FEW_ROWS_LOOPS_H
#define HT_KERNELS_VECTOR_FEW_ROWS_LOOPS_H

#include "kernels/vector/lanes.h"
#include "kernels/vector/segments.h"
#include "kernels/vector/weights.h"

enum {
    MOST_ROWS = 4,            /* of x, that share one decoding of w */
    SUMS = 4 * STRIP_VECTORS, /* vectors of them, in registers */
    STREAMS = 4,              /* dense rows of w that are read side by side */
    X_WORDS = 8192,           /* the part of x in use, shared evenly among its rows */
    WIDTH = 2048,             /* rows of w whose totals are kept at a time */
    TOTALS_PITCH = WIDTH + SPAN_ELEMENTS,
    FINEST_SEGMENT = 32,
    READ_AHEAD_BYTES = 4096
};

typedef struct {
    bool along_rows; /* which of the two loops */
    bool pairs;      /* x is bf16 */
    bool fine;       /* segments are shorter than a span, so their scales go on the weights */
    int rows;        /* of x: a power of two */
    bool whole_rows; /* of w, which are not cut into parts */
    const uint32_t *x;
    const ht_matrix *w;
    const float *scales; /* NULL, or [segment][SPAN_ELEMENTS] */
    float *totals;
    const fp8_table *table;
} part;

/* All are constants once inlined. One stream has two sets of sums, to hide their latency. */
typedef struct {
    bool pairs, fine;
    int rows;
    ht_dtype dtype;
    bool one_stream;
} variant;

INLINE f32v multiply_add(f32v sum, f32v x, f32v w, variant v)
{
#ifdef HAS_BF16_DOT
    if (v.pairs)
        return dot_bf16(sum, (u32v)x, (u32v)w);
#endif
    (void)v;
    return fmadd(x, w, sum);
}

/* Memory is fastest when asked for in order, so each of the coming runs is fetched in turn. */
typedef struct {
    uintptr_t at, end;
    uintptr_t gap, stride;
} run_fetcher;

INLINE run_fetcher start_run_fetcher(const char *data, int64_t run, int64_t bytes, int64_t stride)
{
    uintptr_t start = (uintptr_t)data + (uintptr_t)run * (uintptr_t)stride;
    return (run_fetcher){start, bytes == stride ? UINTPTR_MAX : start + (uintptr_t)bytes,
                         (uintptr_t)(stride - bytes), (uintptr_t)stride};
}

/* Only one stream leaves room for itself in the first cache. */
INLINE void read_ahead(run_fetcher *ahead, int64_t bytes, variant v)
{
    UNROLLED_FOR (line, (int)ht_ceil_div(bytes, HT_CACHE_LINE)) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        const void *address = (const void *)(ahead->at + (uintptr_t)line * HT_CACHE_LINE);
        if (v.one_stream)
            __builtin_prefetch(address);
        else
            __builtin_prefetch(address, 0, 2);
    }
    ahead->at += (uintptr_t)bytes;
    if (__builtin_expect(ahead->at >= ahead->end, false)) {
        ahead->at = ahead->end + ahead->gap;
        ahead->end += ahead->stride;
    }
}

/* Where the rows of w are dense, the lanes run along the sum. */

typedef struct {
    const char *rows[STREAMS];
    const float *fine_scales; /* of the first row, where they go on the weights; or NULL */
    f32v sums[STREAMS][MOST_ROWS];
} streams;

INLINE int streams_of(variant v)
{
    return v.one_stream ? 1
                        : (int)ht_min(ht_is_fp8(v.dtype) ? STREAMS : STREAMS / 2, SUMS / v.rows);
}

INLINE void decode_stream(f32v *values, const part *p, const streams *w, int stream, int64_t column,
                          int64_t count, variant v)
{
    const char *from = w->rows[stream] + column * ht_element_bytes(v.dtype);
    if (v.pairs) {
        decode_to_bf16((u32v *)values, from, count, v.dtype, p->table);
        return;
    }
    decode_weights(values, SPAN_VECTORS, from, count, v.dtype, p->table);
    if (v.fine) {
        UNROLLED_FOR (i, SPAN_VECTORS) {
            int64_t at = column + i * LANES / FINEST_SEGMENT * FINEST_SEGMENT;
            at = i * LANES < count ? at : column;
            values[i] *= w->fine_scales[at * (SPAN_ELEMENTS / FINEST_SEGMENT) + stream];
        }
    }
}

INLINE void dot_span(streams *w, const part *p, int64_t column, int64_t count, variant v)
{
    int together = v.one_stream ? 1 : STRIP_VECTORS / 2; /* streams that share a load of x */
    const uint32_t *x = p->x + (column >> v.pairs);
    UNROLLED_FOR (group, streams_of(v) / together) {
        f32v values[STRIP_VECTORS / 2][SPAN_VECTORS];
        UNROLLED_FOR (j, together)
            decode_stream(values[j], p, w, group * together + j, column, count, v);
        UNROLLED_FOR (i, SPAN_VECTORS >> v.pairs)
            UNROLLED_FOR (row, v.rows) {
                f32v words = load(x + row * (X_WORDS / v.rows) + i * LANES);
                UNROLLED_FOR (j, together) {
                    f32v *sum = &w->sums[v.one_stream ? i % 2 : group * together + j][row];
                    *sum = multiply_add(*sum, words, values[j][i], v);
                }
            }
        if (v.rows > 2)
            __asm__("" : "+r"(x)); /* x is reloaded, as holding it would spill the sums */
    }
}

INLINE void dot_columns(streams *w, const part *p, int64_t column, int64_t end, run_fetcher *ahead,
                        variant v)
{
    int64_t bytes = streams_of(v) * SPAN_ELEMENTS * ht_element_bytes(v.dtype);
    UNROLLED_FOR (stream, streams_of(v) + v.one_stream)
        UNROLLED_FOR (row, v.rows)
            w->sums[stream][row] = splat(0);
    for (; column + SPAN_ELEMENTS <= end; column += SPAN_ELEMENTS) {
        read_ahead(ahead, bytes, v);
        dot_span(w, p, column, SPAN_ELEMENTS, v);
    }
    if (column < end) {
        read_ahead(ahead, bytes, v);
        dot_span(w, p, column, end - column, v);
    }
    UNROLLED_FOR (row, v.one_stream * v.rows)
        w->sums[0][row] += w->sums[1][row];
}

/* Leaves a vector of partial sums for each row of x and each of the rows of w from `first` on. */
INLINE void dot_streams(f32v dots[][LANES], const part *p, int64_t first, variant v)
{
    const ht_matrix *w = p->w;
    bool by_segment = p->scales && !v.fine;
    int64_t block = by_segment ? w->scales.columns.block : w->columns;
    int64_t end = by_segment ? -w->scales.columns.origin : 0;
    streams from;
    from.fine_scales = v.fine ? p->scales + first : NULL;
    UNROLLED_FOR (stream, streams_of(v))
        from.rows[stream] = w->data + ht_min(first + stream, w->rows - 1) * w->row_stride;

    int64_t bytes = w->columns * ht_element_bytes(v.dtype);
    int64_t distance = ht_max(
        streams_of(v), ht_min(READ_AHEAD_BYTES >> (63 - __builtin_clzll((uint64_t)bytes)), 32));
    run_fetcher ahead = start_run_fetcher(w->data, first + distance, bytes, w->row_stride);
    for (int64_t segment = 0, column = 0; column < w->columns; segment++, column = end) {
        end = ht_min(end + block, w->columns);
        dot_columns(&from, p, column, end, &ahead, v);
        if (by_segment) {
            UNROLLED_FOR (stream, streams_of(v))
                UNROLLED_FOR (row, v.rows) {
                    f32v *dot = &dots[row][first % LANES + stream];
                    f32v scale = splat(p->scales[segment * SPAN_ELEMENTS + first + stream]);
                    *dot = fmadd(from.sums[stream][row], scale, *dot);
                }
        } else {
            UNROLLED_FOR (stream, streams_of(v))
                UNROLLED_FOR (row, v.rows)
                    dots[row][first % LANES + stream] = from.sums[stream][row];
        }
    }
}

static void add_dots(float *totals, const f32v dots[LANES], int64_t count)
{
    store(totals, load(totals) + blend(first_lanes(count), sum_each(dots), splat(0)));
}

INLINE void dot_rows(const part *p, variant v)
{
    f32v dots[MOST_ROWS][LANES];
    for (int64_t start = 0; start < p->w->rows; start += LANES) {
        int64_t end = ht_min(start + LANES, p->w->rows);
        if (p->scales || end - start < LANES)
            memset(dots, 0, (size_t)p->rows * sizeof *dots);
        for (int64_t first = start; first < end; first += streams_of(v))
            dot_streams(dots, p, first, v);
        for (int row = 0; row < v.rows; row++)
            add_dots(p->totals + row * TOTALS_PITCH + start, dots[row], end - start);
    }
}

/* Where the columns of w are dense, each lane has a sum of its own. */

INLINE int vectors_of(variant v)
{
    return (int)ht_min(SPAN_VECTORS, SUMS / v.rows);
}

INLINE void add_columns(const part *p, int64_t first, int64_t count, run_fetcher *ahead, variant v)
{
    int64_t stride = p->w->column_stride, columns = p->w->columns;
    int64_t bytes = ht_element_bytes(v.dtype), step = 1 << v.pairs;
    const char *from = p->w->data + first * bytes;
    const uint32_t *x = p->x;
    f32v sums[MOST_ROWS][SPAN_VECTORS];
    UNROLLED_FOR (row, v.rows)
        UNROLLED_FOR (i, vectors_of(v))
            sums[row][i] = splat(0);
    for (int64_t column = 0; column < columns; column += step, from += step * stride, x++) {
        f32v values[SPAN_VECTORS];
        read_ahead(ahead, step * vectors_of(v) * LANES * bytes, v);
        if (v.pairs)
            interleave_to_bf16((u32v *)values, vectors_of(v), from, from + stride, count, v.dtype,
                               p->table);
        else
            decode_weights(values, vectors_of(v), from, count, v.dtype, p->table);
        UNROLLED_FOR (row, v.rows) {
            f32v word = (f32v)splat_bits(x[row * (X_WORDS / v.rows)]);
            UNROLLED_FOR (i, vectors_of(v))
                sums[row][i] = multiply_add(sums[row][i], word, values[i], v);
        }
    }
    UNROLLED_FOR (i, vectors_of(v)) {
        f32v scale = p->scales ? load(p->scales + first + i * LANES) : splat(1);
        UNROLLED_FOR (row, v.rows) {
            float *total = p->totals + row * TOTALS_PITCH + first + i * LANES;
            store(total, fmadd(sums[row][i], scale, load(total)));
        }
    }
}

/* Pairs need an even number of columns. */
INLINE void sweep_columns(const part *p, variant v)
{
    int64_t step = vectors_of(v) * LANES, first = 0;
    run_fetcher ahead = start_run_fetcher(
        p->w->data, p->w->columns, p->w->rows * ht_element_bytes(v.dtype), p->w->column_stride);
    for (; first + step <= p->w->rows; first += step)
        add_columns(p, first, step, &ahead, v);
    if (first < p->w->rows)
        add_columns(p, first, p->w->rows - first, &ahead, v);
}

/* Calls an INLINE `loop` with a constant variant. */
INLINE void with_constant_rows(void (*loop)(const part *p, variant v), const part *p, variant v)
{
    bool pairs = HAS_BF16_PAIRS && v.dtype != HT_F32 && v.dtype != HT_F16 && !v.fine && p->pairs;
    if (pairs)
        loop(p, (variant){true, false, MOST_ROWS, v.dtype, false});
    else if (p->rows == 1 && ht_element_bytes(v.dtype) == 2 && p->whole_rows)
        loop(p, (variant){false, false, 1, v.dtype, true}); /* memory is fastest with one stream */
    else if (p->rows == 1)
        loop(p, (variant){false, v.fine, 1, v.dtype, false});
    else if (p->rows == 2)
        loop(p, (variant){false, v.fine, 2, v.dtype, false});
    else
        loop(p, (variant){false, v.fine, MOST_ROWS, v.dtype, false});
}

INLINE void multiply_type(const part *given, ht_dtype dtype)
{
    fp8_table table; /* a copy can stay in registers */
    if (ht_is_fp8(dtype))
        table = *given->table;
    part p = *given;
    p.table = &table;
    if (!p.along_rows)
        with_constant_rows(sweep_columns, &p, (variant){.dtype = dtype});
    else if (ht_is_fp8(dtype) && (int)FINEST_SEGMENT < (int)SPAN_ELEMENTS && p.fine)
        with_constant_rows(dot_rows, &p, (variant){.fine = true, .dtype = dtype});
    else
        with_constant_rows(dot_rows, &p, (variant){.dtype = dtype});
}

/* Apart, as gcc allocates registers badly in a function of over a hundred loops. */
// clang-format off
static void multiply_f32(const part *p) { multiply_type(p, HT_F32); }
static void multiply_f16(const part *p) { multiply_type(p, HT_F16); }
static void multiply_bf16(const part *p) { multiply_type(p, HT_BF16); }
static void multiply_e4m3fn(const part *p) { multiply_type(p, HT_E4M3FN); }
static void multiply_e5m2(const part *p) { multiply_type(p, HT_E5M2); }
static void multiply_e4m3fnuz(const part *p) { multiply_type(p, HT_E4M3FNUZ); }
static void multiply_e5m2fnuz(const part *p) { multiply_type(p, HT_E5M2FNUZ); }
// clang-format on

static void multiply_in_place(const part *p)
{
    static void (*const by_type[])(const part *p) = {
        [HT_F32] = multiply_f32,
        [HT_F16] = multiply_f16,
        [HT_BF16] = multiply_bf16,
        [HT_E4M3FN] = multiply_e4m3fn,
        [HT_E5M2] = FP8_BY_TABLE ? multiply_e4m3fn : multiply_e5m2,
        [HT_E4M3FNUZ] = multiply_e4m3fnuz,
        [HT_E5M2FNUZ] = FP8_BY_TABLE ? multiply_e4m3fnuz : multiply_e5m2fnuz,
    };
    by_type[p->w->dtype](p);
}

#endif
