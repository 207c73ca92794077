/* AdamW and SGD, each in one pass over its tensors. */
#include "elementwise/kernels/optimizer.h"

#include "formats/kernels/decode.h"
#include "formats/kernels/writer.h"

enum {
    PREFETCH_BYTES = 2048
};

typedef struct {
    decoder type;
    const char *row;
} source;

typedef struct {
    int count;
    ht_step_factors factors;
    source gradient, before[HT_MOST_UPDATED];
    writer after[HT_MOST_UPDATED];
} stepper;

INLINE void read_span(f32v *values, const source *from, int64_t column, span extent)
{
    prefetch_span(from->row, column, PREFETCH_BYTES, &from->type, extent);
    decode_span(values, from->row, column, &from->type, extent);
}

/* Moves a tensor toward `values`, which become its new values, unrounded. */
INLINE void update(stepper *step, int tensor, ht_average weights, f32v *values, int64_t column,
                   span extent)
{
    f32v old[SPAN_VECTORS];
    read_span(old, &step->before[tensor], column, extent);
    UNROLLED_FOR (i, extent.vectors)
        values[i] = old[i] =
            fmadd(splat(weights.keep), old[i], times(splat(weights.take), values[i]));
    write_span(&step->after[tensor], column, old, extent);
}

INLINE void keep_largest(stepper *step, f32v *squares, int64_t column, span extent)
{
    f32v top[SPAN_VECTORS];
    read_span(top, &step->before[HT_MAX_MEAN_SQUARE], column, extent);
    UNROLLED_FOR (i, extent.vectors)
        squares[i] = top[i] = blend(is_nan(top[i]), top[i], max(top[i], squares[i]));
    write_span(&step->after[HT_MAX_MEAN_SQUARE], column, top, extent);
}

/* Roots and quotients of subnormals are slow, and a usual eps lets both be avoided: such a root is
 * lost beside it, and its reciprocal is finite. */
INLINE void divide_by_roots(f32v *values, const f32v *squares, float eps, span extent)
{
    if (__builtin_expect(eps < 0x1p-38F, false)) {
        UNROLLED_FOR (i, extent.vectors)
            values[i] /= square_root(squares[i]) + eps;
        return;
    }
    UNROLLED_FOR (i, extent.vectors)
        values[i] = times(values[i], 1 / (square_root(max(splat(FLT_MIN), squares[i])) + eps));
}

/* Not fused, or targets would differ wherever the two terms cancel. */
INLINE void add_decay(const stepper *step, float decay, f32v *gradient, int64_t column, span extent)
{
    f32v parameter[SPAN_VECTORS];
    read_span(parameter, &step->before[HT_PARAMETER], column, extent);
    UNROLLED_FOR (i, extent.vectors)
        gradient[i] += times(splat(decay), parameter[i]);
}

INLINE void adamw_span(void *state, int64_t column, span extent)
{
    stepper *step = state;
    const ht_adamw_factors *factors = &step->factors.adamw;
    f32v direction[SPAN_VECTORS], squares[SPAN_VECTORS];
    read_span(direction, &step->gradient, column, extent);
    if (__builtin_expect(factors->coupled_decay != 0, false))
        add_decay(step, factors->coupled_decay, direction, column, extent);
    UNROLLED_FOR (i, extent.vectors)
        squares[i] = times(direction[i], direction[i]);
    update(step, HT_MEAN_SQUARE, factors->mean_square, squares, column, extent);
    if (step->count > HT_MAX_MEAN_SQUARE)
        keep_largest(step, squares, column, extent);
    update(step, HT_MEAN, factors->mean, direction, column, extent);
    divide_by_roots(direction, squares, factors->eps, extent);
    update(step, HT_PARAMETER, factors->parameter, direction, column, extent);
}

INLINE void add_momentum(stepper *step, f32v *direction, int64_t column, span extent)
{
    const ht_sgd_factors *factors = &step->factors.sgd;
    f32v velocity[SPAN_VECTORS], old[SPAN_VECTORS];
    UNROLLED_FOR (i, extent.vectors)
        velocity[i] = direction[i];
    if (!factors->first) {
        read_span(old, &step->before[HT_VELOCITY], column, extent);
        UNROLLED_FOR (i, extent.vectors)
            velocity[i] = fmadd(splat(factors->velocity.keep), old[i],
                                times(splat(factors->velocity.take), velocity[i]));
    }
    UNROLLED_FOR (i, extent.vectors)
        direction[i] = factors->nesterov
                           ? fmadd(splat(factors->velocity.keep), velocity[i], direction[i])
                           : velocity[i];
    write_span(&step->after[HT_VELOCITY], column, velocity, extent);
}

INLINE void sgd_span(void *state, int64_t column, span extent)
{
    stepper *step = state;
    const ht_sgd_factors *factors = &step->factors.sgd;
    f32v direction[SPAN_VECTORS], parameter[SPAN_VECTORS];
    read_span(direction, &step->gradient, column, extent);
    read_span(parameter, &step->before[HT_PARAMETER], column, extent);
    UNROLLED_FOR (i, extent.vectors) {
        direction[i] *= factors->sign;
        if (factors->weight_decay != 0)
            direction[i] = fmadd(splat(factors->weight_decay), parameter[i], direction[i]);
    }
    if (step->count > HT_VELOCITY)
        add_momentum(step, direction, column, extent);
    UNROLLED_FOR (i, extent.vectors)
        parameter[i] = fmadd(splat(-factors->learning_rate), direction[i], parameter[i]);
    write_span(&step->after[HT_PARAMETER], column, parameter, extent);
}

INLINE void step_rows(span_body *body, const ht_step_rows *rows, const ht_step_factors *factors)
{
    stepper step = {.count = rows->count, .factors = *factors};
    step.gradient.type = make_decoder(rows->gradient.dtype);
    UNROLLED_FOR (i, HT_MOST_UPDATED) {
        int tensor = i < rows->count ? i : HT_PARAMETER;
        step.before[i].type = make_decoder(rows->before[tensor].dtype);
        step.after[i] = make_writer(&rows->after[tensor]);
    }
    for (int64_t row = 0; row < rows->after->rows; row++) {
        step.gradient.row = ht_row(&rows->gradient, row);
        UNROLLED_FOR (i, HT_MOST_UPDATED) {
            int tensor = i < rows->count ? i : HT_PARAMETER;
            step.before[i].row = ht_row(&rows->before[tensor], row);
            seek_row(&step.after[i], row);
        }
        for_each_span(body, &step, rows->after->columns);
    }
}

static void adamw(const ht_step_rows *rows, const ht_step_factors *factors)
{
    step_rows(adamw_span, rows, factors);
}

static void sgd(const ht_step_rows *rows, const ht_step_factors *factors)
{
    step_rows(sgd_span, rows, factors);
}

const ht_optimizer_kernels HT_HERE(ht_optimizer_kernels) = {.adamw = adamw, .sgd = sgd};
