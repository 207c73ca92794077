/* Measures a batch of rows, and normalizes them while they are still in cache. */
#include "elementwise/kernels/norm.h"

#include "formats/kernels/cast.h"
#include "formats/kernels/decode.h"
#include "formats/kernels/writer.h"
#include "vector/lanes.h"

#include <stdalign.h>

enum {
    BATCH = 64,            /* rows that are measured and then written, at most */
    WIDEST_DECODED = 2048, /* weights and biases, which are worth decoding once for a few rows */
    FEWEST_DECODED_ROWS = 8
};

/* Squares within these neither overflowed nor lost anything that matters to underflow. */
#define LEAST_SQUARE 0x1p-70F
#define MOST_SQUARE 0x1p112F

/* Sums the deviations x * zoom - centre, and their squares. The zoom is a power of two. */
typedef struct {
    decoder type;
    char *row;
    bool adds;
    decoder addend_type;
    const char *addend;
    int64_t next_batch; /* in bytes; the addend's is prefetched here, and x's while writing */
    encoder sum_type;
    float zoom, centre;
    f32v sums[SPAN_VECTORS], squares[SPAN_VECTORS];
} meter;

INLINE void add_span(meter *row, int64_t column, span extent)
{
    f32v sums[SPAN_VECTORS], addend[SPAN_VECTORS];
    decode_span(sums, row->row, column, &row->type, extent);
    decode_span(addend, row->addend, column, &row->addend_type, extent);
    prefetch_span(row->addend, column, row->next_batch, &row->addend_type, extent);
    UNROLLED_FOR (i, extent.vectors)
        sums[i] += addend[i];
    encode_span(row->row, column, sums, 0, &row->sum_type, extent);
}

INLINE void measure_span(void *state, int64_t column, span extent)
{
    meter *row = state;
    f32v values[SPAN_VECTORS];
    if (row->adds)
        add_span(row, column, extent);
    decode_span(values, row->row, column, &row->type, extent);
    UNROLLED_FOR (i, extent.vectors) {
        f32v deviation = values[i] * row->zoom - row->centre;
        if (extent.vectors == 1 && row->centre != 0)
            deviation = blend(first_lanes(extent.lanes), deviation, splat(0));
        row->sums[i] += deviation;
        row->squares[i] = fmadd(deviation, deviation, row->squares[i]);
    }
}

/* Leaves the lanes of the first sum and of the first square to be added up. A centre other than 0
 * needs HT_NO_TYPE, since the idle lanes of a ragged span are not cleared. */
INLINE void take_pass(ht_dtype kind, meter *state, int64_t columns, float zoom, float centre)
{
    state->zoom = zoom;
    state->centre = centre;
    UNROLLED_FOR (i, SPAN_VECTORS)
        state->sums[i] = state->squares[i] = splat(0);
    for_each_span_of(kind, measure_span, state, columns);
    if (columns <= (MASKED_MOVES ? LANES : SPAN_ELEMENTS - 1))
        return;
    f32v *sums = state->sums, *squares = state->squares;
    sums[0] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    squares[0] = (squares[0] + squares[1]) + (squares[2] + squares[3]);
}

/* Of each row's values and of their squares. */
typedef struct {
    alignas(VECTOR_BYTES) float values[BATCH];
    float squares[BATCH];
} row_sums;

/* `addend` may be NULL. */
INLINE void sum_rows_as(ht_dtype kind, bool centred, ht_dtype addend_kind, const ht_rows *addend,
                        row_sums *sums, ht_rows x, int64_t rows, int64_t columns)
{
    meter state = {.type = make_decoder_as(kind, x.dtype), .adds = addend != NULL};
    if (addend) {
        state.addend_type = make_decoder_as(addend_kind, addend->dtype);
        state.next_batch = rows * addend->pitch;
        state.sum_type = make_encoder(kind, &(ht_encoding){0});
    }
    for (int64_t first = 0; first < rows; first += LANES) {
        f32v values[LANES], squares[LANES];
        int64_t count = ht_min(rows - first, LANES);
        for (int64_t i = 0; i < count; i++) {
            state.row = ht_row(&x, first + i);
            state.addend = addend ? ht_row(addend, first + i) : NULL;
            take_pass(kind, &state, columns, 1, 0);
            values[i] = centred ? state.sums[0] : splat(0);
            squares[i] = state.squares[0];
        }
        store(sums->values + first, centred ? sum_each_of(values, count) : splat(0));
        store(sums->squares + first, sum_each_of(squares, count));
    }
}

APART void sum_plain_rows(row_sums *sums, const ht_rows *x, int64_t rows, int64_t columns,
                          bool centred)
{
    if (centred)
        WITH_CONSTANT_KIND(x->dtype, sum_rows_as, true, HT_NO_TYPE, NULL, sums, *x, rows, columns)
    else
        WITH_CONSTANT_KIND(x->dtype, sum_rows_as, false, HT_NO_TYPE, NULL, sums, *x, rows, columns)
}

INLINE void add_rows_as(ht_dtype kind, bool centred, ht_rows addend, row_sums *sums, ht_rows x,
                        int64_t rows, int64_t columns)
{
    if (addend.dtype == kind)
        sum_rows_as(kind, centred, kind, &addend, sums, x, rows, columns);
    else
        sum_rows_as(kind, centred, HT_NO_TYPE, &addend, sums, x, rows, columns);
}

APART void add_and_sum_rows(row_sums *sums, const ht_rows *x, int64_t rows, int64_t columns,
                            const ht_norm *norm)
{
    if (norm->centred)
        WITH_WIDE_TYPE(x->dtype, add_rows_as, true, norm->addend, sums, *x, rows, columns)
    else
        WITH_WIDE_TYPE(x->dtype, add_rows_as, false, norm->addend, sums, *x, rows, columns)
}

INLINE void sum_rows(row_sums *sums, const ht_rows *x, int64_t rows, int64_t columns,
                     const ht_norm *norm)
{
    if (norm->addend.data)
        add_and_sum_rows(sums, x, rows, columns, norm);
    else
        sum_plain_rows(sums, x, rows, columns, norm->centred);
}

INLINE ht_rows addend_from(const ht_norm *norm, int64_t row)
{
    return norm->addend.data ? ht_rows_at(&norm->addend, row, 0) : norm->addend;
}

/* The means of the deviations and of their squares. */
typedef struct {
    double offset, square;
} estimate;

INLINE bool cancels(estimate pass)
{
    return 2 * pass.offset * pass.offset > pass.square;
}

/* A pass about zero suits most rows. Others are zoomed into range if need be, and then the centre
 * is moved until little cancels. */
static ht_moments settle(const row_sums *sums, const ht_rows *x, int64_t row, int64_t columns,
                         const ht_norm *norm)
{
    double share = 1 / (double)columns;
    estimate pass = {sums->values[row] * share, sums->squares[row] * share};
    bool in_range = pass.square < MOST_SQUARE && pass.square + norm->eps > LEAST_SQUARE;
    float zoom = in_range ? 1 : pass.square < 1 ? 0x1p86F : 0x1p-72F, centre = 0;
    for (int passes = 0; passes < 3 && (!in_range || cancels(pass)); passes++, in_range = true) {
        meter state = {.type = make_decoder(x->dtype), .row = ht_row(x, row)};
        centre = in_range ? (float)(centre + pass.offset) : 0;
        take_pass(HT_NO_TYPE, &state, columns, zoom, centre);
        pass = (estimate){norm->centred ? sum_lanes(state.sums[0]) * share : 0,
                          sum_lanes(state.squares[0]) * share};
    }
    double variance = pass.square - pass.offset * pass.offset, unzoom = 1.0 / zoom;
    return (ht_moments){(centre + pass.offset) * unzoom,
                        variance < 0 ? 0 : variance * unzoom * unzoom};
}

static void measure(ht_moments *moments, const ht_rows *x, int64_t rows, int64_t columns,
                    const ht_norm *given)
{
    ht_norm norm = *given;
    for (int64_t first = 0; first < rows; first += BATCH) {
        norm.addend = addend_from(given, first);
        row_sums sums;
        ht_rows batch = ht_rows_at(x, first, 0);
        int64_t count = ht_min(rows - first, BATCH);
        sum_rows(&sums, &batch, count, columns, &norm);
        for (int64_t row = 0; row < count; row++)
            moments[first + row] = settle(&sums, &batch, row, columns, &norm);
    }
}

/* Each row becomes (x * zoom - mean) * factor + shift. The shift has what the mean lost to
 * rounding, which could be more than the deviations. */
typedef struct {
    alignas(VECTOR_BYTES) float zoom[BATCH];
    float mean[BATCH], factor[BATCH], shift[BATCH];
} row_maps;

static void map_row(row_maps *maps, int64_t row, ht_moments moments, float eps)
{
    double spread = sqrt(moments.variance + eps), zoom = 1;
    if (spread > 0x1p60)
        zoom = 0x1p-64;
    else if (spread < 0x1p-20 && fabs(moments.mean) < 1)
        zoom = 0x1p64;
    double mean = moments.mean * zoom, factor = 1 / (spread * zoom);
    maps->zoom[row] = (float)zoom;
    maps->mean[row] = (float)mean;
    maps->factor[row] = (float)factor;
    maps->shift[row] = (float)(-(mean - maps->mean[row]) * factor);
}

/* Rows that need no settling are done in f32, a vector of them at a time. */
static void map_whole_rows(row_maps *maps, const ht_rows *x, int64_t rows, int64_t columns,
                           const ht_norm *norm)
{
    row_sums sums;
    sum_rows(&sums, x, rows, columns, norm);
    for (int64_t first = 0; first < rows; first += LANES) {
        f32v mean = load(sums.values + first) / (float)columns;
        f32v square = load(sums.squares + first) / (float)columns;
        f32v padded = fmadd(-mean, mean, square) + norm->eps;
        f32v factor = blend(less(square, 2 * times(mean, mean)), splat(0), 1 / square_root(padded));
        factor = blend(less(splat(LEAST_SQUARE), padded), factor, splat(0));
        factor = blend(less(padded, splat(MOST_SQUARE / 2)), factor, splat(0));
        store(maps->zoom + first, splat(1));
        store(maps->mean + first, mean);
        store(maps->factor + first, factor);
        store(maps->shift + first, splat(-0.0F));
        if (!any(equal(blend(first_lanes(rows - first), factor, splat(1)), splat(0))))
            continue;
        for (int64_t row = first; row < ht_min(first + LANES, rows); row++)
            if (maps->factor[row] == 0)
                map_row(maps, row, settle(&sums, x, row, columns, norm), norm->eps);
    }
}

typedef struct {
    decoder type, weight_type, bias_type;
    const char *row, *weight, *bias;
    int64_t next_batch; /* in bytes; it is prefetched while this one is read from cache */
    bool has_offset;
    f32v zoom, mean, factor, shift, weight_offset;
    writer out;
} normalizer;

INLINE void normalize_span(void *state, int64_t column, span extent)
{
    normalizer *row = state;
    f32v values[SPAN_VECTORS], operand[SPAN_VECTORS];
    decode_span(values, row->row, column, &row->type, extent);
    prefetch_span(row->row, column, row->next_batch, &row->type, extent);
    UNROLLED_FOR (i, extent.vectors)
        values[i] = fmadd(fmadd(values[i], row->zoom, -row->mean), row->factor, row->shift);
    if (row->weight) {
        decode_span(operand, row->weight, column, &row->weight_type, extent);
        UNROLLED_FOR (i, extent.vectors)
            values[i] =
                times(values[i], row->has_offset ? operand[i] + row->weight_offset : operand[i]);
    }
    if (row->bias) {
        decode_span(operand, row->bias, column, &row->bias_type, extent);
        UNROLLED_FOR (i, extent.vectors)
            values[i] += operand[i];
    }
    write_span(&row->out, column, values, extent);
}

/* `plain` is the type of `to`, and of `x` unless that `is_f32`, as a bf16 model's residual often
 * is. `vector_kind` is that of the weight and the bias. */
INLINE void write_rows_as(ht_dtype plain, bool is_f32, ht_dtype vector_kind, bool has_offset,
                          const ht_destination *to, ht_rows x, const ht_norm *norm,
                          const row_maps *maps)
{
    normalizer state = {.type = make_decoder_as(is_f32 ? HT_F32 : plain, x.dtype),
                        .weight_type = make_decoder_as(vector_kind, norm->weight.dtype),
                        .bias_type = make_decoder_as(vector_kind, norm->bias.dtype),
                        .weight = norm->weight.data,
                        .bias = norm->bias.data,
                        .next_batch = to->rows * x.pitch,
                        .has_offset = has_offset,
                        .weight_offset = splat(norm->weight_offset),
                        .out = make_writer_as(plain, false, to)};
    for (int64_t row = 0; row < state.out.to.rows; row++) {
        state.row = ht_row(&x, row);
        // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): every row has been mapped
        state.zoom = splat(maps->zoom[row]);
        state.mean = splat(maps->mean[row]);
        state.factor = splat(maps->factor[row]);
        state.shift = splat(maps->shift[row]);
        seek_row(&state.out, row);
        for_each_span_of(plain, normalize_span, &state, state.out.to.columns);
    }
}

INLINE bool are_vectors_of(ht_dtype dtype, const ht_norm *norm)
{
    return (!norm->weight.data || norm->weight.dtype == dtype) &&
           (!norm->bias.data || norm->bias.dtype == dtype);
}

INLINE void write_rows_with(bool has_offset, const ht_destination *to, const ht_rows *x,
                            const ht_norm *norm, const row_maps *maps)
{
    ht_dtype plain = plain_type(to, x);
    if (plain != HT_NO_TYPE && are_vectors_of(HT_F32, norm))
        WITH_WIDE_TYPE(plain, write_rows_as, false, HT_F32, has_offset, to, *x, norm, maps)
    else if (plain == HT_F16 && are_vectors_of(HT_F16, norm))
        write_rows_as(HT_F16, false, HT_F16, has_offset, to, *x, norm, maps);
    else if (plain == HT_BF16 && are_vectors_of(HT_BF16, norm))
        write_rows_as(HT_BF16, false, HT_BF16, has_offset, to, *x, norm, maps);
    else if (x->dtype == HT_F32 && to->at.dtype == HT_BF16 && is_rounded(to, false))
        write_rows_as(HT_BF16, true, HT_NO_TYPE, has_offset, to, *x, norm, maps);
    else
        write_rows_as(HT_NO_TYPE, false, HT_NO_TYPE, has_offset, to, *x, norm, maps);
}

APART void write_rows(const ht_destination *to, const ht_rows *x, const ht_norm *norm,
                      const row_maps *maps)
{
    write_rows_with(false, to, x, norm, maps);
}

/* Even a branch on the offset would cost the other norms a twentieth. */
APART void write_rows_with_offset(const ht_destination *to, const ht_rows *x, const ht_norm *norm,
                                  const row_maps *maps)
{
    write_rows_with(true, to, x, norm, maps);
}

static void decode_vector(ht_rows *vector, float *values, int64_t columns)
{
    if (!vector->data || vector->dtype == HT_F32)
        return;
    HT_HERE(ht_cast_kernels).decode(values, 0, vector, 1, columns);
    *vector = ht_f32_rows(values, 0);
}

static void normalize(const ht_destination *to, const ht_rows *x, const ht_moments *moments,
                      const ht_norm *given)
{
    alignas(HT_CACHE_LINE) float weights[WIDEST_DECODED], biases[WIDEST_DECODED];
    ht_norm norm = *given;
    int64_t columns = to->columns, height = to->rows;
    if (columns <= WIDEST_DECODED && to->rows >= FEWEST_DECODED_ROWS) {
        decode_vector(&norm.weight, weights, columns);
        decode_vector(&norm.bias, biases, columns);
    }
    if (height > 1)
        height = ht_clamp(HT_REREAD_BYTES / (columns * ht_element_bytes(x->dtype)), 1, BATCH);
    for (int64_t first = 0; first < to->rows; first += height) {
        row_maps maps;
        norm.addend = addend_from(given, first);
        ht_rows batch = ht_rows_at(x, first, 0);
        ht_destination part =
            ht_destination_part(to, first, ht_min(to->rows - first, height), 0, columns);
        for (int64_t row = 0; moments && row < part.rows; row++)
            map_row(&maps, row, moments[first + row], norm.eps);
        if (!moments)
            map_whole_rows(&maps, &batch, part.rows, columns, &norm);
        if (norm.weight_offset != 0)
            write_rows_with_offset(&part, &batch, &norm, &maps);
        else
            write_rows(&part, &batch, &norm, &maps);
    }
}

const ht_norm_kernels HT_HERE(ht_norm_kernels) = {.measure = measure, .normalize = normalize};
