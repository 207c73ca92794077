/* What GEMV's two inner loops share. Each adds the products of a part of w to rows of totals. The
 * rows of x come in passes, as many as the registers hold, and each pass decodes w again. */
#pragma once

#include "formats/weights/codes.h"
#include "matmul/kernels/gemv.h"
#include "vector/tile.h"

enum {
    SUMS = 4 * PRODUCT_VECTORS, /* vectors of them, in the row-major loop's registers */
    ROW_MAJOR_ROWS = 4,         /* in a pass */
    MOST_PASS_ROWS = HT_MR,
    MOST_STAGED_ROWS = HT_GEMV_ROWS + MOST_PASS_ROWS, /* the last pass is filled with repeats */
    FINE_GROUP = HT_FINEST_SCALE_GROUP
};

typedef struct gemv_part {
    bool is_row_major;
    bool pairs; /* x is bf16 */
    bool fine;  /* scale groups are a span at most, so their scales go on the weights */
    int rows, passes;
    const uint32_t *x;
    int64_t x_pitch; /* the words of one row */
    const ht_weight_matrix *w;
    int64_t all_rows;
    const float *scales; /* NULL, or those of the groups */
    int64_t scales_pitch;
    float *totals;
    int64_t totals_pitch;
} gemv_part;

/* Both return whether a NaN among the weights was taken for a number. */
bool HT_HERE(ht_gemv_row_major)(const gemv_part *part);
bool HT_HERE(ht_gemv_column_major)(const gemv_part *part);

/* All are constants once inlined. */
typedef struct {
    ht_weight_format format;
    bool pairs, fine;
    int rows;
    int streams; /* for the row-major loop */
} variant;

/* Decoding FP8 takes registers. */
INLINE int most_pass_rows(ht_weight_format format, bool is_row_major)
{
    if (is_row_major)
        return ROW_MAJOR_ROWS;
    return !is_fp8_format(format) ? MOST_PASS_ROWS : SUMS >= 16 ? 5 : 4;
}

/* With fewer registers, three rows would wait on their sums for as long as four take. */
INLINE int pass_rows_for(int64_t rows)
{
    return rows == 3 && SUMS < 16 ? 4 : (int)rows;
}

/* Without a table, FP8 takes longer to make into bf16 than its dots save. */
INLINE bool may_pair(ht_weight_format format)
{
    return loads_as_bf16(format) && !loads_mixed(format);
}

INLINE bool may_be_fine(ht_weight_format format)
{
    return ht_weight_formats[format].bytes == 1 && (int)FINE_GROUP <= (int)SPAN_ELEMENTS;
}

typedef void variant_loop(void *state, variant v);

INLINE void with_rows(variant_loop *loop, void *state, const gemv_part *p, variant v,
                      bool is_row_major, int rows)
{
    if (rows <= most_pass_rows(v.format, is_row_major) && pass_rows_for(rows) == rows &&
        p->rows == rows)
        loop(state, (variant){v.format, v.pairs, v.fine, rows, 0});
}

INLINE void with_constant_rows(variant_loop *loop, void *state, const gemv_part *p, variant v,
                               bool is_row_major)
{
    with_rows(loop, state, p, v, is_row_major, 1);
    with_rows(loop, state, p, v, is_row_major, 2);
    with_rows(loop, state, p, v, is_row_major, 3);
    with_rows(loop, state, p, v, is_row_major, 4);
    with_rows(loop, state, p, v, is_row_major, 5);
    with_rows(loop, state, p, v, is_row_major, MOST_PASS_ROWS);
}

INLINE void with_constant_variant(variant_loop *loop, void *state, const gemv_part *p,
                                  ht_weight_format format, bool is_row_major)
{
    if (!(ht_weight_formats[format].axes & (is_row_major ? HT_ALONG_K : HT_ALONG_N)) ||
        (ht_is_pair_format(format) && !may_pair(format)))
        return;
    if (may_pair(format) && p->pairs)
        with_constant_rows(loop, state, p, (variant){format, .pairs = true}, is_row_major);
    else if (is_row_major && may_be_fine(format) && p->fine)
        with_constant_rows(loop, state, p, (variant){format, .fine = true}, is_row_major);
    else
        with_constant_rows(loop, state, p, (variant){.format = format}, is_row_major);
}

/* A place in evenly spaced runs of memory. Each pass moves it on, so that all of them prefetch. */
typedef struct {
    uintptr_t at, end;
    uintptr_t gap, stride;
    uintptr_t pace; /* bytes for each prefetch */
} run_cursor;

/* The loop prefetches once for each line, or for each `used` bytes if that is less. */
INLINE run_cursor start_cursor(uintptr_t run, int64_t bytes, int64_t stride, int64_t used,
                               int passes)
{
    return (run_cursor){run, bytes == stride ? UINTPTR_MAX : run + (uintptr_t)bytes,
                        (uintptr_t)(stride - bytes), (uintptr_t)stride,
                        (uintptr_t)ht_ceil_div(ht_min(used, HT_CACHE_LINE), passes)};
}

INLINE void prefetch_line(uintptr_t address)
{
    ht_prefetch(NULL, (int64_t)address);
}

INLINE void move_cursor(run_cursor *ahead, int lines)
{
    ahead->at += (uintptr_t)lines * ahead->pace;
    if (__builtin_expect(ahead->at >= ahead->end, false)) {
        ahead->at = ahead->end + ahead->gap;
        ahead->end += ahead->stride;
    }
}
