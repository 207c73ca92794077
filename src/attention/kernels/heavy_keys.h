/* A query's heaviest keys set the step of all its weights. This takes them out of the int16
 * product, and adds their values in f32. Each query has other heavy keys, so these sums lie apart
 * from the tile's, in a row for each query. */
#pragma once

#include "attention/kernels/prefill.h"

enum {
    DENSE_QUERIES = 4,
    DENSE_VECTORS = TILE_ROWS * TILE_VECTORS >= 24 ? 4 : 2,
    WORD_KEYS = 64 / LANES
};

/* A bit for each lane of each key, in those words that have any. */
typedef struct {
    uint64_t words[BLOCK_KEYS / WORD_KEYS + 1];
    int64_t first_keys[BLOCK_KEYS / WORD_KEYS + 1];
    int pairs;
} heavy_list;

typedef struct {
    float *sums;
    const float *value;
    f32v weight, shrink;
} heavy_pair;

INLINE void add_heavy_span(void *state, int64_t column, span extent)
{
    const heavy_pair *pair = state;
    UNROLLED_FOR (i, extent.vectors) {
        float *sum = pair->sums + column + i * LANES;
        store(sum, fmadd(pair->weight, load(pair->value + column + i * LANES),
                         load(sum) * pair->shrink));
    }
}

/* Returns the sum of each lane's heavy weights, here and below. */
static f32v add_heavy_pairs(const prefill_state *state, heavy_sums *sums, int vector,
                            heavy_list *list)
{
    const float *values = state->block.values, *undo = state->block.value_factors;
    float *weights = (float *)&state->scores[0][vector], *rows = sums->rows;
    int64_t pitch = state->pitch, width = state->width;
    float taken[LANES] = {0}, *shrink = (float *)&sums->shrink;
    /* One loop over all the pairs, as the end of an inner one would be mispredicted. */
    for (int64_t left = list->pairs, word = 0; left > 0; left--) {
        uint64_t bits = list->words[word];
        int64_t key = list->first_keys[word] + __builtin_ctzll(bits) / LANES,
                lane = __builtin_ctzll(bits) % LANES;
        list->words[word] = bits &= bits - 1;
        word += bits == 0;

        float weight = weights[key * TILE_COLUMNS + lane];
        heavy_pair pair = {rows + lane * pitch, values + key * pitch, splat(weight * undo[key]),
                           splat(shrink[lane])};
        for_each_span(add_heavy_span, &pair, width);
        taken[lane] += weight;
        weights[key * TILE_COLUMNS + lane] = 0;
        shrink[lane] = 1;
    }
    return load(taken);
}

INLINE void add_heavy_channels(const prefill_state *state, heavy_sums *sums, ht_range keys,
                               f32v shrink, int64_t channel, int vectors)
{
    int64_t pitch = state->pitch;
    tile_shape shape = {DOT_F32, DENSE_QUERIES, vectors};
    tile_operand values = {state->block.values + keys.first * pitch + channel, pitch, 0};
    for (int lane = 0; lane < LANES; lane += DENSE_QUERIES) {
        float *rows = sums->rows + lane * pitch + channel;
        tile_operand weights = {(float *)(state->heavy_weights + keys.first) + lane, LANES, 1};
        tile product;
        UNROLLED_FOR (row, DENSE_QUERIES)
            UNROLLED_FOR (i, vectors)
                product.floats[row][i] = load(rows + row * pitch + i * LANES) * shrink[lane + row];
        multiply_tile(&product, shape, weights, values, ht_length(keys));
        UNROLLED_FOR (row, DENSE_QUERIES)
            UNROLLED_FOR (i, vectors)
                store(rows + row * pitch + i * LANES, product.floats[row][i]);
    }
}

/* The same operations in the same order, with a weight of zero for every light key. */
static f32v add_heavy_product(const prefill_state *state, heavy_sums *sums, int vector,
                              ht_range keys, f32v cap)
{
    f32v taken = splat(0);
    for (int64_t key = keys.first; key < keys.end; key++) {
        f32v weight = state->scores[key][vector];
        lanemask is_heavy = less(cap, weight);
        state->scores[key][vector] = blend(is_heavy, splat(0), weight);
        weight = blend(is_heavy, weight, splat(0));
        state->heavy_weights[key] = weight * state->block.value_factors[key];
        taken += weight;
    }
    lanemask has_heavy = less(splat(0), taken);
    f32v shrink = blend(has_heavy, sums->shrink, splat(1));
    sums->shrink = blend(has_heavy, splat(1), sums->shrink);

    int64_t channel = 0, width = state->width;
    for (; channel + (DENSE_VECTORS - 1) * LANES < width; channel += DENSE_VECTORS * LANES)
        add_heavy_channels(state, sums, keys, shrink, channel, DENSE_VECTORS);
    for (; channel < width; channel += LANES)
        add_heavy_channels(state, sums, keys, shrink, channel, 1);
    return taken;
}

/* For one of a tile's vectors, takes out the weights that are above their lane's `cap`. */
APART f32v take_heavy_keys(const prefill_state *state, query_tile *queries, ht_range keys,
                           int vector, f32v cap)
{
    heavy_sums *sums = &queries->heavy[vector];
    if (!sums->started)
        memset(sums->rows, 0, (size_t)(LANES * state->pitch) * sizeof(float));
    sums->started = true;

    heavy_list list;
    int count = 0, pairs = 0;
    for (int64_t first = keys.first / WORD_KEYS * WORD_KEYS; first < keys.end; first += WORD_KEYS) {
        uint64_t bits = 0;
        UNROLLED_FOR (j, WORD_KEYS)
            bits |= (uint64_t)lane_bits(less(cap, state->scores[first + j][vector])) << j * LANES;
        if (TILE_ROWS % WORD_KEYS != 0) {
            bits &= UINT64_MAX << ht_max(keys.first - first, 0) * LANES;
            bits &= UINT64_MAX >> ht_max(first + WORD_KEYS - keys.end, 0) * LANES;
        }
        list.words[count] = bits;
        list.first_keys[count] = first;
        count += bits != 0;
        pairs += __builtin_popcountll(bits);
    }
    list.pairs = pairs;
    recount_as_f32(queries, pairs * state->width);
    return pairs * HT_LONE_PAIR_COST < ht_length(keys) * LANES
               ? add_heavy_pairs(state, sums, vector, &list)
               : add_heavy_product(state, sums, vector, keys, cap);
}
