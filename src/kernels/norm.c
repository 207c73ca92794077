#include "kernels/norm.h"

#include "kernels/vector/decode.h"
#include "kernels/vector/writer.h"

/* Sums the deviations x * zoom - centre, and their squares. The zoom is a power of two. */
typedef struct {
    decoder type;
    const char *row;
    float zoom, centre;
    f32v sums[SPAN_VECTORS], squares[SPAN_VECTORS];
} meter;

INLINE void measure_span(void *state, int64_t column, span extent)
{
    meter *row = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, row->row, column, &row->type, extent);
    UNROLLED_FOR (i, extent.vectors) {
        f32v deviation = values[i] * row->zoom - row->centre;
        if (extent.vectors == 1 && row->centre != 0)
            deviation = blend(first_lanes(extent.lanes), deviation, splat(0));
        row->sums[i] += deviation;
        row->squares[i] = fmadd(deviation, deviation, row->squares[i]);
    }
}

INLINE float sum_span_lanes(const f32v v[SPAN_VECTORS])
{
    return sum_lanes((v[0] + v[1]) + (v[2] + v[3]));
}

/* The means of the deviations and of their squares. */
typedef struct {
    double offset, square;
} estimate;

INLINE estimate take_pass(meter *state, int64_t columns, double share, bool centred, float zoom,
                          float centre)
{
    state->zoom = zoom;
    state->centre = centre;
    UNROLLED_FOR (i, SPAN_VECTORS)
        state->sums[i] = state->squares[i] = splat(0);
    for_each_span(measure_span, state, columns);
    return (estimate){centred ? sum_span_lanes(state->sums) * share : 0,
                      sum_span_lanes(state->squares) * share};
}

/* Whether the squares neither overflowed nor lost anything that matters to underflow. */
INLINE bool is_in_range(estimate pass, const ht_norm *norm)
{
    return pass.square < 0x1p112 && pass.square + norm->eps > 0x1p-70;
}

INLINE bool cancels(estimate pass)
{
    return 2 * pass.offset * pass.offset > pass.square;
}

/* Zooms a row into range if need be, and then moves the centre until little cancels. */
static __attribute__((noinline)) ht_moments
measure_again(const ht_rows *x, int64_t row, int64_t columns, estimate pass, const ht_norm *norm)
{
    meter state = {.type = make_decoder(x->dtype), .row = ht_row(x, row)};
    float zoom = is_in_range(pass, norm) ? 1 : pass.square < 1 ? 0x1p86F : 0x1p-72F, centre = 0;
    pass.offset = zoom == 1 ? pass.offset : 0;
    for (int passes = 0; passes == 0 || (passes < 3 && cancels(pass)); passes++) {
        centre = (float)(centre + pass.offset);
        pass = take_pass(&state, columns, 1 / (double)columns, norm->centred, zoom, centre);
    }
    double variance = pass.square - pass.offset * pass.offset, unzoom = 1.0 / zoom;
    return (ht_moments){(centre + pass.offset) * unzoom,
                        variance < 0 ? 0 : variance * unzoom * unzoom};
}

/* One pass about zero suits most rows. */
INLINE void measure_rows(ht_dtype dtype, ht_moments *moments, const ht_rows *x, int64_t rows,
                         int64_t columns, const ht_norm *norm)
{
    meter state = {.type = make_decoder(known_or(dtype, x->dtype))};
    double share = 1 / (double)columns;
    for (int64_t row = 0; row < rows; row++) {
        state.row = ht_row(x, row);
        estimate first = norm->centred ? take_pass(&state, columns, share, true, 1, 0)
                                       : take_pass(&state, columns, share, false, 1, 0);
        if (__builtin_expect(is_in_range(first, norm) && !cancels(first), true))
            moments[row] = (ht_moments){first.offset, first.square - first.offset * first.offset};
        else
            moments[row] = measure_again(x, row, columns, first, norm);
    }
}

static void measure(ht_moments *moments, const ht_rows *x, int64_t rows, int64_t columns,
                    const ht_norm *norm)
{
    WITH_CONSTANT_TYPE(x->dtype, measure_rows, moments, x, rows, columns, norm)
}

/* The mean is in two parts, since rounding it to f32 could cost more than the deviations. */
typedef struct {
    decoder type, weight_type, bias_type;
    const char *row, *weight, *bias;
    int64_t next_tile; /* in bytes; it is fetched while this one is read from cache */
    f32v zoom, mean, mean_rest, factor;
    writer out;
} normalizer;

INLINE void normalize_span(void *state, int64_t column, span extent)
{
    normalizer *row = state;
    f32v values[SPAN_VECTORS], operand[SPAN_VECTORS];
    decode_span(values, row->row, column, &row->type, extent);
    prefetch_span(row->row, column, row->next_tile, &row->type, extent);
    UNROLLED_FOR (i, extent.vectors)
        values[i] = (fmadd(values[i], row->zoom, -row->mean) - row->mean_rest) * row->factor;
    if (row->weight) {
        decode_span(operand, row->weight, column, &row->weight_type, extent);
        UNROLLED_FOR (i, extent.vectors)
            values[i] *= operand[i];
    }
    if (row->bias) {
        decode_span(operand, row->bias, column, &row->bias_type, extent);
        UNROLLED_FOR (i, extent.vectors)
            values[i] += operand[i];
    }
    write_span(&row->out, column, values, extent);
}

INLINE void aim(normalizer *state, ht_moments moments, float eps)
{
    double spread = sqrt(moments.variance + eps), zoom = 1;
    if (spread > 0x1p60)
        zoom = 0x1p-64;
    else if (spread < 0x1p-20 && fabs(moments.mean) < 1)
        zoom = 0x1p64;
    float mean = (float)(moments.mean * zoom);
    state->zoom = splat((float)zoom);
    state->mean = splat(mean);
    state->mean_rest = splat((float)(moments.mean * zoom - mean));
    state->factor = splat((float)(1 / (spread * zoom)));
}

INLINE void normalize_rows(ht_dtype plain, const ht_destination *to, const ht_rows *x,
                           const ht_rows *weight, const ht_rows *bias, const ht_moments *moments,
                           const ht_norm *norm)
{
    normalizer state = {.type = make_decoder(known_or(plain, x->dtype)),
                        .weight_type = make_decoder(weight->dtype),
                        .bias_type = make_decoder(bias->dtype),
                        .weight = weight->data,
                        .bias = bias->data,
                        .next_tile = to->rows * x->pitch,
                        .out = make_plain_writer(to, plain)};
    for (int64_t row = 0; row < to->rows; row++) {
        state.row = ht_row(x, row);
        aim(&state, moments[row], norm->eps);
        seek_row(&state.out, to, row);
        for_each_span(normalize_span, &state, to->columns);
    }
}

static void normalize(const ht_destination *to, const ht_rows *x, const ht_rows *weight,
                      const ht_rows *bias, const ht_moments *moments, const ht_norm *norm)
{
    WITH_CONSTANT_TYPE(plain_type(to, x), normalize_rows, to, x, weight, bias, moments, norm)
}

const ht_norm_kernels HT_HERE(ht_norm_kernels) = {.measure = measure, .normalize = normalize};
