#include "kernels/few_rows.h"

#include "kernels/vector/few_rows_loops.h"

enum {
    MOST_COLUMNS = 4096, /* of w, at a time */
    STAGED_FLOATS = 2 * MOST_COLUMNS
};

typedef struct {
    uint32_t x[X_WORDS];
    float totals[MOST_ROWS][TOTALS_PITCH];
    float scales[2 * MOST_COLUMNS + 2 * SPAN_ELEMENTS]; /* for a span of rows, or for x */
    float staged[STAGED_FLOATS];
    fp8_table table;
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
    bool repairs; /* replaces only the sums that are not finite */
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
    if (w->scales.data && ht_has_f32_range(w->dtype))
        chosen.scales = ON_READING;
    else if (segments_of(w).stride == 0)
        chosen.scales = w->scales.data ? ON_TOTALS : NO_SCALES;
    else if (has_long_segments(w, chosen.along_rows))
        chosen.scales = ON_SEGMENTS;
    else
        chosen.scales = w->scales.rows.stride == 0 ? ON_X : ON_READING;
    chosen.in_place =
        chosen.scales != ON_READING && (w->column_stride == bytes || w->row_stride == bytes);
    return chosen;
}

static bool suits_pairs(const ht_matrix *w, route way)
{
    ht_scale_axis along = segments_of(w);
    bool whole_pairs =
        way.along_rows
            ? along.stride == 0 || along.block >= SPAN_ELEMENTS
            : w->columns % 2 == 0 && (along.stride == 0 || (along.block | along.origin) % 2 == 0);
    return HAS_BF16_PAIRS && (w->dtype == HT_BF16 || ht_is_fp8(w->dtype)) && way.in_place &&
           way.scales != ON_X && whole_pairs;
}

/* Reads w as f32 in the same orientation, a few rows at a time, which leaves every sum's order. */
static void multiply_staged(part p, route way)
{
    const ht_matrix *w = p.w;
    int64_t pitch = ht_round_up(w->columns, LANES);
    int64_t step = way.along_rows ? STAGED_FLOATS / pitch : SPAN_ELEMENTS;
    for (int64_t first = 0; first < w->rows; first += step) {
        ht_matrix from = ht_matrix_rows(w, first, ht_min(w->rows - first, step));
        ht_matrix staged = ht_f32_matrix(way.space->staged, from.rows, from.columns, pitch);
        staged.scales = from.scales;
        if (way.scales != ON_READING)
            from = without_scales(&from);
        if (!way.along_rows) {
            from = ht_transposed(&from);
            staged.row_stride = sizeof(float);
            staged.column_stride = step * (int64_t)sizeof(float);
        }
        HT_HERE(ht_matrix_kernels).read(way.space->staged, way.along_rows ? pitch : step, &from);
        p.w = &staged;
        multiply_in_place(&p);
        p.totals += step;
        p.scales = p.scales ? p.scales + step : NULL;
    }
}

static void multiply_part(const part *p, route way)
{
    if (way.in_place)
        multiply_in_place(p);
    else
        multiply_staged(*p, way);
}

static void read_scales(const ht_matrix *w, route way, float factor)
{
    float *scales = way.space->scales;
    int64_t pitch = ht_round_up(w->rows, SPAN_ELEMENTS);
    int64_t count = ht_scales_used(w->scales.columns, w->columns) * pitch;
    if (pitch > w->rows)
        memset(scales, 0, (size_t)count * sizeof(float));
    read_segment_scales(scales, pitch, w);
    for (int64_t i = 0; factor != 1 && i < count; i += LANES)
        store(scales + i, load(scales + i) * factor);
}

/* What the loops' decoding leaves to be multiplied in. */
static float shortfall(const part *p, route way)
{
    return way.in_place && !p->pairs ? fp8_shortfall(p->w->dtype) : 1;
}

static void multiply_by_rows(part p, route way, float scale_factor)
{
    if (way.scales != ON_SEGMENTS) {
        multiply_part(&p, way);
        return;
    }
    const ht_matrix *w = p.w;
    p.scales = way.space->scales;
    for (int64_t first = 0; first < w->rows; first += SPAN_ELEMENTS, p.totals += SPAN_ELEMENTS) {
        ht_matrix some = ht_matrix_rows(w, first, ht_min(w->rows - first, SPAN_ELEMENTS));
        read_scales(&some, way, scale_factor);
        p.w = &some;
        multiply_part(&p, way);
    }
}

/* Far-apart columns are taken a few at a time, as each is a stream for the memory system. */
static void multiply_by_columns(part p, route way)
{
    const ht_matrix *w = p.w;
    const uint32_t *x = p.x;
    int64_t stride = ht_max(ht_abs(w->column_stride), 1);
    int64_t step =
        2 * ht_clamp(READ_AHEAD_BYTES / 2 / stride, 4, STAGED_FLOATS / 2 / SPAN_ELEMENTS);
    ht_scale_axis along = way.scales == ON_SEGMENTS ? w->scales.columns : (ht_scale_axis){0};
    p.scales = way.scales == ON_SEGMENTS ? way.space->scales : NULL;
    ht_matrix some = *w;
    p.w = &some;
    for (int64_t segment = 0, column = 0; column < w->columns; segment++) {
        if (p.scales) {
            some = ht_submatrix(w, 0, w->rows, column, 1);
            read_scales(&some, way, 1);
        }
        for (int64_t end = ht_elements_before(along, segment + 1, w->columns); column < end;) {
            if (way.scales == ON_READING)
                some = ht_submatrix(w, 0, w->rows, column, 0);
            some.data = w->data + column * w->column_stride;
            some.columns = ht_min(end - column, step);
            p.x = x + (column >> p.pairs);
            multiply_part(&p, way);
            column += some.columns;
        }
    }
}

/* Some rows of x, as the caller has them. */
typedef struct {
    const float *values;
    int64_t pitch, rows;
} given_x;

INLINE void load_x(f32v values[SPAN_VECTORS], const float *from, int64_t left)
{
    if (left >= SPAN_ELEMENTS)
        load_floats(values, from, FULL_SPAN);
    else
        decode_weights(values, SPAN_VECTORS, (const char *)from, left, HT_F32, NULL);
}

/* Rows that the loops take beyond those given repeat the last. Each is padded with zeros. */
static void stage_pairs(const part *p, given_x x, uint32_t *to)
{
    for (int64_t row = 0, columns = p->w->columns; row < p->rows; row++, to += X_WORDS / p->rows) {
        const float *from = x.values + ht_min(row, x.rows - 1) * x.pitch;
        for (int64_t at = 0; at < columns; at += SPAN_ELEMENTS) {
            f32v values[SPAN_VECTORS];
            load_x(values, from + at, columns - at);
            UNROLLED_FOR (i, SPAN_VECTORS / 2)
                store(to + at / 2 + i * LANES, (f32v)narrow_high_halves((u32v *)values + 2 * i));
        }
    }
}

/* Likewise as f32, times `factor` and the scales that x takes over from w. Returns whether all of
 * it is finite. */
static bool stage_x(const part *p, given_x x, route way, float factor)
{
    int64_t columns = p->w->columns;
    if (way.scales == ON_X) {
        ht_matrix first_row = ht_matrix_rows(p->w, 0, 1), column = ht_transposed(&first_row);
        read_segment_scales(way.space->scales, 0, &column);
    }
    i32v top = {0};
    for (int64_t row = 0; row < p->rows; row++) {
        uint32_t *to = way.space->x + row * (X_WORDS / p->rows);
        const float *from = x.values + ht_min(row, x.rows - 1) * x.pitch;
        for (int64_t at = 0; at < columns; at += SPAN_ELEMENTS) {
            f32v values[SPAN_VECTORS], scales[SPAN_VECTORS];
            load_x(values, from + at, columns - at);
            if (way.scales == ON_X) {
                load_x(scales, way.space->scales + at, columns - at);
                UNROLLED_FOR (i, SPAN_VECTORS)
                    values[i] *= scales[i];
            }
            UNROLLED_FOR (i, FP8_BY_TABLE ? 0 : SPAN_VECTORS) {
                values[i] *= factor;
                top = max_int(top, (i32v)absolute(values[i]));
            }
            store_floats(to + at, values, FULL_SPAN);
        }
    }
    return !any(less_int(splat_int(INFINITY_BITS - 1), top));
}

/* x makes up the decoding's shortfall, exactly, unless that overflows; scales that go on the
 * weights do so instead. */
static void add_products(part p, given_x x, route way)
{
    float factor = shortfall(&p, way);
    if (p.pairs) {
        stage_pairs(&p, x, way.space->x);
    } else if (!stage_x(&p, x, way, p.fine ? 1 : factor) && !p.fine && factor != 1) {
        way.in_place = false;
        stage_x(&p, x, way, 1);
    }
    if (way.along_rows)
        multiply_by_rows(p, way, p.fine ? factor : 1);
    else
        multiply_by_columns(p, way);
}

/* For at most WIDTH rows of w. */
static void multiply_block(float *sums, int64_t pitch, given_x x, part p, route way)
{
    const ht_matrix *w = p.w;
    workspace *space = way.space;
    for (int row = 0; row < p.rows; row++)
        memset(space->totals[row], 0, (size_t)(w->rows + SPAN_ELEMENTS) * sizeof(float));
    /* Wide weights flow through the first cache faster, and leave less of it to x. */
    int64_t words = ht_is_fp8(w->dtype) ? X_WORDS : X_WORDS / 2;
    int64_t step = ht_min(words / p.rows << p.pairs, MOST_COLUMNS);
    p.whole_rows = !p.along_rows || w->columns <= step;
    for (int64_t column = 0; column < w->columns; column += step) {
        ht_matrix some = ht_submatrix(w, 0, w->rows, column, ht_min(w->columns - column, step));
        p.w = &some;
        add_products(p, (given_x){x.values + column, x.pitch, x.rows}, way);
    }

    bool scaled = way.scales == ON_TOTALS && w->columns > 0;
    if (scaled)
        read_scales(w, way, 1);
    for (int64_t row = 0; row < x.rows; row++)
        for (int64_t first = 0; first < w->rows; first += LANES) {
            int64_t count = ht_min(w->rows - first, LANES);
            float *to = sums + row * pitch + first;
            f32v total = load(&space->totals[row][first]);
            if (scaled)
                total = fmadd(total, load(space->scales + first), splat(0));
            if (way.repairs) {
                f32v old = load_first(to, count);
                total = blend(is_finite(old), old, total);
            }
            store_first(to, total, count);
        }
}

/* Redoes from scaled values the sums that may have overflowed as sums of codes. */
static void repair_block(float *sums, int64_t pitch, given_x x, part p, route way)
{
    if (way.scales == NO_SCALES || way.scales == ON_READING ||
        are_finite(sums, pitch, x.rows, p.w->rows))
        return;
    p.pairs = p.fine = false;
    multiply_block(sums, pitch, x, p,
                   (route){way.space, way.along_rows, .scales = ON_READING, .repairs = true});
}

static void multiply_as(float *sums, int64_t pitch, given_x x, const ht_matrix *w, workspace *space,
                        bool x_is_bf16)
{
    route way = choose_route(w, space);
    part p = {.along_rows = way.along_rows,
              .pairs = x_is_bf16 && x.rows > 1 && suits_pairs(w, way),
              .fine = way.scales == ON_SEGMENTS && way.along_rows &&
                      w->scales.columns.block < SPAN_ELEMENTS,
              .x = space->x,
              .totals = space->totals[0],
              .table = &space->table};
    fill_fp8_table(&space->table, w->dtype);
    for (int64_t first = 0; first < w->rows; first += WIDTH) {
        ht_matrix some = ht_matrix_rows(w, first, ht_min(w->rows - first, WIDTH));
        p.w = &some;
        for (int64_t row = 0; row < x.rows; row += MOST_ROWS) {
            given_x group = {x.values + row * x.pitch, x.pitch, ht_min(x.rows - row, MOST_ROWS)};

            p.rows = group.rows > 2 || p.pairs ? MOST_ROWS : (int)group.rows;
            multiply_block(sums + row * pitch + first, pitch, group, p, way);
            repair_block(sums + row * pitch + first, pitch, group, p, way);
        }
    }
}

static void multiply(float *sums, int64_t sums_pitch, const float *x, int64_t x_pitch, int64_t rows,
                     const ht_matrix *w, void *scratch)
{
    multiply_as(sums, sums_pitch, (given_x){x, x_pitch, rows}, w, scratch, false);
}

static void multiply_bf16_rows(float *sums, int64_t sums_pitch, const float *x, int64_t x_pitch,
                               int64_t rows, const ht_matrix *w, void *scratch)
{
    multiply_as(sums, sums_pitch, (given_x){x, x_pitch, rows}, w, scratch, true);
}

const ht_few_rows_kernels HT_HERE(ht_few_rows_kernels) = {.multiply = multiply,
                                                          .multiply_bf16 = multiply_bf16_rows};
