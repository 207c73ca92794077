/* What the two inner loops of few_rows.c share. Each adds the products of a part of w, decoded in
 * registers, to rows of totals. It goes over each short piece of w once for each pass of x's rows.
 */
#ifndef HT_KERNELS_VECTOR_FEW_ROWS_PART_H
#define HT_KERNELS_VECTOR_FEW_ROWS_PART_H

#include "kernels/vector/mixed.h"
#include "kernels/vector/segments.h"

enum {
    PASS_ROWS = 4, /* of x, that share one decoding of w */
    MOST_PASSES = 4,
    SUMS = 4 * STRIP_VECTORS, /* vectors of them, in registers */
    FINEST_SEGMENT = 32
};

typedef struct {
    bool along_rows; /* which of the two loops */
    bool pairs;      /* x is bf16 */
    bool fine;       /* segments are shorter than a span, so their scales go on the weights */
    int rows, passes;
    const uint32_t *x;
    int64_t x_pitch; /* the words of one row */
    const ht_matrix *w;
    int64_t span_stride; /* from one span of w's rows to the next, where its columns are dense */
    const float *scales; /* NULL, or those of the segments */
    int64_t scales_pitch;
    float *totals;
    int64_t totals_pitch;
} part;

/* All are constants once inlined. */
typedef struct {
    bool pairs, fine;
    int rows;
    ht_dtype dtype;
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

typedef struct {
    fp8_table table; /* a copy can stay in registers */
    nan_watch watch;
} weight_decoder;

INLINE void start_decoder(weight_decoder *type, const part *p, variant v)
{
    if (ht_is_fp8(v.dtype))
        fill_fp8_table(&type->table, p->w->dtype);
    type->watch = start_watch();
}

INLINE void decode_part(f32v *values, int vectors, const char *from, int64_t count,
                        weight_decoder *type, variant v)
{
    if (decodes_mixed(v.dtype))
        decode_mixed(values, vectors, from, count, v.dtype, &type->watch);
    else
        decode_weights(values, vectors, from, count, v.dtype, &type->table);
}

/* A place in evenly spaced runs of memory. It moves on with each pass, so that all of them fetch.
 */
typedef struct {
    uintptr_t at, end;
    uintptr_t gap, stride;
    uintptr_t pace; /* bytes for each fetch */
} run_cursor;

/* The loop fetches once for each line, or for each `fetched` bytes if that is less. */
INLINE run_cursor start_cursor(uintptr_t run, int64_t bytes, int64_t stride, int64_t fetched,
                               int passes)
{
    return (run_cursor){run, bytes == stride ? UINTPTR_MAX : run + (uintptr_t)bytes,
                        (uintptr_t)(stride - bytes), (uintptr_t)stride,
                        (uintptr_t)ht_ceil_div(ht_min(fetched, HT_CACHE_LINE), passes)};
}

INLINE void fetch_line(uintptr_t address)
{
    ht_prefetch(NULL, (int64_t)address);
}

INLINE void move_cursor(run_cursor *ahead, int fetches)
{
    ahead->at += (uintptr_t)fetches * ahead->pace;
    if (__builtin_expect(ahead->at >= ahead->end, false)) {
        ahead->at = ahead->end + ahead->gap;
        ahead->end += ahead->stride;
    }
}

#endif
