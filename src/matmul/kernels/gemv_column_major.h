/* Where the columns of w are dense, each lane has a sum of its own. x lies row by row, and scales
 * as [segment][row of w]. Pairs need an even number of columns. */
#ifndef HT_MATMUL_KERNELS_GEMV_COLUMN_MAJOR_H
#define HT_MATMUL_KERNELS_GEMV_COLUMN_MAJOR_H

#include "matmul/kernels/gemv_part.h"

enum {
    SWEEP_BYTES = 4096,       /* that the passes take turns on, and that are fetched ahead */
    SWEEPS_AHEAD = 3,         /* where w is one run of memory */
    FEWEST_SWEPT_COLUMNS = 8, /* each of which may be a stream for the memory system */
    MOST_SWEPT_COLUMNS = 128
};

/* Some columns of w, in one segment. */
typedef struct {
    int64_t column, columns;
    const float *scales;
    run_cursor ahead;
    weight_decoder type;
} sweep;

INLINE int vectors_of(variant v)
{
    return v.rows * SPAN_VECTORS <= MOST_SWEPT_ROWS * STRIP_VECTORS ? SPAN_VECTORS
                                                                    : SPAN_VECTORS / 2;
}

/* For `count` rows of w from `first` on, and the rows of x from `x_row` on. */
INLINE void add_columns(const part *p, sweep *s, int64_t x_row, int64_t first, int64_t count,
                        int vectors, variant v)
{
    int64_t stride = p->w->column_stride, x_pitch = p->x_pitch;
    int64_t bytes = ht_element_bytes(v.dtype), step = 1 << v.pairs;
    int lines = (int)ht_ceil_div(step * vectors * LANES * bytes, HT_CACHE_LINE);
    const char *from = p->w->data + s->column * stride +
                       (int64_t)((uint64_t)first / SPAN_ELEMENTS) * p->span_stride +
                       (first & (SPAN_ELEMENTS - 1)) * bytes;
    const uint32_t *x = p->x + x_row * x_pitch + (s->column >> v.pairs);
    f32v sums[MOST_SWEPT_ROWS][SPAN_VECTORS];
    UNROLLED_FOR (row, v.rows)
        UNROLLED_FOR (i, vectors)
            sums[row][i] = splat(0);
    for (int64_t column = 0; column < s->columns; column += step, from += step * stride, x++) {
        f32v values[SPAN_VECTORS];
        UNROLLED_FOR (line, lines)
            prefetch_line(s->ahead.at + (uintptr_t)line * HT_CACHE_LINE);
        move_cursor(&s->ahead, lines);
        if (v.pairs)
            interleave_to_bf16((u32v *)values, vectors, from, from + stride, count, v.dtype,
                               &s->type.table);
        else
            decode_part(values, vectors, from, count, &s->type, v);
        UNROLLED_FOR (row, v.rows) {
            f32v word = (f32v)splat_bits(x[row * x_pitch]);
            UNROLLED_FOR (i, vectors)
                sums[row][i] = add_products(sums[row][i], word, values[i], v.pairs);
        }
    }
    float *totals = p->totals + x_row * p->totals_pitch + first;
    int64_t pitch = p->totals_pitch;
    UNROLLED_FOR (i, vectors) {
        f32v scale = s->scales ? load(s->scales + first + i * LANES) : splat(1);
        UNROLLED_FOR (row, v.rows) {
            float *total = totals + row * pitch + i * LANES;
            store(total, fmadd(sums[row][i], scale, load(total)));
        }
    }
}

/* It orders the sums, so it must not depend on how w is cut into bands. */
INLINE int64_t columns_to_sweep(const ht_matrix *w, int64_t all_rows)
{
    int64_t bytes = ht_min(ht_abs(w->column_stride), all_rows * ht_element_bytes(w->dtype));
    return 2 * ht_clamp(SWEEP_BYTES / 2 / ht_max(bytes, 1), FEWEST_SWEPT_COLUMNS / 2,
                        MOST_SWEPT_COLUMNS / 2);
}

/* The runs that come a sweep or more later. Panels follow each other as one run. */
INLINE run_cursor cursor_after(const part *p, const sweep *s, int64_t distance, variant v)
{
    const ht_matrix *w = p->w;
    int64_t bytes = ht_element_bytes(v.dtype), stride = w->column_stride;
    bool is_one_run = stride == SPAN_ELEMENTS * bytes;
    distance *= is_one_run ? SWEEPS_AHEAD : 1;
    return start_cursor((uintptr_t)w->data + (uintptr_t)(s->column + distance) * (uintptr_t)stride,
                        is_one_run ? stride : w->rows * bytes, stride,
                        (vectors_of(v) * LANES << v.pairs) * bytes, p->passes);
}

INLINE bool sweep_all(const part *p, void *unused, variant v)
{
    (void)unused;
    const ht_matrix *w = p->w;
    int64_t most = p->swept_columns, step = vectors_of(v) * LANES, x_rows = p->passes * v.rows;
    ht_scale_axis along = p->scales ? w->scales.columns : (ht_scale_axis){0};
    sweep s;
    start_decoder(&s.type, p, v);
    s.column = 0;
    for (int64_t segment = 0; s.column < w->columns; segment++) {
        s.scales = p->scales ? p->scales + segment * p->scales_pitch : NULL;
        for (int64_t end = ht_elements_before(along, segment + 1, w->columns); s.column < end;
             s.column += s.columns) {
            s.columns = ht_min(end - s.column, most);
            s.ahead = cursor_after(p, &s, most, v);
            int64_t first = 0;
            for (; first + step <= w->rows; first += step)
                for (int64_t row = 0; row < x_rows; row += v.rows)
                    add_columns(p, &s, row, first, step, vectors_of(v), v);
            for (; first < w->rows; first += 2 * LANES)
                for (int64_t row = 0; row < x_rows; row += v.rows)
                    add_columns(p, &s, row, first, ht_min(w->rows - first, 2 * LANES), 2, v);
        }
    }
    return has_seen_nan(s.type.watch);
}

// clang-format off
static bool sweep_f32(const part *p, void *s) { return with_constant_variant(sweep_all, p, s, HT_F32, false); }
static bool sweep_f16(const part *p, void *s) { return with_constant_variant(sweep_all, p, s, HT_F16, false); }
static bool sweep_bf16(const part *p, void *s) { return with_constant_variant(sweep_all, p, s, HT_BF16, false); }
static bool sweep_e4m3fn(const part *p, void *s) { return with_constant_variant(sweep_all, p, s, HT_E4M3FN, false); }
static bool sweep_e5m2(const part *p, void *s) { return with_constant_variant(sweep_all, p, s, HT_E5M2, false); }
static bool sweep_e4m3fnuz(const part *p, void *s) { return with_constant_variant(sweep_all, p, s, HT_E4M3FNUZ, false); }
static bool sweep_e5m2fnuz(const part *p, void *s) { return with_constant_variant(sweep_all, p, s, HT_E5M2FNUZ, false); }
// clang-format on

/* Returns whether a NaN among the weights was taken for a number. */
static bool sweep_columns(const part *p)
{
    static typed_loop *const by_type[] = LOOPS_BY_TYPE(sweep);
    return by_type[p->w->dtype](p, NULL);
}

#endif
