/* A tile's weights, and their product with the values on int16 pair dots. Each weight carries the
 * step of its packed value, so in the weights' units no value is above 1. */
#pragma once

#include "attention/kernels/guard.h"

/* Turns scores into weights, in place, and adds them to the totals. */
INLINE void exponentiate(const prefill_state *state, query_tile *queries, ht_range keys,
                         const f32v *shrink, weight_sizes *sizes, int vectors)
{
    per_query *scores = state->scores;
    per_query shift, largest, mass, total;
    UNROLLED_FOR (i, vectors) {
        shift[i] = softmax_shift(queries->top[i]);
        largest[i] = mass[i] = total[i] = splat(0);
    }
    for (int64_t key = keys.first; key < keys.end; key += 2)
        UNROLLED_FOR (j, 2) {
            f32v log2_step = splat(state->block.log2_value_steps[key + j]);
            f32v undo = splat(state->block.value_factors[key + j]);
            UNROLLED_FOR (i, vectors) {
                f32v power = fmadd(scores[key + j][i] - shift[i], splat(LOG2_E), log2_step);
                f32v weight = exp2v(power, EXP_COARSE);
                scores[key + j][i] = weight;
                largest[i] = max(largest[i], weight);
                mass[i] += weight;
                total[i] = fmadd(weight, undo, total[i]);
            }
        }
    UNROLLED_FOR (i, vectors) {
        sizes[i] = (weight_sizes){.largest = largest[i], .mass = mass[i]};
        queries->total[i] = fmadd(queries->total[i], shrink[i], total[i]);
    }
}

/* Turns weights into pairs of integers, in place, and gives what their sums must start at. */
INLINE void round_weights(const prefill_state *state, ht_range keys, const f32v *factor,
                          u32v *start, int vectors)
{
    enum {
        PAIRS = SPARE_ADDERS ? 2 : 1
    };
    const key_block *block = &state->block;
    per_query *weights = state->scores, *pairs = weights + keys.first / 2;
    i32v mass[TILE_VECTORS] = {0}, own_terms[TILE_VECTORS] = {0};
    for (int64_t first = keys.first; first < keys.end; first += 2 * PAIRS, pairs += PAIRS)
        UNROLLED_FOR (i, vectors) {
            u32v words[PAIRS];
            UNROLLED_FOR (pair, PAIRS) {
                u32v whole[2];
                UNROLLED_FOR (j, 2) {
                    int64_t key = first + 2 * pair + j;
                    /* The dither includes 2^15, which puts the whole part in the middle bytes. */
                    whole[j] =
                        (u32v)fmadd(weights[key][i], factor[i], splat(block->weight_dither[key]));
                }
                words[pair] = pair_middles(whole[0], whole[1]);
                pairs[pair][i] = (f32v)words[pair];
                if (VALUE_SHIFT != 0)
                    mass[i] = dot_i16(mass[i], words[pair], splat_bits(0x10001));
            }
            if (is_crossed(i, vectors))
                own_terms[i] = dot_i16(own_terms[i], words[0], words[PAIRS - 1]);
        }
    UNROLLED_FOR (i, vectors)
        start[i] = (u32v)mass[i] * VALUE_SHIFT - (u32v)own_terms[i];
}

/* The values' own terms over `keys`, in `state->rows`. */
INLINE const uint32_t *value_terms(const prefill_state *state, ht_range keys)
{
    const uint32_t *before = state->block.value_terms + keys.first / TILE_ROWS * state->pitch;
    const uint32_t *through = state->block.value_terms + keys.end / TILE_ROWS * state->pitch;
    if (keys.first == 0)
        return through;
    for (int64_t channel = 0; channel < state->channels; channel += LANES)
        store(state->rows + channel,
              (f32v)((u32v)load(through + channel) - (u32v)load(before + channel)));
    return (const uint32_t *)state->rows;
}

INLINE void weigh_int16(const prefill_state *state, query_tile *queries, ht_range keys,
                        block_weights *weights, int vectors)
{
    weight_sizes sizes[TILE_VECTORS];
    exponentiate(state, queries, keys, weights->shrink, sizes, vectors);
    per_query factor;
    bool any_light = false;
    UNROLLED_FOR (i, vectors) {
        guard_weights(state, queries, keys, i, &sizes[i], weights->shrink[i]);
        any_light |= any(less(splat(0), sizes[i].largest));
        f32v step = weight_step(sizes[i]);
        factor[i] = 1 / step;
        weights->step[i] = step * (1 / VALUE_PEAK);
    }
    if (!any_light) {
        for (int64_t channel = 0; channel < state->channels; channel++)
            UNROLLED_FOR (i, vectors)
                queries->sums[channel][i] *= weights->shrink[i];
        return;
    }
    round_weights(state, keys, factor, weights->start, vectors);
    weights->value_terms = SPARE_ADDERS ? value_terms(state, keys) : NULL;
    add_values(state, queries, keys, weights, DOT_I16, vectors);
}
