#include "matmul/kernels/gemv.h"

#include "matmul/kernels/gemv_column_major.h"
#include "matmul/kernels/gemv_row_major.h"
#include "matmul/kernels/gemv_staging.h"
#include "matmul/kernels/gemv_underflow.h"

static bool is_panels(const part *p)
{
    return !p->along_rows && p->span_stride != SPAN_ELEMENTS * p->w->row_stride;
}

/* `first` is a whole number of spans, where w is in panels. */
static ht_matrix some_rows(const part *p, int64_t first, int64_t rows)
{
    ht_matrix some = ht_matrix_rows(p->w, first, ht_min(p->w->rows - first, rows));
    if (is_panels(p))
        some.data = p->w->data + first / SPAN_ELEMENTS * p->span_stride;
    return some;
}

static bool multiply_in_place(const part *p)
{
    return p->along_rows ? dot_rows(p) : sweep_columns(p);
}

/* Reads w as f32 in the same orientation, a few rows at a time. */
static void multiply_staged(const part *p, const route *way)
{
    part staged = *p;
    float *values = way->space->staged;
    int64_t pitch = ht_round_up(p->w->columns, LANES);
    int64_t step = way->along_rows ? STAGED_FLOATS / pitch : SPAN_ELEMENTS;
    for (int64_t first = 0; first < p->w->rows; first += step, staged.totals += step) {
        ht_matrix from = some_rows(p, first, step);
        if (!way->along_rows)
            from = ht_transposed(&from);
        ht_matrix read =
            ht_f32_matrix(values, from.rows, from.columns, way->along_rows ? pitch : step);
        HT_HERE(ht_matrix_kernels).read(values, way->along_rows ? pitch : step, &from);
        if (!way->along_rows)
            read = ht_transposed(&read);
        staged.w = &read;
        staged.span_stride = 0;
        multiply_in_place(&staged);
    }
}

static void mix_floats(float *values, int64_t count, bool undoes)
{
    for (int64_t at = 0; at < count; at += 2 * LANES) {
        f32v pair[] = {load(values + at), load(values + at + LANES)};
        (undoes ? unmix_pair : mix_pair)(pair);
        store_floats(values + at, pair, (span){2, LANES});
    }
}

/* As [segment][row], with rows padded to whole spans. Returns that pitch. */
static int64_t read_row_scales(float *scales, const ht_matrix *w)
{
    int64_t pitch = ht_round_up(w->rows, SPAN_ELEMENTS);
    if (pitch > w->rows)
        memset(scales, 0,
               (size_t)(ht_scales_used(w->scales.columns, w->columns) * pitch) * sizeof(float));
    read_segment_scales(scales, pitch, w);
    return pitch;
}

static void read_scales(part *p, float *scales)
{
    const ht_matrix *w = p->w;
    ht_matrix grid = ht_scales_of(w);
    p->scales = scales;
    if (!p->along_rows) {
        p->scales_pitch = read_row_scales(scales, w);
        if (decodes_mixed(w->dtype))
            mix_floats(scales, grid.columns * p->scales_pitch, false);
        return;
    }
    p->scales_pitch = grid.columns;
    if (grid.dtype == HT_F32 && ht_has_dense_rows(&grid) &&
        ((uintptr_t)grid.data | (uintptr_t)grid.row_stride) % sizeof(float) == 0) {
        p->scales = (const float *)grid.data;
        p->scales_pitch = grid.row_stride / (int64_t)sizeof(float);
        return;
    }
    grid = ht_in_one_row(&grid);
    HT_HERE(ht_matrix_kernels).read(scales, grid.columns, &grid);
}

/* How many rows of w the loop should take at a time: as many as have room for their scales. Long
 * panels are each one run of memory. */
static int64_t rows_at_once(const part *p, const route *way)
{
    const ht_matrix *w = p->w;
    if (is_panels(p) && w->columns > p->swept_columns)
        return SPAN_ELEMENTS;
    if (way->scales != ON_SEGMENTS)
        return w->rows;
    int64_t room = MOST_COLUMNS / ht_scales_used(w->scales.columns, w->columns);
    if (!p->along_rows)
        return room / SPAN_ELEMENTS * SPAN_ELEMENTS;
    return ht_scales_used(w->scales.rows, w->rows) < room ? w->rows : room;
}

/* Returns whether a NaN among the weights was taken for a number. */
static bool multiply_part(const part *p, const route *way)
{
    if (!way->in_place) {
        multiply_staged(p, way);
        return false;
    }
    int64_t step = rows_at_once(p, way);
    if (step >= p->w->rows && way->scales != ON_SEGMENTS)
        return multiply_in_place(p);
    bool missed_nan = false;
    part inner = *p;
    for (int64_t first = 0; first < p->w->rows; first += step) {
        ht_matrix some = some_rows(p, first, step);
        inner.w = &some;
        inner.totals = p->totals + first;
        if (way->scales == ON_SEGMENTS)
            read_scales(&inner, way->space->scales);
        missed_nan |= multiply_in_place(&inner);
    }
    return missed_nan;
}

/* An even share of w's columns, in whole spans, that the workspace has room for. */
static int64_t columns_at_once(const part *p, const route *way)
{
    int64_t columns = p->w->columns;
    if (columns <= MOST_SWEPT_COLUMNS)
        return MOST_SWEPT_COLUMNS;
    int64_t most = ht_min(X_WORDS / (p->passes * p->rows) << p->pairs, MOST_COLUMNS);
    if (!way->in_place)
        most = ht_min(most, STAGED_FLOATS / (way->along_rows ? STREAMS : SPAN_ELEMENTS));
    if (way->scales == ON_SEGMENTS && !way->along_rows) {
        int64_t rows = is_panels(p) ? SPAN_ELEMENTS : WIDTH;
        most = ht_min(most,
                      (MOST_COLUMNS / rows - 1) * ht_min(p->w->scales.columns.block, MOST_COLUMNS));
    }
    int64_t spans = ht_ceil_div(columns, SPAN_ELEMENTS);
    return ht_ceil_div(spans, ht_ceil_div(spans, most / SPAN_ELEMENTS)) * SPAN_ELEMENTS;
}

static void write_sums(float *sums, int64_t pitch, int64_t rows, const part *p, const route *way)
{
    const ht_matrix *w = p->w;
    bool scaled = way->scales == ON_TOTALS && w->columns > 0;
    if (scaled)
        read_row_scales(way->space->scales, w);
    for (int64_t row = 0, columns = w->rows; row < rows; row++) {
        float *totals = p->totals + row * p->totals_pitch, *to = sums + row * pitch;
        if (is_mixed(w, way) && !way->along_rows)
            mix_floats(totals, columns, true);
        for (int64_t first = 0; first < columns; first += LANES) {
            int64_t count = ht_min(columns - first, LANES);
            f32v total = load(totals + first);
            if (scaled)
                total = fmadd(total, load(way->space->scales + first), splat(0));
            if (way->repairs) {
                f32v old = load_first(to + first, count);
                total = blend(is_finite(old), old, total);
            }
            store_first(to + first, total, count);
        }
    }
}

/* For as many rows of x and of w as the totals hold. Returns what multiply_part does. */
static bool multiply_block(float *sums, int64_t pitch, const ht_few_rows *x, part *p,
                           const route *way)
{
    const ht_matrix *w = p->w;
    p->totals_pitch = ht_round_up(w->rows, SPAN_ELEMENTS) + LANES;
    for (int64_t at = 0; at < p->passes * p->rows * p->totals_pitch; at += LANES)
        store(p->totals + at, splat(0));
    /* The last of an odd number of swept columns has nothing to be paired with. */
    bool missed_nan = false, pairs = p->pairs;
    int64_t paired = pairs && !p->along_rows ? w->columns & -2 : w->columns;
    for (int64_t column = 0, most = columns_at_once(p, way), step; column < w->columns;
         column += step) {
        p->pairs = pairs && column < paired;
        step = column < paired ? ht_min(paired - column, most) : 1;
        ht_matrix some;
        if (step < w->columns) {
            some = ht_submatrix(w, 0, w->rows, column, step);
            p->w = &some;
        }
        stage_x(p, x, column, way);
        missed_nan |= multiply_part(p, way);
        p->w = w;
    }
    p->pairs = pairs;
    write_sums(sums, pitch, x->rows, p, way);
    return missed_nan;
}

/* The sums of each row of w that has a NaN, in a type with no infinity. */
static void mark_nans(float *sums, int64_t pitch, int64_t rows, const part *p, float *staged)
{
    int64_t step = STAGED_FLOATS / SPAN_ELEMENTS;
    for (int64_t first = 0; first < p->w->rows; first += SPAN_ELEMENTS) {
        ht_matrix some = some_rows(p, first, SPAN_ELEMENTS), codes = without_scales(&some);
        for (int64_t column = 0; column < codes.columns; column += step) {
            some =
                ht_submatrix(&codes, 0, codes.rows, column, ht_min(codes.columns - column, step));
            HT_HERE(ht_matrix_kernels).read(staged, step, &some);
            for (int64_t i = 0; i < some.rows; i++)
                if (!are_finite(staged + i * step, 0, 1, some.columns))
                    for (int64_t row = 0; row < rows; row++)
                        sums[row * pitch + first + i] = NAN;
        }
    }
}

/* Sums of codes may overflow where those of scaled values do not, and so may x as it is staged. */
static void multiply_safely(float *sums, int64_t pitch, const ht_few_rows *x, part *p,
                            const route *way)
{
    bool in_fives = !p->along_rows && x->rows % MOST_SWEPT_ROWS == 0;
    p->passes = (int)(in_fives ? x->rows / MOST_SWEPT_ROWS : ht_ceil_div(x->rows, PASS_ROWS));
    p->rows = pass_rows_for(p->passes == 1 ? x->rows : ht_ceil_div(x->rows, p->passes));
    bool may_overflow =
        (way->scales != NO_SCALES && way->scales != ON_READING) || is_mixed(p->w, way);
    if (multiply_block(sums, pitch, x, p, way))
        mark_nans(sums, pitch, x->rows, p, way->space->staged);
    if (x->may_be_tiny && (way->scales == ON_TOTALS || way->scales == ON_SEGMENTS))
        mark_underflows(sums, pitch, x, p->w, way->space->staged);
    if (!may_overflow || are_finite(sums, pitch, x->rows, p->w->rows))
        return;
    part plain = *p;
    plain.pairs = plain.fine = false;
    multiply_block(sums, pitch, x, &plain,
                   &(route){way->space, way->along_rows, .scales = ON_READING, .repairs = true});
}

static void multiply_weights(float *sums, int64_t pitch, const ht_few_rows *x, const ht_matrix *w,
                             ht_band band, void *scratch)
{
    workspace *space = scratch;
    route way = choose_route(w, space);
    part all = {.along_rows = way.along_rows,
                .pairs = x->is_bf16 && suits_pairs(w, &way),
                .fine = way.scales == ON_SEGMENTS && has_fine_segments(w),
                .x = space->x,
                .w = w,
                .span_stride = band.panel_bytes ? band.panel_bytes
                                                : SPAN_ELEMENTS * ht_element_bytes(w->dtype),
                .swept_columns = columns_to_sweep(w, band.all_rows),
                .totals = space->totals};

    for (int64_t first = 0; first < w->rows; first += WIDTH) {
        ht_matrix some;
        if (WIDTH < w->rows) {
            all.w = w;
            some = some_rows(&all, first, WIDTH);
            all.w = &some;
        }
        for (int64_t row = 0; row < x->rows; row += MOST_ROWS) {
            ht_few_rows group = {x->values + row * x->pitch, x->pitch,
                                 ht_min(x->rows - row, MOST_ROWS), x->is_bf16, x->may_be_tiny};
            multiply_safely(sums + row * pitch + first, pitch, &group, &all, &way);
        }
    }
}

static void multiply(float *sums, int64_t sums_pitch, const float *x, int64_t x_pitch, int64_t rows,
                     const ht_matrix *w, void *scratch)
{
    multiply_weights(sums, sums_pitch, &(ht_few_rows){x, x_pitch, rows, false, false}, w,
                     (ht_band){.all_rows = w->rows}, scratch);
}

const ht_few_rows_kernels HT_HERE(ht_few_rows_kernels) = {.multiply = multiply,
                                                          .multiply_weights = multiply_weights};
