/* A tile's scores in f32, from f32 or from pairs of bf16. */
#pragma once

#include "attention/kernels/prefill.h"

/* The int16 route reads f32 queries and keys only once a score needs them. */
APART void read_f32_operands(prefill_state *state, query_tile *queries)
{
    key_block *block = &state->block;
    if (!block->has_f32) {
        read_cache(block->keys, state->key_pitch, &state->task->k, block->begin, block->count);
        int64_t padding = ht_round_up(block->count, TILE_ROWS) - block->count;
        memset(block->keys + block->count * state->key_pitch, 0,
               (size_t)(padding * state->key_pitch) * sizeof(float));
    }
    if (!queries->has_f32) {
        const ht_attention_task *task = state->task;
        for (int i = 0; i < queries->vectors; i++) {
            query_run run = vector_run(state, queries, i);
            read_run(state->rows, state->row_pitch, task, &task->q, run, 0, state->depth);
            lanemask in_use = first_lanes(run.rows);
            for (int64_t d = 0; d < state->depth; d += LANES) {
                f32v square[LANES];
                UNROLLED_FOR (j, LANES)
                    square[j] = load(state->rows + j * state->row_pitch + d);
                transpose(square);
                UNROLLED_FOR (j, LANES)
                    queries->queries[d + j][i] = blend(in_use, square[j], splat(0));
            }
        }
    }
    block->has_f32 = queries->has_f32 = true;
}

/* Also raises `top` to the micropanel's scores. */
INLINE void score_micropanel_f32(prefill_state *state, query_tile *queries, int64_t key, f32v *top,
                                 dot_kind kind, int vectors)
{
    per_query *scores = state->scores + key;
    tile product;
    if (kind == DOT_BF16) {
        run_microkernel(&product, microkernel_shape(kind, vectors),
                        (broadcast_operand){.words = {state->block.key_pairs, 1, state->pairs}},
                        key, (const per_query *)queries->query_pairs, NULL, state->pairs);
    } else {
        if (!state->block.has_f32 || !queries->has_f32)
            read_f32_operands(state, queries);
        run_microkernel(&product, microkernel_shape(kind, vectors),
                        (broadcast_operand){.words = {state->block.keys, 1, state->key_pitch}}, key,
                        (const per_query *)queries->queries, NULL, state->depth);
    }
    f32v scale = splat(state->task->settings->scale);
    UNROLLED_FOR (i, vectors) {
        f32v highest = top[i];
        UNROLLED_FOR (row, TILE_ROWS) {
            scores[row][i] = tile_sum(&product, DOT_F32, row, i) * scale;
            highest = max(highest, scores[row][i]);
        }
        top[i] = highest;
    }
}
