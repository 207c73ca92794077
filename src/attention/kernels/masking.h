/* The soft cap, the mask and the window, on a tile's scores for one block of keys. */
#pragma once

#include "attention/kernels/prefill.h"

static void cap_scores(const prefill_state *state, const query_tile *queries, ht_range keys)
{
    float softcap = state->task->settings->softcap;
    for (int64_t key = keys.first; key < keys.end; key++)
        for (int i = 0; i < queries->vectors; i++)
            state->scores[key][i] = cap_score(state->scores[key][i], softcap);
}

static void apply_mask(const prefill_state *state, const query_tile *queries, ht_range keys)
{
    const ht_attention_task *task = state->task;
    int64_t begin = keys.first / LANES * LANES, pitch = state->row_pitch;
    per_query *scores = state->scores;
    for (int i = 0; i < queries->vectors; i++) {
        read_run(state->rows + begin, pitch, task, &task->mask, vector_run(state, queries, i),
                 state->block.begin + begin, ht_min(keys.end, state->block.count) - begin);
        for (int64_t key = begin; key < keys.end; key += LANES) {
            f32v bias[LANES];
            UNROLLED_FOR (j, LANES)
                bias[j] = load(state->rows + key + j * pitch);
            transpose(bias);
            UNROLLED_FOR (j, LANES)
                scores[key + j][i] = add_bias(scores[key + j][i], bias[j]);
        }
    }
}

/* Hides the keys that are out of a query's view, or past the last. Returns whether any is. */
static bool apply_window(const prefill_state *state, const query_tile *queries, ht_range keys)
{
    const ht_attention_task *task = state->task;
    ht_range open = keys_seen_by_all(task, queries->run);
    int64_t left_end = ht_clamp(open.first - state->block.begin, keys.first, keys.end);
    int64_t right_begin = ht_clamp(open.end - state->block.begin, keys.first, keys.end);
    if (left_end == keys.first && right_begin == keys.end)
        return false;

    per_query *scores = state->scores;
    for (int i = 0; i < queries->vectors; i++) {
        lane_view view = view_of_lanes(state, queries, i);
        for (int64_t key = keys.first; key < left_end; key++)
            scores[key][i] = blend(less_int(splat_int((int32_t)key), view.first), splat(-INFINITY),
                                   scores[key][i]);
        for (int64_t key = right_begin; key < keys.end; key++)
            scores[key][i] = blend(less_int(view.last, splat_int((int32_t)key)), splat(-INFINITY),
                                   scores[key][i]);
    }
    return true;
}
