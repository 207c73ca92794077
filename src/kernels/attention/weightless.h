/* Many programs hide keys with a very low bias in place of -inf. That is still only a bias: a query
 * that has no other keys attends to these, and a NaN among them reaches the result. So a tile skips
 * such a block on trial, with a bound on its scores. If at the end the bound is not far enough
 * below every query's top for the weights to be zero, the tile starts again and skips nothing. */
#ifndef HT_KERNELS_ATTENTION_WEIGHTLESS_H
#define HT_KERNELS_ATTENTION_WEIGHTLESS_H

#include "kernels/attention/tiles.h"

/* So far below the top, a weight is zero in f32, even times the step of a packed value. */
#define WEIGHTLESS_DROP 200.0F
/* A bound that is not below this is seldom worth the trial. */
#define LOW_SCORE (-1000.0F)

/* Raises each column's peak to the matrix's magnitudes. NaN is above any number. */
static void raise_peaks(float *peaks, const tile_state *state, const ht_matrix *matrix)
{
    for (int64_t first = 0; first < matrix->rows; first += LANES) {
        ht_matrix piece = ht_matrix_rows(matrix, first, ht_min(matrix->rows - first, LANES));
        read_values(state->rows, state->row_pitch, &piece);
        for (int64_t column = 0; column < piece.columns; column += LANES) {
            i32v peak = (i32v)load(peaks + column);
            for (int64_t row = 0; row < piece.rows; row++)
                peak = max_int(peak,
                               (i32v)absolute(load(state->rows + row * state->row_pitch + column)));
            store(peaks + column, (f32v)peak);
        }
    }
}

static void find_query_peaks(tile_state *state)
{
    const ht_attention_task *task = state->task;
    memset(state->query_peaks, 0, (size_t)ht_round_up(state->depth, LANES) * sizeof(float));
    for (int64_t head = 0; head < task->heads; head++) {
        ht_matrix q = ht_head_rows(&task->q, head, task->query, task->queries);
        raise_peaks(state->query_peaks, state, &q);
    }
    state->has_query_peaks = true;
}

static void find_block_peaks(const tile_state *state, const ht_matrix *matrix)
{
    ht_matrix rows = ht_matrix_rows(matrix, state->block.begin, state->block.count);
    memset(state->peaks, 0, (size_t)ht_round_up(rows.columns, LANES) * sizeof(float));
    raise_peaks(state->peaks, state, &rows);
}

/* Above the magnitude of any of the task's scores in the block, before the mask. It is not finite
 * unless every query, key and value is. */
static __attribute__((noinline)) float find_reach(tile_state *state)
{
    const ht_attention_task *task = state->task;
    find_block_peaks(state, &task->v);
    if (!all_finite(state->peaks, 0, 1, task->v.columns))
        return NAN;
    if (!state->has_query_peaks)
        find_query_peaks(state);
    find_block_peaks(state, &task->k);
    f32v sum = splat(0);
    for (int64_t d = 0; d < state->depth; d += LANES)
        sum = fmadd(load(state->query_peaks + d), load(state->peaks + d), sum);
    return sum_lanes(sum) * 1.01F * fabsf(task->settings->scale);
}

/* For a block to all of whose scores the tile's mask adds `bias`. */
static inline bool skip_on_trial(tile_state *state, query_tile *queries, float bias)
{
    key_block *block = &state->block;
    if (!(bias < LOW_SCORE) || !queries->may_skip)
        return false;
    if (!block->has_reach)
        block->reach = find_reach(state);
    block->has_reach = true;
    float top = bias + block->reach;
    if (!(top < LOW_SCORE))
        return false;
    queries->skipped_top = top > queries->skipped_top ? top : queries->skipped_top;
    return true;
}

static inline bool skipped_wrongly(const query_tile *queries)
{
    for (int i = 0; queries->skipped_top > -INFINITY && i < queries->vectors; i++) {
        lanemask weightless = less(splat(WEIGHTLESS_DROP), queries->top[i] - queries->skipped_top);
        if (lane_bits(lanes_in_use(queries, i)) & ~lane_bits(weightless))
            return true;
    }
    return false;
}

#endif
