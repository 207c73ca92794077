/* One block of keys against one tile of queries: scores, softmax, values. */
#ifndef HT_KERNELS_ATTENTION_BLOCK_STEP_H
#define HT_KERNELS_ATTENTION_BLOCK_STEP_H

#include "kernels/attention/int16_route.h"
#include "kernels/attention/masking.h"

/* The int16 route reads f32 queries and keys only once a strip needs them. */
static __attribute__((noinline)) void read_f32_operands(tile_state *state, query_tile *queries)
{
    key_block *block = &state->block;
    if (!block->has_f32) {
        ht_matrix keys = ht_matrix_rows(&state->task->k, block->begin, block->count);
        MATRIX.read(block->keys, state->key_pitch, &keys);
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

INLINE void score_strip_f32(tile_state *state, query_tile *queries, int64_t key, f32v *top,
                            int vectors)
{
    if (!state->block.has_f32 || !queries->has_f32)
        read_f32_operands(state, queries);
    per_query *scores = state->scores + key;
    tile product;
    multiply_strip(&product, strip_shape(DOT_F32, vectors),
                   (strip_operand){.words = {state->block.keys, 1, state->key_pitch}}, key,
                   (const per_query *)queries->queries, NULL, state->depth);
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

/* Fills in the scores, and gives each query's new running maximum. */
INLINE void score_block(tile_state *state, query_tile *queries, strip_range keys, bool masked,
                        f32v *top, int vectors)
{
    const ht_attention_task *task = state->task;
    UNROLLED_FOR (i, vectors)
        top[i] = queries->top[i];
    mask_rows mask;
    if (masked)
        find_mask_rows(&mask, state, queries);
    bool all_suit = keys_suit_int16(state, queries, state->block.bounds);
    uint64_t strip_work = (uint64_t)(state->depth * TILE_ROWS * queries->run.rows);
    for (int64_t key = keys.begin; key < keys.end; key += TILE_ROWS) {
        prefetch_next_block(state, &task->k, key, key + TILE_ROWS);
        if (all_suit ||
            keys_suit_int16(state, queries, state->block.strip_bounds[key / TILE_ROWS])) {
            score_strip_int16(state, queries, key, top, vectors);
            queries->work.int16_products += strip_work;
        } else {
            score_strip_f32(state, queries, key, top, vectors);
            queries->work.f32_products += strip_work;
        }
    }

    bool capped = task->settings->softcap != INFINITY;
    if (capped)
        cap_scores(state, queries, keys);
    if (masked)
        apply_mask(state, queries, keys, &mask);
    if (!apply_window(state, queries, keys) && !capped && !masked)
        return;
    UNROLLED_FOR (i, vectors)
        top[i] = queries->top[i];
    for (int64_t key = keys.begin; key < keys.end; key++)
        UNROLLED_FOR (i, vectors)
            top[i] = max(top[i], state->scores[key][i]);
}

/* Turns scores into weights, in place, and adds their product with the values. */
INLINE void weigh_f32(const tile_state *state, query_tile *queries, strip_range keys,
                      const block_weights *weights, int vectors)
{
    per_query *scores = state->scores;
    per_query shift, total;
    UNROLLED_FOR (i, vectors) {
        shift[i] = softmax_shift(queries->top[i]);
        total[i] = splat(0);
    }
    for (int64_t key = keys.begin; key < keys.end; key++)
        UNROLLED_FOR (i, vectors) {
            scores[key][i] = softmax_weight(scores[key][i], shift[i]);
            total[i] += scores[key][i];
        }
    UNROLLED_FOR (i, vectors)
        queries->total[i] = fmadd(queries->total[i], weights->shrink[i], total[i]);
    add_values(state, queries, keys, weights, DOT_F32, vectors);
}

static __attribute__((noinline)) void release_value(query_tile *queries, const ht_matrix *v,
                                                    int64_t key, uint64_t seen)
{
    float taint[HT_MAX_HEAD_SIZE];
    read_taint(taint, v, key);
    per_query *sums = queries->sums;
    for (int i = 0; i < queries->vectors; i++, seen >>= LANES) {
        i32v bits = splat_int((int32_t)(seen & 0xFFFF)) >> lane_numbers() & 1;
        lanemask sees = less_int(splat_int(0), bits);
        for (int64_t channel = 0, width = v->columns; channel < width; channel++)
            sums[channel][i] = blend(sees, sums[channel][i] + taint[channel], sums[channel][i]);
    }
}

INLINE void step_vectors(tile_state *state, query_tile *queries, strip_range keys, bool masked,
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
    for (int64_t key = keys.begin; key < taint_end; key++)
        seen[key] = block->tainted[key] ? witnesses((const float *)state->scores[key], 1, rows) : 0;

    uint64_t work = (uint64_t)(state->task->v.columns * (keys.end - keys.begin) * rows);
    if (FAST_I16_DOT && queries->on_int16) {
        weigh_int16(state, queries, keys, &weights, vectors);
        queries->work.int16_products += work;
    } else {
        weigh_f32(state, queries, keys, &weights, vectors);
        queries->work.f32_products += work;
    }

    for (int64_t key = keys.begin; key < taint_end; key++)
        if (seen[key])
            release_value(queries, &state->task->v, block->begin + key, seen[key]);
}

static __attribute__((noinline)) void step_tile(tile_state *state, query_tile *queries,
                                                strip_range keys, bool masked)
{
    if (queries->vectors == TILE_VECTORS)
        step_vectors(state, queries, keys, masked, TILE_VECTORS);
    else if (TILE_VECTORS > 2 && queries->vectors == 2)
        step_vectors(state, queries, keys, masked, 2);
    else
        step_vectors(state, queries, keys, masked, 1);
}

#endif
