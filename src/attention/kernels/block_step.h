/* One block of keys against one tile of queries: scores, softmax, values. */
#pragma once

#include "attention/kernels/bf16_products.h"
#include "attention/kernels/int16_scores.h"
#include "attention/kernels/int16_values.h"
#include "attention/kernels/masking.h"

/* Fills in the scores, and gives each query's new running maximum. */
INLINE void score_block(prefill_state *state, query_tile *queries, ht_range keys, bool masked,
                        f32v *top, int vectors)
{
    const ht_attention_task *task = state->task;
    UNROLLED_FOR (i, vectors)
        top[i] = queries->top[i];
    const size_range *range = &state->block.range;
    bool some_int16 = on_int16(state) && any(suit_int16(state, queries->range.least, range->least));
    for (int64_t key = keys.first; key < keys.end; key += TILE_ROWS) {
        prefetch_next_block(state, &task->k, key, key + TILE_ROWS);
        if (some_int16)
            score_micropanel_int16(state, queries, key, top, vectors);
        else if (on_bf16(state))
            score_micropanel_f32(state, queries, key, top, DOT_BF16, vectors);
        else
            score_micropanel_f32(state, queries, key, top, DOT_F32, vectors);
    }
    count_work(state, queries, some_int16, state->depth * ht_length(keys) * queries->run.rows);
    bool rescored = some_int16 && !any(suit_int16(state, queries->range.most, range->most)) &&
                    rescore_in_f32(state, queries);

    bool capped = task->settings->softcap != INFINITY;
    if (capped)
        cap_scores(state, queries, keys);
    if (masked)
        apply_mask(state, queries, keys);
    if (!apply_window(state, queries, keys) && !capped && !masked && !rescored)
        return;
    UNROLLED_FOR (i, vectors)
        top[i] = queries->top[i];
    for (int64_t key = keys.first; key < keys.end; key++)
        UNROLLED_FOR (i, vectors)
            top[i] = max(top[i], state->scores[key][i]);
}

/* Turns scores into weights, in place, and adds their product with the values. */
INLINE void weigh_f32(const prefill_state *state, query_tile *queries, ht_range keys,
                      const block_weights *weights, int vectors)
{
    per_query *scores = state->scores;
    per_query shift, total;
    UNROLLED_FOR (i, vectors) {
        shift[i] = softmax_shift(queries->top[i]);
        total[i] = splat(0);
    }
    for (int64_t key = keys.first; key < keys.end; key++)
        UNROLLED_FOR (i, vectors) {
            scores[key][i] = softmax_weight(scores[key][i], shift[i]);
            total[i] += scores[key][i];
        }
    UNROLLED_FOR (i, vectors)
        queries->total[i] = fmadd(queries->total[i], weights->shrink[i], total[i]);
    add_values(state, queries, keys, weights, DOT_F32, vectors);
}

/* A bit for each query whose score for a key is not hidden. */
static uint64_t witnesses(const float *scores, int64_t queries)
{
    uint64_t seen = 0;
    for (int64_t query = 0; query < queries; query++)
        seen |= (uint64_t)(scores[query] != -INFINITY) << query;
    return seen;
}

APART void release_value(query_tile *queries, const ht_attention_task *task, int64_t key,
                         uint64_t seen)
{
    float taint[HT_MAX_HEAD_SIZE];
    read_taint(taint, task, key);
    per_query *sums = queries->sums;
    for (int i = 0; i < queries->vectors; i++, seen >>= LANES) {
        i32v bits = splat_int((int32_t)(seen & 0xFFFF)) >> lane_numbers() & 1;
        lanemask sees = less_int(splat_int(0), bits);
        for (int64_t channel = 0, width = task->settings->value_depth; channel < width; channel++)
            sums[channel][i] = blend(sees, sums[channel][i] + taint[channel], sums[channel][i]);
    }
}

INLINE void step_vectors(prefill_state *state, query_tile *queries, ht_range keys, bool masked,
                         int vectors)
{
    const key_block *block = &state->block;
    per_query top;
    block_weights weights = {0};
    score_block(state, queries, keys, masked, top, vectors);
    UNROLLED_FOR (i, vectors) {
        weights.shrink[i] = softmax_shrink(queries->top[i], top[i]);
        queries->top[i] = top[i];
    }

    uint64_t seen[BLOCK_KEYS];
    int64_t rows = queries->run.rows,
            taint_end = block->has_taint ? ht_min(keys.end, block->count) : 0;
    for (int64_t key = keys.first; key < taint_end; key++)
        seen[key] = block->tainted[key] ? witnesses((const float *)state->scores[key], rows) : 0;

    count_work(state, queries, on_int16(state), state->width * ht_length(keys) * rows);
    if (on_int16(state))
        weigh_int16(state, queries, keys, &weights, vectors);
    else if (on_bf16(state))
        weigh_bf16(state, queries, keys, &weights, vectors);
    else
        weigh_f32(state, queries, keys, &weights, vectors);

    for (int64_t key = keys.first; key < taint_end; key++)
        if (seen[key])
            release_value(queries, state->task, block->begin + key, seen[key]);
}

APART void step_tile(prefill_state *state, query_tile *queries, ht_range keys, bool masked)
{
    if (queries->vectors == TILE_VECTORS)
        step_vectors(state, queries, keys, masked, TILE_VECTORS);
    else if (TILE_VECTORS > 2 && queries->vectors == 2)
        step_vectors(state, queries, keys, masked, 2);
    else
        step_vectors(state, queries, keys, masked, 1);
}
