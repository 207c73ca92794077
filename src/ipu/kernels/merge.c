/* The arithmetic on softmax states, a vector of rows at a time. */
#include "ipu/kernels/merge.h"

#include "elementwise/kernels/sum.h"
#include "vector/exp.h"

/* One value a row, from `row` on. */
INLINE f32v load_rows(const float *values, const ht_merge_state *state, int64_t row)
{
    if (state->rows == 1) /* a vector's load would wait for the store of a single float */
        return splat(values[0]);
    return load_first(values + row, ht_min(state->rows - row, LANES));
}

static void start(ht_merge_state *state, int64_t rows)
{
    state->rows = rows;
    for (int64_t row = 0; row < rows; row += LANES) {
        store(state->tops + row, splat(-INFINITY));
        store(state->totals + row, splat(0));
    }
}

static void raise_tops(ht_merge_state *state, const float *maxima)
{
    for (int64_t row = 0; row < state->rows; row += LANES) {
        f32v top = load(state->tops + row);
        store(state->tops + row, blend(is_nan(top), top, max(top, load_rows(maxima, state, row))));
    }
}

static void weigh(ht_merge_state *state, float *weights, const float *maxima, const float *sums,
                  bool adds)
{
    for (int64_t row = 0; row < state->rows; row += LANES) {
        f32v maximum = load_rows(maxima, state, row);
        f32v weight = softmax_shrink(maximum, load(state->tops + row));
        store(weights + row, blend(equal(maximum, splat(-INFINITY)), splat(HT_ABSENT), weight));
        f32v sum = sums ? load_rows(sums, state, row) : splat(1);
        if (adds)
            store(state->totals + row, fmadd(weight, sum, load(state->totals + row)));
    }
}

static void divide(const ht_merge_state *state, float *weights)
{
    for (int64_t row = 0; row < state->rows; row += LANES) {
        f32v total = load(state->totals + row), weight = load(weights + row) / total;
        store(weights + row, blend(equal(total, splat(0)), splat(HT_ABSENT), weight));
    }
}

/* For x of at least 1, or NaN: 2 atanh((m - 1) / (m + 1)), where x is m times a power of two. */
INLINE f32v logarithm(f32v x)
{
    static const float series[] = {2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2};
    const float ln_2 = 0.693147181F;
    const int32_t root_half = 0x3F3504F3;
    i32v exponent = ((i32v)x - root_half) >> 23;
    f32v m = (f32v)((u32v)x - ((u32v)exponent << 23)), s = (m - 1) / (m + 1);
    return blend(is_nan(x), x,
                 fmadd(to_float(exponent), splat(ln_2), s * polynomial(s * s, series, 4)));
}

static void find_lses(const ht_merge_state *state, float *lses)
{
    for (int64_t row = 0; row < state->rows; row += LANES)
        store(lses + row,
              load(state->tops + row) + logarithm(max(splat(1), load(state->totals + row))));
}

const ht_merge_kernels HT_HERE(ht_merge_kernels) = {
    .start = start, .raise = raise_tops, .weigh = weigh, .divide = divide, .find_lses = find_lses};
