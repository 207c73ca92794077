/* Both products on int16 pair dots, and the guard that keeps the accuracy promise. The limits are
 * standard deviations, in units of the promise's u; the promise itself is 8u. */
#ifndef HT_KERNELS_ATTENTION_INT16_ROUTE_H
#define HT_KERNELS_ATTENTION_INT16_ROUTE_H

#include "kernels/attention/pack_scores.h"
#include "kernels/attention/pack_values.h"

#define SCORE_ERROR_LIMIT 1.25F

/* Each operand's rounding, of variance 1/12 of its step's square, meets the other's norm. So a
 * score's error is known before the product is taken. */
INLINE bool scores_suit_int16(const tile_state *state, row_bounds q, row_bounds k, float limit)
{
    float from_q = q.step * k.norm, from_k = k.step * q.norm;
    limit *= state->task->settings->unit;
    return from_q * from_q + from_k * from_k <= 12 * limit * limit;
}

INLINE bool keys_suit_int16(const tile_state *state, const query_tile *queries, row_bounds keys)
{
    return FAST_I16_DOT && queries->on_int16 &&
           scores_suit_int16(state, queries->bounds, keys, SCORE_ERROR_LIMIT);
}

/* Where even the usual score is far too large, the final check seldom passes either. */
static inline bool head_suits_int16(const tile_state *state, float usual_norms)
{
    float size = usual_norms * fabsf(state->task->settings->scale);
    return scores_suit_int16(state, (row_bounds){size / SCORE_NORM, size},
                             (row_bounds){1 / SCORE_NORM, 1}, 3 * SCORE_ERROR_LIMIT);
}

INLINE void score_strip_int16(const tile_state *state, const query_tile *queries, int64_t strip,
                              f32v *top, int vectors)
{
    const key_block *block = &state->block;
    strip_operand keys = {{block->key_pairs, BLOCK_KEYS, 1}, block->key_terms};
    tile_shape shape = strip_shape(DOT_I16, vectors);
    for (int64_t key = strip; key < strip + TILE_ROWS; key += shape.rows) {
        per_query *scores = state->scores + key;
        tile product;
        multiply_strip(&product, shape, keys, key, (const per_query *)queries->query_pairs,
                       queries->start, state->pairs);
        UNROLLED_FOR (i, vectors) {
            f32v step = queries->step[i], offset = queries->offset[i], highest = top[i];
            UNROLLED_FOR (row, shape.rows) {
                f32v sum =
                    fmadd(tile_sum(&product, DOT_I16, row, i), splat(block->key_steps[key + row]),
                          splat(block->key_offsets[key + row]));
                f32v score = fmadd(sum, step, offset);
                scores[row][i] = score;
                highest = max(highest, score);
            }
            top[i] = highest;
        }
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
    float ratio = state->block.value_norm / state->block.weight_norm;
    float per_energy = (1 + ratio * ratio) / 6;
    f32v harmless = max(mass - norm * state->block.small_root, splat(0)) *
                    (SMALL_VALUE * HT_SUM_ERROR_LIMIT * state->task->settings->unit);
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

/* What a query's weights in a block add up to. */
typedef struct {
    f32v total; /* without the values' steps */
    i32v mass;  /* as integers */
    i32v own_terms;
} weight_tally;

/* Turns weights into pairs of integers, in place. */
INLINE void round_weights(const tile_state *state, strip_range keys, const f32v *factor,
                          weight_tally *tallies, int vectors)
{
    enum {
        PAIRS = SPARE_ADDERS ? 2 : 1
    };
    const key_block *block = &state->block;
    per_query *weights = state->scores, *pairs = weights + keys.begin / 2;
    for (int64_t first = keys.begin; first < keys.end; first += 2 * PAIRS, pairs += PAIRS)
        UNROLLED_FOR (i, vectors) {
            f32v total = splat(0);
            u32v words[PAIRS];
            UNROLLED_FOR (pair, PAIRS) {
                u32v whole[2];
                UNROLLED_FOR (j, 2) {
                    int64_t key = first + 2 * pair + j;
                    f32v weight = weights[key][i], undo = splat(block->value_factors[key]);
                    total = pair + j ? fmadd(weight, undo, total) : weight * undo;
                    /* The dither includes 2^15, which puts the whole part in the middle bytes. */
                    whole[j] = (u32v)fmadd(weight, factor[i], splat(block->weight_dither[key]));
                }
                words[pair] = pair_middles(whole[0], whole[1]);
                pairs[pair][i] = (f32v)words[pair];
                tallies[i].mass = dot_i16(tallies[i].mass, words[pair], splat_bits(0x10001));
            }
            tallies[i].total += total;
            if (is_crossed(i, vectors))
                tallies[i].own_terms = dot_i16(tallies[i].own_terms, words[0], words[PAIRS - 1]);
        }
}

/* The values' own terms over `keys`, in `state->rows`. */
INLINE const uint32_t *value_terms(const tile_state *state, strip_range keys)
{
    const uint32_t *before = state->block.value_terms + keys.begin / TILE_ROWS * state->pitch;
    const uint32_t *through = state->block.value_terms + keys.end / TILE_ROWS * state->pitch;
    if (keys.begin == 0)
        return through;
    for (int64_t channel = 0; channel < state->channels; channel += LANES)
        store(state->rows + channel,
              (f32v)((u32v)load(through + channel) - (u32v)load(before + channel)));
    return (const uint32_t *)state->rows;
}

INLINE void weigh_int16(const tile_state *state, query_tile *queries, strip_range keys,
                        block_weights *weights, int vectors)
{
    const key_block *block = &state->block;
    per_query energy, norm, factor;
    weight_tally tallies[TILE_VECTORS] = {0};
    exponentiate(state, queries, keys, energy, vectors);
    UNROLLED_FOR (i, vectors) {
        norm[i] = square_root(energy[i]);
        factor[i] = block->weight_norm / norm[i];
    }
    round_weights(state, keys, factor, tallies, vectors);

    UNROLLED_FOR (i, vectors) {
        f32v step = norm[i] * (1 / block->weight_norm), shrink = weights->shrink[i];
        f32v noise = block_noise(state, to_float(tallies[i].mass) * step, energy[i], norm[i]);
        noise = blend(equal(tallies[i].total, splat(0)), splat(0),
                      noise * (1 / (VALUE_PEAK * VALUE_PEAK)));
        queries->noise[i] = fmadd(queries->noise[i] * shrink, shrink, noise);
        queries->total[i] = fmadd(queries->total[i], shrink, tallies[i].total);
        weights->step[i] = step * (1 / VALUE_PEAK);
        weights->start[i] = (u32v)tallies[i].mass * VALUE_SHIFT - (u32v)tallies[i].own_terms;
    }
    weights->value_terms = SPARE_ADDERS ? value_terms(state, keys) : NULL;
    add_values(state, queries, keys, weights, DOT_I16, vectors);
    for (int64_t channel = 0; channel < state->channels; channel += LANES)
        store(queries->live + channel,
              max(load(queries->live + channel), load(block->live + channel)));
}

#endif
