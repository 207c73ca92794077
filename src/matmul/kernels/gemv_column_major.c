/* GEMV where the columns of w are dense, as in panels. Each lane has a sum of its own. x lies row
 * by row, and scales as [scale group][row of w].
 *
 * K is taken in sweeps. A sweep goes across all the rows of w, and sums in registers. */
#include "matmul/kernels/gemv_part.h"

enum {
    CLOSE_BYTES = 12 << 10, /* of a panel, that the passes take turns on */
    AHEAD_BYTES = 8 << 10,  /* of one that a single pass goes down */
    SWEEP_BYTES = 4 << 10,  /* of wider weights */
    MOST_SWEPT_COLUMNS = 128
};

typedef struct {
    const gemv_part *part;
    int64_t span_stride; /* from one span of w's rows to the next */
    bool is_one_run;     /* each span's codes are */
    int64_t sweep_columns;
    bool has_missed_nan;
} job;

/* Some columns of w, in one scale group. */
typedef struct {
    const char *data;
    int64_t column, columns, stride, span_stride;
    const float *scales;
    run_cursor ahead;
    code_reader reader;
} sweep;

INLINE int vectors_of(variant v)
{
    return SUMS >= 16 || v.rows <= 2 ? SPAN_VECTORS : SPAN_VECTORS / 2;
}

/* A small tile has two sets of sums, which take turns, to hide their latency. */
INLINE int sets_of(variant v)
{
    return SUMS >= 16 && v.rows <= 2 ? 2 : 1;
}

/* One step, `left` columns before the sweep's end. */
INLINE void add_step(f32v sums[][SPAN_VECTORS], sweep *s, code_run run, const uint32_t *x,
                     int64_t x_pitch, int64_t left, variant v)
{
    static const char zeros[2 * SPAN_ELEMENTS] = {0}; /* to pair an odd last column with */
    int lines =
        (int)ht_ceil_div(ht_code_bytes(v.format, run.vectors * LANES << v.pairs), HT_CACHE_LINE);
    UNROLLED_FOR (line, lines)
        prefetch_line(s->ahead.at + (uintptr_t)line * HT_CACHE_LINE);
    move_cursor(&s->ahead, lines);
    f32v values[SPAN_VECTORS];
    run.next = left > 1 ? run.at + s->stride : zeros;
    run.is_odd = !v.pairs && (s->columns - left) & 1;
    load_codes(values, run, v.pairs ? AS_BF16_STEPS : AS_MIXED_F32, &s->reader);
    UNROLLED_FOR (i, (v.rows > 1) * run.vectors)
        values[i] = in_register(values[i]);
    UNROLLED_FOR (row, v.rows) {
        f32v word = (f32v)splat_bits(x[row * x_pitch]);
        UNROLLED_FOR (i, run.vectors)
            sums[row][i] = add_products(sums[row][i], word, values[i], v.pairs);
    }
}

/* For `count` rows of w from `first` on, and a pass of x. */
INLINE void add_tile(const gemv_part *p, sweep *s, int64_t x_row, int64_t first, int64_t count,
                     int vectors, variant v)
{
    const int sets = sets_of(v), step = 1 << v.pairs;
    int64_t lane_bytes = ht_code_bytes(v.format, ht_is_pair_format(v.format) ? 2 : 1),
            x_pitch = p->x_pitch;
    code_run run = {v.format, vectors, count,
                    .at = s->data + (int64_t)((uint64_t)first / SPAN_ELEMENTS) * s->span_stride +
                          (first & (SPAN_ELEMENTS - 1)) * lane_bytes};
    const uint32_t *x = p->x + x_row * x_pitch + (s->column >> v.pairs);
    f32v sums[MOST_PASS_ROWS * 2][SPAN_VECTORS];
    UNROLLED_FOR (row, sets * v.rows)
        UNROLLED_FOR (i, vectors)
            sums[row][i] = splat(0);
    for (int64_t left = s->columns; left > 0; left -= sets * step, x += sets) {
        add_step(sums, s, run, x, x_pitch, left, v);
        run.at += step * s->stride;
        if (sets == 1 || left <= step)
            continue;
        add_step(sums + v.rows, s, run, x + 1, x_pitch, left - step, v);
        run.at += step * s->stride;
    }
    UNROLLED_FOR (row, (sets - 1) * v.rows)
        UNROLLED_FOR (i, vectors)
            sums[row][i] += sums[v.rows + row][i];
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

/* Panels follow each other as one run. Other weights are prefetched a sweep ahead. */
INLINE run_cursor cursor_after(const job *j, const sweep *s, variant v)
{
    const gemv_part *p = j->part;
    const ht_matrix *w = &p->w->codes;
    uintptr_t distance = !j->is_one_run  ? (uintptr_t)j->sweep_columns * (uintptr_t)w->column_stride
                         : p->passes > 1 ? CLOSE_BYTES
                                         : AHEAD_BYTES;
    return start_cursor((uintptr_t)s->data + distance,
                        j->is_one_run ? w->column_stride : ht_code_bytes(v.format, w->rows),
                        w->column_stride, ht_code_bytes(v.format, vectors_of(v) * LANES << v.pairs),
                        p->passes);
}

INLINE void sweep_variant(void *state, variant v)
{
    job *j = state;
    const gemv_part *p = j->part;
    const ht_matrix *w = &p->w->codes;
    int64_t step = vectors_of(v) * LANES, x_rows = p->passes * v.rows;
    ht_scale_axis along = p->scales ? w->scales.columns : (ht_scale_axis){0};
    sweep s;
    start_reader(&s.reader, v.format, p->w->format);
    s.column = 0;
    s.stride = w->column_stride;
    s.span_stride = j->span_stride;
    for (int64_t group = 0; s.column < w->columns; group++) {
        s.scales = p->scales ? p->scales + group * p->scales_pitch : NULL;
        for (int64_t end = ht_elements_before(along, group + 1, w->columns); s.column < end;
             s.column += s.columns) {
            s.columns = ht_min(end - s.column, j->sweep_columns);
            s.data = w->data + s.column * w->column_stride;
            s.ahead = cursor_after(j, &s, v);
            int64_t first = 0;
            for (; first + step <= w->rows; first += step)
                for (int64_t row = 0; row < x_rows; row += v.rows)
                    add_tile(p, &s, row, first, step, vectors_of(v), v);
            for (; first < w->rows; first += 2 * LANES)
                for (int64_t row = 0; row < x_rows; row += v.rows)
                    add_tile(p, &s, row, first, ht_min(w->rows - first, 2 * LANES), 2, v);
        }
    }
    j->has_missed_nan = has_missed_nan(&s.reader);
}

INLINE void sweep_all(void *state, ht_weight_format format)
{
    with_constant_variant(sweep_variant, state, ((const job *)state)->part, format, false);
}
COMPILE_PER_FORMAT(sweep_all)

/* It orders the sums, so it must not depend on how w is cut into bands. It is even. */
static int64_t columns_to_sweep(const job *j)
{
    const gemv_part *p = j->part;
    int64_t stride = p->w->codes.column_stride;
    if (j->is_one_run) {
        bool goes_over_once =
            p->passes == 1 && vectors_of((variant){.rows = p->rows}) == SPAN_VECTORS;
        return goes_over_once ? INT32_MAX - 1 : CLOSE_BYTES / stride;
    }
    int64_t bytes = ht_min(ht_abs(stride), ht_code_bytes(p->w->format, p->all_rows));
    /* Each column is a stream for the memory system, which likes few. More repay adding to the
     * totals. */
    bool is_light = p->pairs ? !is_fp8_format(p->w->format) : p->w->format == HT_F32_CODES;
    int64_t fewest = p->rows > 2 ? 8 << p->pairs : is_light ? 4 : 8;
    return ht_clamp(SWEEP_BYTES / ht_max(bytes, 1), fewest, MOST_SWEPT_COLUMNS) & -2;
}

bool HT_HERE(ht_gemv_column_major)(const gemv_part *p)
{
    const ht_weight_matrix *w = p->w;
    int64_t span_bytes = ht_code_bytes(w->format, SPAN_ELEMENTS);
    job j = {p, w->panel_bytes ? w->panel_bytes : span_bytes,
             .is_one_run = w->codes.column_stride == span_bytes};
    j.sweep_columns = columns_to_sweep(&j);
    sweep_all_by_format(&j, w->format);
    return j.has_missed_nan;
}
