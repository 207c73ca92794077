#include "kernels/norm.h"

#include "kernels/vector/decode.h"
#include "kernels/vector/writer.h"

/* Sums the deviations x * zoom - centre, and their squares. The zoom is a power of two. */
typedef struct {
    decoder type;
    const char *row;
    f32v zoom, centre;
    f32v sums[SPAN_VECTORS], squares[SPAN_VECTORS];
} meter;

INLINE void measure_span(void *state, int64_t column, span extent)
{
    meter *row = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, row->row, column, &row->type, extent);
    UNROLLED_FOR (i, extent.vectors) {
        f32v deviation = fmadd(values[i], row->zoom, -row->centre);
        if (extent.vectors == 1)
            deviation = blend(first_lanes(extent.lanes), deviation, splat(0));
        row->sums[i] += deviation;
        row->squares[i] = fmadd(deviation, deviation, row->squares[i]);
    }
}

INLINE float sum_span_lanes(const f32v v[SPAN_VECTORS])
{
    return sum_lanes((v[0] + v[1]) + (v[2] + v[3]));
}

/* One pass about zero suits most rows. Another is made if the squares left f32's range, or if the
 * mean proves so large that subtracting its square would cancel. */
INLINE ht_moments measure_row(meter *state, int64_t columns, double share, const ht_norm *norm)
{
    float zoom = 1, centre = 0;
    double unzoom = 1;
    for (int pass = 0;; pass++) {
        state->zoom = splat(zoom);
        state->centre = splat(centre);
        UNROLLED_FOR (i, SPAN_VECTORS)
            state->sums[i] = state->squares[i] = splat(0);
        for_each_span(measure_span, state, columns);
        double offset = norm->centred ? sum_span_lanes(state->sums) * share : 0;
        double square = sum_span_lanes(state->squares) * share;

        if (pass == 0 && !(square < 0x1p112 && square + norm->eps > 0x1p-70)) {
            zoom = square < 1 ? 0x1p86F : 0x1p-72F;
            unzoom = 1.0 / zoom;
        } else if (pass < 3 && 2 * offset * offset > square) {
            centre = (float)(centre + offset);
        } else {
            double variance = square < offset * offset ? 0 : square - offset * offset;
            return (ht_moments){(centre + offset) * unzoom, variance * unzoom * unzoom};
        }
    }
}

static void measure(ht_moments *moments, int64_t seen, const ht_rows *x, int64_t rows,
                    int64_t columns, const ht_norm *norm)
{
    meter state = {.type = make_decoder(x->dtype)};
    double share = 1 / (double)columns, weight = (double)columns / (double)(seen + columns);
    for (int64_t row = 0; row < rows; row++) {
        state.row = ht_row(x, row);
        ht_moments part = measure_row(&state, columns, share, norm);
        if (seen > 0) { /* Chan's rule for joining variances */
            double step = part.mean - moments[row].mean;
            part.mean = moments[row].mean + step * weight;
            part.variance = part.variance * weight +
                            (moments[row].variance + step * step * weight) * (1 - weight);
        }
        moments[row] = part;
    }
}

/* The mean is in two parts, since rounding it to f32 could cost more than the deviations. */
typedef struct {
    decoder type, weight_type, bias_type;
    const char *row, *weight, *bias;
    f32v zoom, mean, mean_rest, factor;
    writer out;
} normalizer;

INLINE void normalize_span(void *state, int64_t column, span extent)
{
    normalizer *row = state;
    f32v values[SPAN_VECTORS], operand[SPAN_VECTORS];
    decode_span(values, row->row, column, &row->type, extent);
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
    else if (spread < 0x1p-60 && fabs(moments.mean) < 1)
        zoom = 0x1p64;
    float mean = (float)(moments.mean * zoom);
    state->zoom = splat((float)zoom);
    state->mean = splat(mean);
    state->mean_rest = splat((float)(moments.mean * zoom - mean));
    state->factor = splat((float)(1 / (spread * zoom)));
}

static void normalize(const ht_destination *to, const ht_rows *x, const ht_rows *weight,
                      const ht_rows *bias, const ht_moments *moments, const ht_norm *norm)
{
    normalizer state = {.type = make_decoder(x->dtype),
                        .weight_type = make_decoder(weight->dtype),
                        .bias_type = make_decoder(bias->dtype),
                        .weight = weight->data,
                        .bias = bias->data,
                        .out = make_writer(to)};
    for (int64_t row = 0; row < to->rows; row++) {
        state.row = ht_row(x, row);
        aim(&state, moments[row], norm->eps);
        seek_row(&state.out, to, row);
        for_each_span(normalize_span, &state, to->columns);
    }
}

const ht_norm_kernels HT_HERE(ht_norm_kernels) = {.measure = measure, .normalize = normalize};
