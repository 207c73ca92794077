/* One block of keys against one tile of queries: scores, softmax, values. */
#ifndef HT_KERNELS_ATTENTION_BLOCK_STEP_H
#define HT_KERNELS_ATTENTION_BLOCK_STEP_H

#include "kernels/attention/int16_route.h"
#include "kernels/attention/quarantine.h"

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
        query_run run = queries->run;
        int64_t rows = row_count(run);
        for (int64_t d = 0; d < state->depth && rows % LANES; d++)
            queries->queries[d][queries->vectors - 1] = splat(0);
        ht_matrix source = ht_head_rows(&state->task->q, run.head, run.query, run.queries);
        if (run.heads > 1) {
            read_run(state->rows, state->row_pitch, &state->task->q, run, 0, state->depth);
            source = ht_f32_matrix(state->rows, rows, state->depth, state->row_pitch);
        }
        source = ht_transposed(&source);
        MATRIX.read((float *)queries->queries, TILE_COLUMNS, &source);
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

static void cap_scores(const tile_state *state, const query_tile *queries, strip_range keys)
{
    float softcap = state->task->settings->softcap;
    for (int64_t key = keys.begin; key < keys.end; key++)
        for (int i = 0; i < queries->vectors; i++)
            state->scores[key][i] = cap_score(state->scores[key][i], softcap);
}

static void apply_mask(const tile_state *state, const query_tile *queries, strip_range keys)
{
    int64_t begin = keys.begin / LANES * LANES;
    read_run(state->rows + begin, state->row_pitch, &state->task->mask, queries->run,
             state->block.begin + begin, ht_min(keys.end, state->block.count) - begin);
    per_query *scores = state->scores;
    for (int64_t key = begin; key < keys.end; key += LANES)
        for (int i = 0; i < queries->vectors; i++) {
            const float *rows = state->rows + i * LANES * state->row_pitch + key;
            f32v bias[LANES];
            UNROLLED_FOR (j, LANES)
                bias[j] = load(rows + j * state->row_pitch);
            transpose(bias);
            UNROLLED_FOR (j, LANES)
                scores[key + j][i] = add_bias(scores[key + j][i], bias[j]);
        }
}

/* Hides the keys that are out of each query's view, and finds the top of what is left. */
static void apply_window(const tile_state *state, const query_tile *queries, strip_range keys,
                         f32v *top)
{
    const ht_attention_task *task = state->task;
    int64_t origin = state->block.begin - queries->run.query, far = 1 << 20;
    int32_t earliest = (int32_t)ht_clamp(origin - task->last_seen, -far, far);
    int32_t latest = (int32_t)ht_clamp(origin - task->first_seen, -far, far);
    int64_t real_end = ht_min(keys.end, state->block.count);
    per_query *scores = state->scores;
    for (int i = 0; i < queries->vectors; i++) {
        i32v first_key = queries->position[i] - latest, last_key = queries->position[i] - earliest;
        f32v highest = queries->top[i];
        for (int64_t key = keys.begin; key < real_end; key++) {
            f32v score = blend(less_int(splat_int((int32_t)key), first_key), splat(-INFINITY),
                               scores[key][i]);
            score = blend(less_int(last_key, splat_int((int32_t)key)), splat(-INFINITY), score);
            scores[key][i] = score;
            highest = max(highest, score);
        }
        for (int64_t key = real_end; key < keys.end; key++)
            scores[key][i] = splat(-INFINITY);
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
    uint64_t strip_work = (uint64_t)(state->depth * TILE_ROWS * row_count(queries->run));
    for (int64_t key = keys.begin; key < keys.end; key += TILE_ROWS) {
        prefetch_next_block(state, &task->k, key, key + TILE_ROWS);
        if (FAST_I16_DOT && queries->on_int16 && strip_suits_int16(state, queries, key)) {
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
        apply_mask(state, queries, keys);
    key_range open = keys_seen_by_all(task, queries->run);
    if (capped || masked || state->block.begin + keys.begin < open.begin ||
        state->block.begin + keys.end > open.end)
        apply_window(state, queries, keys, top);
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
    int64_t rows = row_count(queries->run),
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
            release_value((float *)queries->sums, 1, TILE_COLUMNS, &state->task->v,
                          block->begin + key, seen[key]);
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
