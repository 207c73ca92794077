#include "kernels/few_rows.h"

#include "kernels/vector/few_rows_dots.h"
#include "kernels/vector/few_rows_sweeps.h"

/* What the workspace holds at a time. */
enum {
    MOST_ROWS = MOST_PASSES * PASS_ROWS, /* of x */
    X_WORDS = 32768,
    WIDTH = 2048,         /* rows of w */
    MOST_COLUMNS = 16384, /* of w, and scales */
    STAGED_FLOATS = 8192
};

typedef struct {
    uint32_t x[X_WORDS + MOST_ROWS * LANES];
    float totals[MOST_ROWS * (WIDTH + LANES)];
    float scales[MOST_COLUMNS + SPAN_ELEMENTS];
    float staged[STAGED_FLOATS];
} workspace;
_Static_assert(sizeof(workspace) <= HT_FEW_ROWS_SCRATCH_BYTES, "the scratch is too small");

/* Where w's scales are applied. */
typedef enum {
    NO_SCALES,
    ON_TOTALS,
    ON_SEGMENTS,
    ON_X,
    ON_READING
} scaling;

/* The choice looks only at strides and blocks, so that the bits of a sum do not depend on which
 * rows of w come with it. */
typedef struct {
    workspace *space;
    bool along_rows; /* which of the two loops */
    bool in_place;   /* or through the matrix reader, as f32 */
    scaling scales;
    bool repairs; /* replaces only the sums that went wrong */
} route;

static bool has_long_segments(const ht_matrix *w, bool along_rows)
{
    ht_scale_axis along = w->scales.columns;
    if (!along_rows)
        return along.block >= FINEST_SEGMENT;
    if (along.block == FINEST_SEGMENT && (int)FINEST_SEGMENT < (int)SPAN_ELEMENTS)
        return along.origin == 0 && ht_is_fp8(w->dtype) && w->column_stride == 1;
    return along.block >= FINEST_SEGMENT && along.block % SPAN_ELEMENTS == 0 &&
           along.origin % SPAN_ELEMENTS == 0;
}

static route choose_route(const ht_matrix *w, workspace *space)
{
    int64_t bytes = ht_element_bytes(w->dtype);
    route chosen = {space, .along_rows = w->column_stride == bytes || w->row_stride != bytes};
    bool is_dense = w->column_stride == bytes || w->row_stride == bytes;
    if (!w->scales.data)
        chosen.scales = NO_SCALES;
    else if (ht_has_f32_range(w->dtype) || !is_dense)
        chosen.scales = ON_READING;
    else if (w->scales.columns.stride == 0)
        chosen.scales = ON_TOTALS;
    else if (has_long_segments(w, chosen.along_rows))
        chosen.scales = ON_SEGMENTS;
    else
        chosen.scales = w->scales.rows.stride == 0 ? ON_X : ON_READING;
    chosen.in_place = is_dense && chosen.scales != ON_READING;
    return chosen;
}

static bool suits_pairs(const ht_matrix *w, route way)
{
    ht_scale_axis along = segments_of(w);
    bool whole_pairs =
        way.along_rows
            ? along.stride == 0 || along.block >= SPAN_ELEMENTS
            : w->columns % 2 == 0 && (along.stride == 0 || (along.block | along.origin) % 2 == 0);
    return HAS_BF16_PAIRS && (w->dtype == HT_BF16 || (WIDENS_BY_TABLE && ht_is_fp8(w->dtype))) &&
           way.in_place && way.scales != ON_X && whole_pairs;
}

static bool is_mixed(const ht_matrix *w, const route *way)
{
    return way->in_place && decodes_mixed(w->dtype);
}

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
    if (is_panels(p) && w->columns > swept_columns(w))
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

INLINE void load_x(f32v values[SPAN_VECTORS], const float *from, int64_t left)
{
    if (left >= SPAN_ELEMENTS)
        load_floats(values, from, FULL_SPAN);
    else
        decode_weights(values, SPAN_VECTORS, (const char *)from, left, HT_F32, NULL);
}

/* Unless fine scales do, x makes up what decoding leaves out. It may take over w's scales. */
INLINE void stage_span(uint32_t *to, const float *from, const float *scales, int64_t left,
                       const part *p, const route *way)
{
    f32v values[SPAN_VECTORS], factors[SPAN_VECTORS];
    load_x(values, from, left);
    if (HAS_BF16_PAIRS && p->pairs) {
        UNROLLED_FOR (i, SPAN_VECTORS / 2)
            store(to + i * LANES, (f32v)narrow_high_halves((u32v *)values + 2 * i));
        return;
    }
    if (way->scales == ON_X) {
        load_x(factors, scales, left);
        UNROLLED_FOR (i, SPAN_VECTORS)
            values[i] *= factors[i];
    }
    if (is_mixed(p->w, way)) {
        UNROLLED_FOR (i, SPAN_VECTORS)
            values[i] *= p->fine ? 1 : fp8_shortfall(p->w->dtype);
        UNROLLED_FOR (i, p->along_rows * SPAN_VECTORS / 2)
            mix_pair(values + 2 * i);
    }
    store_floats(to, values, FULL_SPAN);
}

/* Rows that the loops take beyond those given repeat the last. Each is padded with zeros. */
static void stage_x(part *p, const ht_few_rows *x, int64_t column, const route *way)
{
    int64_t columns = p->w->columns, words = SPAN_ELEMENTS >> p->pairs;
    float *scales = way->space->scales;
    if (way->scales == ON_X) {
        ht_matrix first_row = ht_matrix_rows(p->w, 0, 1), first_column = ht_transposed(&first_row);
        read_segment_scales(scales, 0, &first_column);
    }
    p->x_pitch = ht_ceil_div(columns, SPAN_ELEMENTS) * words + LANES;
    int64_t row_step = p->along_rows ? words : p->x_pitch,
            span_step = p->along_rows ? p->rows * words : words;
    for (int64_t first = 0; first < p->passes * p->rows; first += p->rows)
        for (int64_t row = 0; row < p->rows; row++) {
            uint32_t *to = way->space->x + first * p->x_pitch + row * row_step;
            const float *from = x->values + ht_min(first + row, x->rows - 1) * x->pitch + column;
            for (int64_t at = 0; at < columns; at += SPAN_ELEMENTS, to += span_step)
                stage_span(to, from + at, scales + at, columns - at, p, way);
        }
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
                total = blend(is_nan(total), total, blend(is_finite(old), old, total));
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
    bool missed_nan = false;
    for (int64_t column = 0, step = columns_at_once(p, way); column < w->columns; column += step) {
        ht_matrix some;
        if (step < w->columns) {
            some = ht_submatrix(w, 0, w->rows, column, ht_min(w->columns - column, step));
            p->w = &some;
        }
        stage_x(p, x, column, way);
        missed_nan |= multiply_part(p, way);
        p->w = w;
    }
    write_sums(sums, pitch, x->rows, p, way);
    return missed_nan;
}

/* Sums of codes may overflow where those of scaled values do not, and so may x as it is staged. */
static void multiply_safely(float *sums, int64_t pitch, const ht_few_rows *x, part *p,
                            const route *way)
{
    p->passes = (int)ht_ceil_div(x->rows, PASS_ROWS);
    p->rows = pass_rows_for(p->passes == 1 ? x->rows : ht_ceil_div(x->rows, p->passes));
    bool may_overflow =
        (way->scales != NO_SCALES && way->scales != ON_READING) || is_mixed(p->w, way);
    if (!multiply_block(sums, pitch, x, p, way) &&
        (!may_overflow || are_finite(sums, pitch, x->rows, p->w->rows)))
        return;
    part plain = *p;
    plain.pairs = plain.fine = false;
    multiply_block(sums, pitch, x, &plain,
                   &(route){way->space, way->along_rows, .scales = ON_READING, .repairs = true});
}

static void multiply_weights(float *sums, int64_t pitch, const ht_few_rows *x, const ht_matrix *w,
                             int64_t panel_bytes, void *scratch)
{
    workspace *space = scratch;
    route way = choose_route(w, space);
    part all = {.along_rows = way.along_rows,
                .pairs = x->is_bf16 && suits_pairs(w, way),
                .fine = way.scales == ON_SEGMENTS && way.along_rows &&
                        w->scales.columns.block < SPAN_ELEMENTS,
                .x = space->x,
                .w = w,
                .span_stride = panel_bytes ? panel_bytes : SPAN_ELEMENTS * w->row_stride,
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
                                 ht_min(x->rows - row, MOST_ROWS), x->is_bf16};
            multiply_safely(sums + row * pitch + first, pitch, &group, &all, &way);
        }
    }
}

static void multiply(float *sums, int64_t sums_pitch, const float *x, int64_t x_pitch, int64_t rows,
                     const ht_matrix *w, void *scratch)
{
    multiply_weights(sums, sums_pitch, &(ht_few_rows){x, x_pitch, rows, false}, w, 0, scratch);
}

const ht_few_rows_kernels HT_HERE(ht_few_rows_kernels) = {.multiply = multiply,
                                                          .multiply_weights = multiply_weights};
