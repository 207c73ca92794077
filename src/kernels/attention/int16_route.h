/* Both products on int16 pair dots, and the guard that keeps the accuracy promise. The limits are
 * standard deviations, in units of the promise's u; the promise itself is 8u. */
#ifndef HT_KERNELS_ATTENTION_INT16_ROUTE_H
#define HT_KERNELS_ATTENTION_INT16_ROUTE_H

#include "kernels/attention/int16_packing.h"

#define SCORE_ERROR_LIMIT 1.25F
#define SUM_ERROR_LIMIT 1.5F

/* A score's error has a deviation of at most the product of the two steps times this: each
 * operand's rounding, of variance 1/12, meets the other's norm. It is known before the product is
 * taken. */
#define SCORE_ERROR_PER_STEP (SCORE_NORM * 0.40825F)

INLINE bool strip_suits_int16(const tile_state *state, const query_tile *queries, int64_t key)
{
    float steps = queries->widest_step * state->block.widest_step[key / TILE_ROWS];
    return steps <= state->task->settings->unit * (SCORE_ERROR_LIMIT / SCORE_ERROR_PER_STEP);
}

/* Where even the usual score is far too large, the final check seldom passes either. */
static inline bool head_suits_int16(const tile_state *state, float usual_norms)
{
    const ht_attention_settings *settings = state->task->settings;
    float steps = usual_norms * fabsf(settings->scale) / (SCORE_NORM * SCORE_NORM);
    return steps * SCORE_ERROR_PER_STEP <= settings->unit * (3 * SCORE_ERROR_LIMIT);
}

INLINE void score_strip_int16(const tile_state *state, const query_tile *queries, int64_t key,
                              f32v *top, int vectors)
{
    per_query *scores = state->scores + key;
    tile product;
    multiply_strip(&product, DOT_I16, vectors, state->block.key_pairs + key, BLOCK_KEYS,
                   (const per_query *)queries->query_pairs, state->pairs);
    UNROLLED_FOR (i, vectors) {
        f32v step = queries->step[i], offset = queries->offset[i], highest = top[i];
        UNROLLED_FOR (row, TILE_ROWS) {
            f32v sum = tile_sum(&product, DOT_I16, row, i) * state->block.key_steps[key + row];
            f32v score = fmadd(sum, step, offset);
            scores[row][i] = score;
            highest = max(highest, score);
        }
        top[i] = highest;
    }
}

/* The variance that a block adds to each of a query's sums, less what is sure to be harmless.
 * `mass` and `energy` are the sum of its weights and of their squares; the result is for integer
 * values.
 *
 * Each random rounding has a variance of 1/6 on average. The promise is relative to the same sums
 * over |v|, which are at least SMALL_VALUE times the weights on values that are not small. That
 * clears flat attention, whose sums cancel and so look too small to the final check. */
INLINE f32v block_noise(const tile_state *state, f32v mass, f32v energy, f32v norm)
{
    const float per_energy = (1 + VALUE_NORM * VALUE_NORM / (WEIGHT_NORM * WEIGHT_NORM)) / 6;
    f32v harmless = max(mass - norm * state->block.small_root, splat(0)) *
                    (SMALL_VALUE * SUM_ERROR_LIMIT * state->task->settings->unit);
    f32v excess = energy * per_energy - harmless * harmless;
    /* What is to spare covers other blocks, unless a channel was passed over for being zero. */
    return state->block.all_live ? excess : max(splat(0), excess);
}

/* Turns scores into weights that carry their values' steps, and sums each query's squares. */
INLINE void exponentiate(const tile_state *state, const query_tile *queries, strip_range keys,
                         f32v *energy, int vectors)
{
    per_query *scores = state->scores;
    per_query shift;
    UNROLLED_FOR (i, vectors) {
        shift[i] = softmax_shift(queries->top[i]);
        energy[i] = splat(0x1p-90F); /* squares too small for f32 count as noise */
    }
    for (int64_t key = keys.begin; key < keys.end; key += 2)
        UNROLLED_FOR (j, 2) {
            f32v log2_step = splat(state->block.log2_value_steps[key + j]);
            UNROLLED_FOR (i, vectors) {
                f32v power = fmadd(scores[key + j][i] - shift[i], splat(LOG2_E), log2_step);
                f32v weight = exp2v(power, EXP_COARSE);
                scores[key + j][i] = weight;
                energy[i] = fmadd(weight, weight, energy[i]);
            }
        }
}

/* Turns weights into pairs of integers, in place. `mass` is their sum, and `total` that without
 * the values' steps. */
INLINE void round_weights(const tile_state *state, strip_range keys, const f32v *norm, f32v *total,
                          f32v *mass, int vectors)
{
    const key_block *block = &state->block;
    per_query *weights = state->scores, *pairs = weights + keys.begin / 2;
    per_query factor;
    UNROLLED_FOR (i, vectors) {
        factor[i] = WEIGHT_NORM / norm[i];
        total[i] = mass[i] = splat(0);
    }
    for (int64_t key = keys.begin; key < keys.end; key += 2, pairs++) {
        f32v undo[2], dithers[2];
        UNROLLED_FOR (j, 2) {
            undo[j] = splat(block->value_factors[key + j]);
            dithers[j] = splat(block->weight_dither[key + j]);
        }
        UNROLLED_FOR (i, vectors) {
            f32v first = weights[key][i], second = weights[key + 1][i];
            total[i] += fmadd(first, undo[0], second * undo[1]);
            mass[i] += first + second;
            /* The dither includes 2^15, which puts the whole part in the middle two bytes. */
            u32v low = (u32v)fmadd(first, factor[i], dithers[0]) >> 8;
            u32v high = (u32v)fmadd(second, factor[i], dithers[1]) << 8;
            (*pairs)[i] = (f32v)(high ^ ((high ^ low) & 0xFFFF));
        }
    }
}

INLINE void weigh_int16(const tile_state *state, query_tile *queries, strip_range keys,
                        const f32v *shrink, int vectors)
{
    const key_block *block = &state->block;
    per_query energy, norm, total, mass, step;
    exponentiate(state, queries, keys, energy, vectors);
    UNROLLED_FOR (i, vectors)
        norm[i] = square_root(energy[i]);
    round_weights(state, keys, norm, total, mass, vectors);

    float value_step = 1 / block->value_gain;
    UNROLLED_FOR (i, vectors) {
        f32v noise = block_noise(state, mass[i], energy[i], norm[i]) * (value_step * value_step);
        noise = blend(equal(mass[i], splat(0)), splat(0), noise);
        queries->noise[i] = fmadd(queries->noise[i] * shrink[i], shrink[i], noise);
        queries->total[i] = fmadd(queries->total[i], shrink[i], total[i]);
        step[i] = norm[i] * (value_step / WEIGHT_NORM);
    }
    add_values(state, queries, keys, shrink, step, DOT_I16, vectors);
    for (int64_t channel = 0; channel < state->channels; channel += LANES)
        store(queries->live + channel,
              max(load(queries->live + channel), load(block->live + channel)));
}

#endif
