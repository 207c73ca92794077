/* Queries, keys and values as pairs of int16, scaled so that no int32 sum can overflow: by the
 * Cauchy-Schwarz inequality, it is at most the product of its operands' 2-norms. */
#ifndef HT_KERNELS_ATTENTION_INT16_PACKING_H
#define HT_KERNELS_ATTENTION_INT16_PACKING_H

#include "kernels/attention/balance.h"

/* Both products of norms are just under 2^31, with room for rounding. */
#define SCORE_NORM 46300.0F  /* of a query, and of a key */
#define WEIGHT_NORM 32750.0F /* of a query's weights in a block */
#define VALUE_NORM 65500.0F  /* of a channel of a block's values */
#define LARGEST_INT 32765.0F

/* The guard counts the integer values below this, which say little of a sum's size. */
#define SMALL_VALUE 512.0F

INLINE f32v pair_up(i32v low, i32v high)
{
    return (f32v)(((u32v)low & 0xFFFF) | (u32v)high << 16);
}

/* Packs the LANES queries or keys in `from` [depth][pitch], each less `mean` if that is not NULL
 * and times `gain`. Returns their steps, which are infinite or NaN for a row that cannot be packed.
 */
INLINE f32v pack_rows(float *pairs, const float *from, int64_t pitch, int64_t depth,
                      const float *mean, const float *gain)
{
    f32v energy[2] = {splat(0x1p-100F), splat(0)}, peak[2] = {splat(0), splat(0)};
    for (int64_t d = 0; d < depth; d += 2)
        UNROLLED_FOR (i, 2) {
            f32v x = (load(from + (d + i) * pitch) - (mean ? mean[d + i] : 0)) * gain[d + i];
            energy[i] = fmadd(x, x, energy[i]);
            peak[i] = max(peak[i], absolute(x));
        }
    f32v step = max(max(peak[0], peak[1]) * (1 / LARGEST_INT),
                    square_root(energy[0] + energy[1]) * (1 / SCORE_NORM));
    f32v factor = 1 / step;
    for (int64_t d = 0; d < depth; d += 2) {
        i32v whole[2];
        UNROLLED_FOR (i, 2) {
            f32v x = (load(from + (d + i) * pitch) - (mean ? mean[d + i] : 0)) * gain[d + i];
            whole[i] = round_to_int(x * factor);
        }
        store(pairs + d / 2 * pitch, pair_up(whole[0], whole[1]));
    }
    return step;
}

INLINE f32v nan_to_infinity(f32v x)
{
    return min(x, splat(INFINITY));
}

static inline void pack_queries(const tile_state *state, query_tile *queries)
{
    const head_balance *balance = &state->balance;
    float scale = state->task->settings->scale;
    f32v widest = splat(0);
    for (int i = 0; i < queries->vectors; i++) {
        f32v offset[2] = {0};
        for (int64_t d = 0; d < state->depth; d += 2)
            UNROLLED_FOR (j, 2)
                offset[j] =
                    fmadd(queries->queries[d + j][i], splat(balance->key_mean[d + j]), offset[j]);
        queries->offset[i] = (offset[0] + offset[1]) * scale;
        queries->step[i] = scale * pack_rows((float *)&queries->query_pairs[0][i],
                                             (const float *)&queries->queries[0][i], TILE_COLUMNS,
                                             state->depth, NULL, balance->query_gain);
        widest = max(widest, nan_to_infinity(absolute(queries->step[i])));
        queries->noise[i] = splat(0);
    }
    queries->widest_step = max_lanes(widest);
    memset(queries->live, 0, (size_t)state->pitch * sizeof *queries->live);
}

static inline void pack_keys(const tile_state *state, key_block *block, int64_t keys)
{
    for (int64_t key = 0; key < keys; key += LANES) {
        f32v step = pack_rows(block->key_pairs + key, block->keys + key, BLOCK_KEYS, state->depth,
                              state->balance.key_mean, state->balance.key_gain);
        store(block->key_steps + key,
              blend(first_lanes(block->count - key), nan_to_infinity(step), splat(0)));
    }
    for (int64_t strip = 0; strip * TILE_ROWS < block->count; strip++) {
        const float *steps = block->key_steps + strip * TILE_ROWS;
        float widest = 0;
        UNROLLED_FOR (i, TILE_ROWS)
            widest = steps[i] > widest ? steps[i] : widest;
        block->widest_step[strip] = widest;
    }
}

/* Gives each row of values a step of about its largest element, which its weights then carry: a
 * sink's tiny value, or one huge row, costs the others nothing. False if a row is too large. */
static inline bool choose_value_steps(const tile_state *state, key_block *block, int64_t keys)
{
    int64_t pitch = state->pitch, width = state->channels;
    for (int64_t key = 0; key < keys; key += LANES) {
        f32v peaks[LANES] = {0};
        for (int64_t channel = 0; channel < width; channel += LANES) {
            f32v gain = load(state->balance.value_gain + channel);
            UNROLLED_FOR (i, LANES)
                peaks[i] = max(peaks[i],
                               absolute(load(block->values + (key + i) * pitch + channel) * gain));
        }
        transpose(peaks);
        f32v peak = splat(0x1p-40F);
        UNROLLED_FOR (i, LANES)
            peak = max(peak, peaks[i]);
        if (any(less(splat(0x1p60F), peak)))
            return false;
        /* A float's bits are a broken line just under its logarithm. */
        f32v log2_step = fmadd(to_float((i32v)peak), splat(0x1p-23F), splat(0.09F - 127));
        store(block->log2_value_steps + key, log2_step);
        store(block->value_factors + key, exp2v(-log2_step, EXP_FULL));
    }
    return true;
}

/* The largest 2-norm of a channel, once rows have their factors. It also finds the live channels.
 */
static inline float widest_channel(const tile_state *state, key_block *block, int64_t keys)
{
    int64_t pitch = state->pitch;
    f32v widest = splat(0);
    for (int64_t channel = 0; channel < state->channels; channel += LANES) {
        f32v gain = load(state->balance.value_gain + channel), energy[2] = {0};
        u32v bits = {0};
        for (int64_t key = 0; key < keys; key += 2)
            UNROLLED_FOR (i, 2) {
                f32v raw = load(block->values + (key + i) * pitch + channel);
                f32v x = raw * gain * block->value_factors[key + i];
                energy[i] = fmadd(x, x, energy[i]);
                bits |= (u32v)raw;
            }
        store(block->live + channel,
              blend(less_int(splat_int(0), (i32v)(bits & ~SIGN_BIT)), splat(1), splat(0)));
        widest = max(widest, energy[0] + energy[1]);
    }
    return sqrtf(max_lanes(widest));
}

/* Values and weights are rounded up or down at random, with the right mean. So their errors are
 * independent from key to key whatever the data, which is what the guard counts on. */
static inline void pack_values(const tile_state *state, key_block *block, int64_t keys)
{
    float nudges[BLOCK_KEYS], factors[BLOCK_KEYS];
    block->value_gain = 1 / fmaxf(widest_channel(state, block, keys) / VALUE_NORM, 1 / LARGEST_INT);
    for (int64_t key = 0; key < keys; key += LANES) {
        store(nudges + key, dither(block->begin + key, 2) - (0.5F - 0x1p-9F));
        store(block->weight_dither + key, dither(block->begin + key, 3) + 0x1p15F);
        store(factors + key, load(block->value_factors + key) * block->value_gain);
    }

    int64_t pitch = state->pitch;
    f32v most_small = splat(0), live = splat(0);
    for (int64_t channel = 0; channel < state->channels; channel += LANES) {
        f32v gain = load(state->balance.value_gain + channel);
        f32v small = splat((float)(block->count - keys));
        for (int64_t key = 0; key < keys; key += 2) {
            i32v whole[2];
            UNROLLED_FOR (i, 2) {
                f32v x = fmadd(load(block->values + (key + i) * pitch + channel) * gain,
                               splat(factors[key + i]), splat(nudges[key + i]));
                small = blend(less(absolute(x), splat(SMALL_VALUE)), small + 1, small);
                whole[i] = round_to_int(x);
            }
            store(block->value_pairs + key / 2 * pitch + channel, pair_up(whole[0], whole[1]));
        }
        most_small = max(most_small, small * load(block->live + channel));
        live += load(block->live + channel);
    }
    block->all_live = sum_lanes(live) == (float)state->task->v.columns;
    block->small_root = sqrtf(max_lanes(most_small));
}

/* Returns false if the values cannot be packed. */
static __attribute__((noinline)) bool pack_block(tile_state *state)
{
    key_block *block = &state->block;
    int64_t keys = padded_keys(block->count);
    if (!choose_value_steps(state, block, keys))
        return false;
    pack_keys(state, block, keys);
    pack_values(state, block, keys);
    return true;
}

#endif
