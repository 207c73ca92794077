/* What the two inner loops of few_rows.c share. Each adds the products of a part of w, decoded in
 * registers, to rows of totals. It goes over each short piece of w once for each pass of x. */
#ifndef HT_MATMUL_KERNELS_GEMV_PART_H
#define HT_MATMUL_KERNELS_GEMV_PART_H

#include "formats/kernels/scale_groups.h"
#include "formats/weights/mixed.h"

enum {
    PASS_ROWS = 4, /* of x, that share one decoding of w */
    MOST_SWEPT_ROWS = STRIP_VECTORS == 4 ? 5 : PASS_ROWS,
    MOST_PASSES = 4,
    SUMS = 4 * STRIP_VECTORS, /* vectors of them, in registers */
    FINEST_SEGMENT = 32
};

typedef struct {
    bool along_rows; /* which of the two loops */
    bool pairs;      /* x is bf16 */
    bool fine;       /* segments are a span at most, so their scales go on the weights */
    int rows, passes;
    const uint32_t *x;
    int64_t x_pitch; /* the words of one row */
    const ht_matrix *w;
    int64_t span_stride; /* from one span of w's rows to the next, where its columns are dense */
    int64_t swept_columns;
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
    int streams; /* for dots */
} variant;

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

/* A place in evenly spaced runs of memory. Each pass moves it on, so that all of them fetch. */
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

INLINE void prefetch_line(uintptr_t address)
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

INLINE bool may_be_fine(ht_dtype dtype)
{
    return ht_is_fp8(dtype) && (int)FINEST_SEGMENT <= (int)SPAN_ELEMENTS;
}

typedef bool inline_loop(const part *p, void *state, variant v);

/* With fewer registers, three rows would wait on their sums for as long as four take. */
INLINE int pass_rows_for(int64_t rows)
{
    return rows == 3 && SUMS < 16 ? PASS_ROWS : (int)rows;
}

INLINE bool with_constant_rows(inline_loop *loop, const part *p, void *state, variant v,
                               bool along_rows)
{
    if (p->rows == 1)
        return loop(p, state, (variant){v.pairs, v.fine, 1, v.dtype, 0});
    if (p->rows == 2)
        return loop(p, state, (variant){v.pairs, v.fine, 2, v.dtype, 0});
    if (pass_rows_for(3) == 3 && p->rows == 3)
        return loop(p, state, (variant){v.pairs, v.fine, 3, v.dtype, 0});
    if (!along_rows && MOST_SWEPT_ROWS > PASS_ROWS && p->rows > PASS_ROWS)
        return loop(p, state, (variant){v.pairs, v.fine, MOST_SWEPT_ROWS, v.dtype, 0});
    return loop(p, state, (variant){v.pairs, v.fine, PASS_ROWS, v.dtype, 0});
}

INLINE bool with_constant_variant(inline_loop *loop, const part *p, void *state, ht_dtype dtype,
                                  bool along_rows)
{
    if (HAS_BF16_PAIRS && (dtype == HT_BF16 || (WIDENS_BY_TABLE && ht_is_fp8(dtype))) && p->pairs)
        return with_constant_rows(loop, p, state, (variant){.pairs = true, .dtype = dtype},
                                  along_rows);
    if (along_rows && may_be_fine(dtype) && p->fine)
        return with_constant_rows(loop, p, state, (variant){.fine = true, .dtype = dtype},
                                  along_rows);
    return with_constant_rows(loop, p, state, (variant){.dtype = dtype}, along_rows);
}

/* Each type has a function of its own, as gcc allocates registers badly in one of many loops. */
typedef bool typed_loop(const part *p, void *state);

/* A table tells the FP8 types apart, but for their NaN. */
#define LOOPS_BY_TYPE(name)                                                                        \
    {                                                                                              \
        [HT_F32] = name##_f32, [HT_F16] = name##_f16, [HT_BF16] = name##_bf16,                     \
        [HT_E4M3FN] = name##_e4m3fn, [HT_E5M2] = WIDENS_BY_TABLE ? name##_e4m3fn : name##_e5m2,    \
        [HT_E4M3FNUZ] = name##_e4m3fnuz,                                                           \
        [HT_E5M2FNUZ] = WIDENS_BY_TABLE ? name##_e4m3fnuz : name##_e5m2fnuz                        \
    }

#endif
