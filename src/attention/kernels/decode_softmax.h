/* Between decode's two products: from a split's dots to its weights. A row's scale, where the cache
 * is read without it, is applied here: a key's to its dots, and a value's to its weights. */
#pragma once

#include "attention/kernels/decode_state.h"

/* Weights that carry a scale are made this much larger, so that no small scale underflows. */
#define WEIGHT_ZOOM 0x1p32F
/* A larger one might overflow where the value that it stands for does not. */
#define LARGEST_SCALE 0x1p60F

#define RARE static __attribute__((noinline, cold))

/* Multiplies scales by `factor`. Any that is too large or subnormal becomes NaN, and then this
 * returns true. */
static bool prepare_scales(const decode_side *side, ht_range keys, float factor)
{
    float *scales = side->scales;
    int64_t count = ht_length(keys);
    gather_scales(scales, side->cache, keys);
    f32v poison = splat(0);
    fill(scales, count, ht_round_up(count, LANES), 0);
    for (int64_t key = 0; key < count; key += LANES) {
        f32v scale = load(scales + key);
        f32v size = blend(equal(scale, splat(0)), splat(1), absolute(scale));
        size = blend(less(size, splat(FLT_MIN)), splat(INFINITY), size);
        scale = blend(less(size, splat(LARGEST_SCALE)), scale * factor, splat(NAN));
        store(scales + key, scale);
        poison = (f32v)max_int((i32v)poison, (i32v)absolute(scale));
    }
    return any(is_nan(poison));
}

/* Takes a row's scores that are not finite again, from the keys' whole values. */
RARE void score_alone(const decode_state *state, int64_t row)
{
    float *scores = state->scores + row * SCORE_PITCH;
    for (int64_t key = 0; key < ht_length(state->keys); key++)
        if (!isfinite(scores[key]) && sees(state, row, key))
            scores[key] = state->task->settings->scale *
                          dot_with_key(state->task, state->queries + row * state->depth,
                                       state->keys.first + key);
}

/* Caps and masks a row's scores. */
APART f32v adjust_scores(const decode_state *state, int64_t row)
{
    float *scores = state->scores + row * SCORE_PITCH, softcap = state->task->settings->softcap;
    const float *bias = state->bias;
    f32v top = splat(state->tops[row]);
    for (int64_t key = 0, count = ht_length(state->keys); key < count; key += LANES) {
        f32v score = load(scores + key);
        if (softcap != INFINITY)
            score = cap_score(score, softcap);
        if (bias)
            score = add_bias(score, load(bias + row * SCORE_PITCH + key));
        score = blend(first_lanes(count - key), score, splat(-INFINITY));
        store(scores + key, score);
        top = max(score, top);
    }
    return top;
}

/* Turns a row's dots into scores, and returns their maximum in some lane. */
INLINE f32v finish_scores(const decode_state *state, int64_t row, bool scaled)
{
    float *scores = state->scores + row * SCORE_PITCH;
    const float *scales = state->k.scales;
    f32v scale = splat(state->task->settings->scale),
         factor = splat(WIDENS_BY_TABLE ? 1 : state->k.factor), top = splat(state->tops[row]);
    i32v peak = {0};
    for (int64_t key = 0, count = ht_length(state->keys); key < count; key += LANES) {
        f32v score = load(scores + key) * factor * (scaled ? load(scales + key) : scale);
        peak = max_int(peak, (i32v)absolute(score));
        if (__builtin_expect(key + LANES > count, false))
            score = blend(first_lanes(count - key), score, splat(-INFINITY));
        store(scores + key, score);
        top = max(score, top);
    }
    bool is_doubtful = scaled && any(less_int(splat_int(INFINITY_BITS - 1), peak));
    if (is_doubtful)
        score_alone(state, row);
    bool is_plain = !is_doubtful && !state->bias && state->task->settings->softcap == INFINITY;
    return is_plain ? top : adjust_scores(state, row);
}

/* Adds a value that the product leaves out, for a query that sees it. */
RARE void weigh_alone(decode_state *state, int64_t row, const float *value, float weight)
{
    if (!state->has_lone_sums)
        fill(state->lone_sums, 0, state->rows * state->pitch, 0);
    state->has_lone_sums = true;
    float *sums = state->lone_sums + row * state->pitch;
    for (int64_t i = 0; i < state->pitch; i += LANES)
        store(sums + i, fmadd(load(value + i), splat(weight), load(sums + i)));
}

RARE void leave_out_odd_scales(decode_state *state)
{
    for (int64_t key = 0; key < ht_length(state->keys); key++) {
        if (!isnan(state->v.scales[key]))
            continue;
        state->v.scales[key] = 0;
        state->v.rows[key] = (const char *)zero_row;
        read_cache(state->piece, 0, &state->task->v, state->keys.first + key, 1);
        for (int64_t row = 0; row < state->rows; row++) {
            f32v score = splat(state->scores[row * SCORE_PITCH + key]);
            if (sees(state, row, key))
                weigh_alone(state, row, state->piece,
                            softmax_weight(score, softmax_shift(splat(state->tops[row])))[0]);
        }
    }
}

/* Within an eighth of 1 / x. */
INLINE f32v rough_reciprocal(f32v x)
{
    return (f32v)(0x7EF311C7U - (u32v)x);
}

/* Returns the weights' sums by lane. Weights that are rounded to bf16 count as what they became, so
 * that their errors cancel as far as the values agree. */
INLINE f32v make_weights(const decode_state *state, int64_t row, bool scaled, bool in_pairs)
{
    float *scores = state->scores + row * SCORE_PITCH;
    char *pairs = (char *)scores;
    const float *scales = state->v.scales;
    f32v left_out = splat(WIDENS_BY_TABLE ? 1 : state->v.factor);
    f32v shift = softmax_shift(splat(state->tops[row])), total = splat(0);
    for (int64_t key = 0, count = ht_length(state->keys); key < count; key += LANES) {
        f32v weight = softmax_weight(load(scores + key), shift);
        f32v scale = scaled ? load(scales + key) : left_out, factor = weight * scale;
        if (in_pairs) {
            u32v codes = round_to_bf16(factor);
            store_bytes(pairs + 2 * key, codes, VECTOR_BYTES / 2);
            f32v rounded = widen_bf16(codes);
            weight = scaled ? fmadd(rounded - factor, rough_reciprocal(scale), weight) : rounded;
        } else {
            store(scores + key, factor);
        }
        total += weight;
    }
    return total;
}

INLINE f32v make_row_weights(const decode_state *state, int64_t row)
{
    if (READS_BF16_PAIRS && state->v.in_pairs)
        return state->v.scales ? make_weights(state, row, true, true)
                               : make_weights(state, row, false, true);
    return state->v.scales ? make_weights(state, row, true, false)
                           : make_weights(state, row, false, false);
}

/* Turns dots into weights, and adds those to the sinks' under their maximum. Each step goes over
 * all the rows, which hides the latency of short ones. */
APART void fold_rows(decode_state *state)
{
    float old_tops[STATE_ROWS];
    memcpy(old_tops, state->tops, sizeof old_tops);
    if (state->k.scales)
        prepare_scales(&state->k, state->keys, state->task->settings->scale);
    for (int64_t row = 0; row < state->rows; row++)
        state->tops[row] = max_lanes(state->k.scales ? finish_scores(state, row, true)
                                                     : finish_scores(state, row, false));
    if (state->v.scales && prepare_scales(&state->v, state->keys, WEIGHT_ZOOM * state->v.factor))
        leave_out_odd_scales(state);
    for (int64_t first = 0; first < state->rows; first += LANES) {
        int64_t rows = ht_min(state->rows - first, LANES);
        f32v totals[LANES];
        for (int64_t i = 0; i < rows; i++)
            totals[i] = make_row_weights(state, first + i);
        f32v shrink = softmax_shrink(load(old_tops + first), load(state->tops + first));
        store(state->totals + first,
              fmadd(load(state->totals + first), shrink, sum_each_of(totals, rows)));
    }
}
