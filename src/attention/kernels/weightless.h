/* Many programs hide keys with a very low bias in place of -inf. That is still only a bias: a query
 * that has no other keys attends to these, and a NaN among them reaches the result. So such a block
 * is skipped on trial, with a bound on its scores. If at the end the bound is not far enough below
 * a query's top for the weights to be zero, the work is done again and nothing is skipped.
 *
 * Only prefill tries this, and only on whole keys, as one split does not know the top. */
#pragma once

#include "attention/kernels/prefill.h"

/* So far below the top, a weight is zero in f32, even times the step of a packed value. */
#define WEIGHTLESS_DROP 200.0F

/* The largest magnitude in some rows, which pass through `state->rows`; infinite for NaN. */
static float largest_in(const prefill_state *state, const ht_cache *cache, int64_t first,
                        int64_t count)
{
    i32v peak = {0};
    for (int64_t row = first, end = first + count; row < end;) {
        ht_matrix piece = ht_run_at(cache, row, ht_min(row + LANES, end));
        read_padded(state->rows, state->row_pitch, &piece);
        peak = max_int(peak, peak_bits(state->rows, state->row_pitch, piece.rows, piece.columns));
        row += piece.rows;
    }
    return max_lanes((f32v)min_int(peak, (i32v)splat(INFINITY)));
}

/* Above the magnitude of any of the task's scores on the block, before the mask. It is not finite
 * unless every query and key is, and the values are too small to overflow a sum. */
APART float find_reach(prefill_state *state)
{
    const ht_attention_task *task = state->task;
    bool knows_queries = state->query_peak >= 0;
    for (int64_t head = 0; !knows_queries && head < task->heads; head++) {
        ht_cache q = {.pages.first = ht_stack_rows(&task->q, head, task->query, task->queries)};
        state->query_peak = fmaxf(state->query_peak, largest_in(state, &q, 0, task->queries));
    }
    int64_t first = state->block.begin, count = state->block.count;
    if (largest_in(state, &task->v, first, count) > FLT_MAX / SUM_HEADROOM)
        return INFINITY;
    float product = state->query_peak * largest_in(state, &task->k, first, count);
    return product * (float)state->depth * 1.01F * fabsf(task->settings->scale);
}

/* For a block to all of whose scores in a tile the mask adds `bias`. */
static inline bool skip_on_trial(prefill_state *state, query_tile *queries, float bias)
{
    if (!queries->may_skip || !(bias < HT_LOW_SCORE))
        return false;
    if (state->block.reach < 0)
        state->block.reach = find_reach(state);
    float top = bias + state->block.reach;
    if (!(top < HT_LOW_SCORE))
        return false;
    queries->skipped_top = fmaxf(queries->skipped_top, top);
    return true;
}

static inline bool skipped_wrongly(const query_tile *queries)
{
    const float *tops = (const float *)queries->top;
    for (int64_t row = 0; queries->skipped_top > -INFINITY && row < queries->run.rows; row++)
        if (!(tops[row] - queries->skipped_top > WEIGHTLESS_DROP))
            return true;
    return false;
}
