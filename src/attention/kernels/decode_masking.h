/* Which of a split's keys decode's queries see, by their mask and their window. */
#pragma once

#include "attention/kernels/decode_state.h"

/* The mask and the window as one bias, from the first of `keys`. */
static void find_bias(const decode_state *state, ht_range keys, bool masked)
{
    int64_t count = ht_length(keys);
    if (masked)
        read_run(state->biases, SCORE_PITCH, state->task, &state->task->mask, state->run,
                 keys.first, count);
    for (int64_t row = 0; row < state->rows; row++) {
        float *bias = state->biases + row * SCORE_PITCH;
        int64_t query = row % state->task->queries;
        ht_range seen = keys_in_view(state->task, query, query);
        fill(bias, 0, masked ? 0 : count, 0);
        fill(bias, 0, ht_min(seen.first - keys.first, count), -INFINITY);
        fill(bias, ht_max(seen.end - keys.first, 0), count, -INFINITY);
    }
}

/* Whether all the queries have all of `count` keys hidden. */
static bool all_hidden(const decode_state *state, const float *bias, int64_t count)
{
    f32v highest = splat(-INFINITY);
    for (int64_t row = 0; row < state->rows; row++)
        for (int64_t key = 0; key < count; key += LANES) {
            f32v some = min(load(bias + row * SCORE_PITCH + key), splat(INFINITY)); /* not NaN */
            highest = max(highest, blend(first_lanes(count - key), some, highest));
        }
    return max_lanes(highest) == -INFINITY;
}

/* Drops whole hidden pieces at either end. `state->biases` starts at the first of `keys`. */
static ht_range trim(const decode_state *state, ht_range keys)
{
    int64_t first = 0, end = ht_length(keys);
    while (first < end && all_hidden(state, state->biases + first, ht_min(end - first, PIECE_KEYS)))
        first = ht_min(first + PIECE_KEYS, end);
    for (int64_t last = (end - 1) / PIECE_KEYS * PIECE_KEYS;
         last > first && all_hidden(state, state->biases + last, end - last); last -= PIECE_KEYS)
        end = last;
    return (ht_range){keys.first + first, keys.first + end};
}

/* Finds the keys that some query sees, and their bias. */
static void find_keys(decode_state *state)
{
    const ht_attention_task *task = state->task;
    ht_range keys = keys_seen_by_any(task, state->run), open = keys_seen_by_all(task, state->run);
    float mask = keys.first < keys.end ? uniform_bias(task, state->run, keys) : -INFINITY;
    state->keys = mask == -INFINITY ? (ht_range){0} : keys;
    if (mask != -INFINITY && (mask != 0 || keys.first < open.first || keys.end > open.end)) {
        find_bias(state, keys, mask != 0);
        state->keys = trim(state, keys);
        state->bias = state->biases + (state->keys.first - keys.first);
    }
}
