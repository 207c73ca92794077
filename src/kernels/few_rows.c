#include "kernels/few_rows.h"

#include "kernels/vector/lanes.h"
#include "kernels/vector/segments.h"
#include "kernels/vector/weights.h"

enum {
    MOST_ROWS = 4,            /* of x, that share one decoding of w */
    SUMS = 4 * STRIP_VECTORS, /* vectors of them, in registers */
    X_FLOATS = 4096,          /* the part of x in use, which stays in the first cache */
    WIDTH = 2048,             /* rows of w whose sums are kept at a time */
    TOTALS_PITCH = WIDTH + SPAN_ELEMENTS,
    STREAMS = 4,         /* dense rows of w that are read side by side */
    FINEST_SEGMENT = 32, /* finer scales are applied by the matrix reader */
    STAGED_FLOATS = 2 * X_FLOATS,
    READ_AHEAD_BYTES = 4096
};

typedef struct {
    float x[X_FLOATS];
    float totals[MOST_ROWS][TOTALS_PITCH];
    float scales[2 * X_FLOATS + 2 * SPAN_ELEMENTS]; /* for a span of rows, or for x */
    float staged[STAGED_FLOATS];
    f32v dots[MOST_ROWS][LANES];
    fp8_table table;
} workspace;
_Static_assert(sizeof(workspace) <= HT_FEW_ROWS_SCRATCH_BYTES, "the scratch is too small");

/* A part of w, whose products with the x in the workspace are added to `totals`. */
typedef struct {
    workspace *space;
    int rows; /* of x: 1, 2 or MOST_ROWS */
    const float *x;
    float *totals;
    const ht_matrix *w;
    const float *scales; /* NULL for none */
} part;

INLINE void read_ahead(const char *from, int64_t distance, int64_t bytes)
{
    UNROLLED_FOR (line, (int)ht_ceil_div(bytes, HT_CACHE_LINE))
        __builtin_prefetch(from + distance + line * HT_CACHE_LINE);
}

/* Where the rows of w are dense, the lanes run along the sum. */

typedef struct {
    const char *rows[STREAMS];
    const float *scales; /* of the first row */
    int64_t scale_origin, last_column;
    int scale_shift;
} streams;

INLINE void dot_span(f32v sums[STREAMS][MOST_ROWS], const part *p, const streams *w, int64_t column,
                     int64_t count, int rows, ht_dtype dtype)
{
    UNROLLED_FOR (stream, (int)ht_min(STREAMS, SUMS / rows)) {
        f32v values[SPAN_VECTORS];
        decode_weights(values, SPAN_VECTORS, w->rows[stream] + column * ht_element_bytes(dtype),
                       count, dtype, &p->space->table);
        if (w->scales) {
            UNROLLED_FOR (i, SPAN_VECTORS) {
                int64_t at = column + i * LANES / FINEST_SEGMENT * FINEST_SEGMENT;
                at = count == SPAN_ELEMENTS ? at : ht_min(at, w->last_column);
                int64_t segment = (w->scale_origin + at) >> w->scale_shift;
                values[i] *= w->scales[segment * SPAN_ELEMENTS + stream];
            }
        }
        UNROLLED_FOR (i, SPAN_VECTORS)
            UNROLLED_FOR (row, rows) {
                f32v x = load(p->x + row * (X_FLOATS / rows) + column + i * LANES);
                sums[stream][row] = fmadd(values[i], x, sums[stream][row]);
            }
    }
}

/* Leaves a vector of partial sums for each row of x and each of the rows of w from `first` on. */
INLINE void dot_streams(const part *p, int64_t first, int rows, ht_dtype dtype)
{
    const ht_matrix *w = p->w;
    int count = (int)ht_min(STREAMS, SUMS / rows);
    streams from = {.last_column = w->columns - 1};
    if (p->scales) {
        from.scales = p->scales + first;
        from.scale_origin = w->scales.columns.origin;
        from.scale_shift = __builtin_ctzll((uint64_t)w->scales.columns.block);
    }
    f32v sums[STREAMS][MOST_ROWS];
    UNROLLED_FOR (stream, count) {
        from.rows[stream] = w->data + ht_min(first + stream, w->rows - 1) * w->row_stride;
        UNROLLED_FOR (row, rows)
            sums[stream][row] = splat(0);
    }

    int64_t bytes = ht_element_bytes(dtype), columns = w->columns, column = 0;
    int64_t ahead = w->row_stride * (columns * bytes * count < READ_AHEAD_BYTES / 2 ? 32 : count);
    for (; column + SPAN_ELEMENTS <= columns; column += SPAN_ELEMENTS) {
        UNROLLED_FOR (stream, count)
            read_ahead(from.rows[stream] + column * bytes, ahead, SPAN_ELEMENTS * bytes);
        dot_span(sums, p, &from, column, SPAN_ELEMENTS, rows, dtype);
    }
    if (column < columns)
        dot_span(sums, p, &from, column, columns - column, rows, dtype);

    UNROLLED_FOR (stream, count)
        UNROLLED_FOR (row, rows)
            p->space->dots[row][first % LANES + stream] = sums[stream][row];
}

/* Lane i gains the sum of the lanes of dots[i]. */
static void add_dots(float *totals, const f32v dots[LANES], int64_t count)
{
    store(totals, load(totals) + blend(first_lanes(count), sum_each(dots), splat(0)));
}

INLINE void dot_rows(const part *p, int rows, ht_dtype dtype)
{
    int64_t step = ht_min(STREAMS, SUMS / rows);
    for (int64_t start = 0; start < p->w->rows; start += LANES) {
        int64_t end = ht_min(start + LANES, p->w->rows);
        for (int64_t first = start; first < end; first += step)
            dot_streams(p, first, rows, dtype);
        for (int row = 0; row < rows; row++)
            add_dots(p->totals + row * TOTALS_PITCH + start, p->space->dots[row], end - start);
    }
}

INLINE void dot_rows_of_type(const void *state, ht_dtype dtype)
{
    const part *p = state;
    if (p->rows == 1)
        dot_rows(p, 1, dtype);
    else if (p->rows == 2)
        dot_rows(p, 2, dtype);
    else
        dot_rows(p, MOST_ROWS, dtype);
}

static __attribute__((noinline)) void multiply_dense_rows(const part *p)
{
    with_constant_type(dot_rows_of_type, p, p->w->dtype);
}

/* Where the columns of w are dense, each lane has a sum of its own. */

INLINE void add_columns(const part *p, int64_t first, int64_t count, int rows, ht_dtype dtype)
{
    int vectors = (int)ht_min(SPAN_VECTORS, SUMS / rows);
    int64_t stride = p->w->column_stride, columns = p->w->columns, bytes = ht_element_bytes(dtype);
    const char *from = p->w->data + first * bytes;
    f32v sums[MOST_ROWS][SPAN_VECTORS] = {0};
    for (int64_t column = 0; column < columns; column++, from += stride) {
        f32v values[SPAN_VECTORS];
        read_ahead(from, columns * stride, vectors * LANES * bytes);
        decode_weights(values, vectors, from, count, dtype, &p->space->table);
        UNROLLED_FOR (row, rows) {
            f32v x = splat(p->x[row * (X_FLOATS / rows) + column]);
            UNROLLED_FOR (i, vectors)
                sums[row][i] = fmadd(values[i], x, sums[row][i]);
        }
    }
    UNROLLED_FOR (i, vectors) {
        f32v scale = p->scales ? load(p->scales + first + i * LANES) : splat(1);
        UNROLLED_FOR (row, rows) {
            float *total = p->totals + row * TOTALS_PITCH + first + i * LANES;
            store(total, fmadd(sums[row][i], scale, load(total)));
        }
    }
}

INLINE void sweep_columns(const part *p, int rows, ht_dtype dtype)
{
    int64_t step = ht_min(SPAN_VECTORS, SUMS / rows) * LANES, first = 0;
    for (; first + step <= p->w->rows; first += step)
        add_columns(p, first, step, rows, dtype);
    if (first < p->w->rows)
        add_columns(p, first, p->w->rows - first, rows, dtype);
}

INLINE void sweep_columns_of_type(const void *state, ht_dtype dtype)
{
    const part *p = state;
    if (p->rows == 1)
        sweep_columns(p, 1, dtype);
    else if (p->rows == 2)
        sweep_columns(p, 2, dtype);
    else
        sweep_columns(p, MOST_ROWS, dtype);
}

static __attribute__((noinline)) void multiply_dense_columns(const part *p)
{
    with_constant_type(sweep_columns_of_type, p, p->w->dtype);
}

/* Where w's scales are applied. The choice looks only at strides and blocks, so that the bits of a
 * sum do not depend on which rows of w come with it. */
typedef enum {
    NO_SCALES,
    ON_TOTALS,
    ON_SEGMENTS,
    ON_X,
    ON_READING
} scaling;

typedef struct {
    bool along_rows; /* which of the two loops above */
    bool in_place;   /* or through the matrix reader, as f32 */
    scaling scales;
} route;

static route choose_route(const ht_matrix *w)
{
    int64_t bytes = ht_element_bytes(w->dtype);
    route chosen = {.along_rows = w->column_stride == bytes || w->row_stride != bytes};
    ht_scale_axis along = segments_of(w);
    bool whole_vectors =
        (along.block & (along.block - 1)) == 0 && along.origin % FINEST_SEGMENT == 0;
    if (along.stride == 0)
        chosen.scales = w->scales.data ? ON_TOTALS : NO_SCALES;
    else if (along.block >= FINEST_SEGMENT && (whole_vectors || !chosen.along_rows))
        chosen.scales = ON_SEGMENTS;
    else
        chosen.scales = w->scales.rows.stride == 0 ? ON_X : ON_READING;
    chosen.in_place =
        chosen.scales != ON_READING && (w->column_stride == bytes || w->row_stride == bytes);
    return chosen;
}

/* Reads w as f32 in the same orientation, a few rows at a time, which leaves every sum's order. */
static void multiply_staged(part p, route way)
{
    const ht_matrix *w = p.w;
    int64_t pitch = ht_round_up(w->columns, LANES);
    int64_t step = way.along_rows ? STAGED_FLOATS / pitch : SPAN_ELEMENTS;
    for (int64_t first = 0; first < w->rows; first += step) {
        ht_matrix from = ht_matrix_rows(w, first, ht_min(w->rows - first, step));
        ht_matrix staged = ht_f32_matrix(p.space->staged, from.rows, from.columns, pitch);
        staged.scales = from.scales;
        if (way.scales != ON_READING)
            from = without_scales(&from);
        if (!way.along_rows) {
            from = ht_transposed(&from);
            staged.row_stride = sizeof(float);
            staged.column_stride = step * (int64_t)sizeof(float);
        }
        HT_HERE(ht_matrix_kernels).read(p.space->staged, way.along_rows ? pitch : step, &from);
        p.w = &staged;
        (way.along_rows ? multiply_dense_rows : multiply_dense_columns)(&p);
        p.totals += step;
        p.scales = p.scales ? p.scales + step : NULL;
    }
}

static void multiply_part(const part *p, route way)
{
    if (way.in_place)
        (way.along_rows ? multiply_dense_rows : multiply_dense_columns)(p);
    else
        multiply_staged(*p, way);
}

static void read_scales(workspace *space, const ht_matrix *w, route way)
{
    int64_t pitch = ht_round_up(w->rows, SPAN_ELEMENTS);
    int64_t count = blocks_along(w->scales.columns, w->columns) * pitch;
    if (pitch > w->rows)
        memset(space->scales, 0, (size_t)count * sizeof(float));
    read_segment_scales(space->scales, pitch, w);
    float shortfall = way.in_place && way.scales == ON_SEGMENTS ? fp8_shortfall(w->dtype) : 1;
    for (int64_t i = 0; shortfall != 1 && i < count; i += LANES)
        store(space->scales + i, load(space->scales + i) * shortfall);
}

static void multiply_by_rows(part p, route way)
{
    if (way.scales != ON_SEGMENTS) {
        multiply_part(&p, way);
        return;
    }
    const ht_matrix *w = p.w;
    p.scales = p.space->scales;
    for (int64_t first = 0; first < w->rows; first += SPAN_ELEMENTS, p.totals += SPAN_ELEMENTS) {
        ht_matrix some = ht_matrix_rows(w, first, ht_min(w->rows - first, SPAN_ELEMENTS));
        read_scales(p.space, &some, way);
        p.w = &some;
        multiply_part(&p, way);
    }
}

/* Far-apart columns are taken a few at a time, as each is a stream for the memory system. */
static void multiply_by_columns(part p, route way)
{
    const ht_matrix *w = p.w;
    const float *x = p.x;
    int64_t stride = ht_max(ht_abs(w->column_stride), 1);
    int64_t step = ht_clamp(READ_AHEAD_BYTES / stride, 16, STAGED_FLOATS / SPAN_ELEMENTS);
    ht_scale_axis along = way.scales == ON_SEGMENTS ? w->scales.columns : (ht_scale_axis){0};
    p.scales = way.scales == ON_SEGMENTS ? p.space->scales : NULL;
    for (int64_t segment = 0, column = 0; column < w->columns; segment++) {
        int64_t start = column, end = block_end(along, segment, w->columns);
        while (column < end) {
            ht_matrix some = ht_submatrix(w, 0, w->rows, column, ht_min(end - column, step));
            if (p.scales && column == start)
                read_scales(p.space, &some, way);
            p.w = &some;
            p.x = x + column;
            multiply_part(&p, way);
            column += some.columns;
        }
    }
}

/* Copies x times `factor`, and times the scales that it takes over from w, padded with zeros.
 * Returns whether all of it is finite. */
static bool stage_x(const part *p, const float *x, int64_t pitch, int64_t rows, route way,
                    float factor)
{
    int64_t columns = p->w->columns, padded = ht_round_up(columns, SPAN_ELEMENTS);
    if (way.scales == ON_X) {
        ht_matrix first_row = ht_matrix_rows(p->w, 0, 1), column = ht_transposed(&first_row);
        read_segment_scales(p->space->scales, 0, &column);
    }
    i32v top = {0};
    for (int64_t row = 0; row < p->rows; row++)
        for (int64_t column = 0; column < padded; column += LANES) {
            int64_t count = row < rows ? (int64_t)piece_of(columns, column, LANES) : 0;
            f32v values = count ? load_first(x + row * pitch + column, count) : splat(0);
            if (way.scales == ON_X)
                values *= load_first(p->space->scales + column, count);
            values *= factor;
            top = max_int(top, (i32v)absolute(values));
            store(p->space->x + row * (X_FLOATS / p->rows) + column, values);
        }
    return !any(less_int(splat_int(INFINITY_BITS - 1), top));
}

static void add_products(part p, const float *x, int64_t pitch, int64_t rows, route way)
{
    float shortfall = way.in_place && way.scales != ON_SEGMENTS ? fp8_shortfall(p.w->dtype) : 1;
    if (!stage_x(&p, x, pitch, rows, way, shortfall) && shortfall != 1) {
        way.in_place = false;
        stage_x(&p, x, pitch, rows, way, 1);
    }
    (way.along_rows ? multiply_by_rows : multiply_by_columns)(p, way);
}

/* For at most MOST_ROWS rows of x and WIDTH rows of w. */
static void multiply_block(float *sums, int64_t sums_pitch, const float *x, int64_t x_pitch,
                           int64_t rows, const ht_matrix *w, workspace *space)
{
    route way = choose_route(w);
    part p = {space, rows > 2 ? MOST_ROWS : (int)rows, space->x, space->totals[0], NULL, NULL};
    for (int row = 0; row < p.rows; row++)
        memset(space->totals[row], 0, (size_t)(w->rows + SPAN_ELEMENTS) * sizeof(float));
    for (int64_t column = 0, step = X_FLOATS / p.rows; column < w->columns; column += step) {
        ht_matrix some = ht_submatrix(w, 0, w->rows, column, ht_min(w->columns - column, step));
        p.w = &some;
        add_products(p, x + column, x_pitch, rows, way);
    }

    bool scaled = way.scales == ON_TOTALS && w->columns > 0;
    if (scaled)
        read_scales(space, w, way);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t first = 0; first < w->rows; first += LANES) {
            f32v total = load(&space->totals[row][first]);
            store_first(sums + row * sums_pitch + first,
                        scaled ? fmadd(total, load(space->scales + first), splat(0)) : total,
                        ht_min(w->rows - first, LANES));
        }
}

static void multiply(float *sums, int64_t sums_pitch, const float *x, int64_t x_pitch, int64_t rows,
                     const ht_matrix *w, void *scratch)
{
    workspace *space = scratch;
    fill_fp8_table(&space->table, w->dtype);
    for (int64_t first = 0; first < w->rows; first += WIDTH) {
        ht_matrix some = ht_matrix_rows(w, first, ht_min(w->rows - first, WIDTH));
        for (int64_t row = 0; row < rows; row += MOST_ROWS)
            multiply_block(sums + row * sums_pitch + first, sums_pitch, x + row * x_pitch, x_pitch,
                           ht_min(rows - row, MOST_ROWS), &some, space);
    }
}

const ht_few_rows_kernels HT_HERE(ht_few_rows_kernels) = {.multiply = multiply};
