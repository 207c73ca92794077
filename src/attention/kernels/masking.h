/* The soft cap, the mask and the window, on a tile's scores for one block of keys. */
#ifndef HT_ATTENTION_KERNELS_MASKING_H
#define HT_ATTENTION_KERNELS_MASKING_H

#include "attention/kernels/tiles.h"

static void cap_scores(const tile_state *state, const query_tile *queries, strip_range keys)
{
    float softcap = state->task->settings->softcap;
    for (int64_t key = keys.begin; key < keys.end; key++)
        for (int i = 0; i < queries->vectors; i++)
            state->scores[key][i] = cap_score(state->scores[key][i], softcap);
}

/* Where each lane's row of the mask meets the block. Lanes without a query repeat the last. */
typedef struct {
    const char *rows[TILE_COLUMNS];
} mask_rows;

/* It also asks for them, as they lie too far apart for the CPU to foresee. */
static void find_mask_rows(mask_rows *found, const tile_state *state, const query_tile *queries)
{
    const ht_matrix *mask = &state->task->mask.first;
    int64_t bytes = ht_has_dense_rows(mask) ? state->block.count * mask->column_stride : 0;
    const char *last = NULL;
    int64_t lane = 0;
    while (lane < queries->run.rows) {
        ht_matrix rows = run_rows(state->task, &state->task->mask, queries->run, lane);
        const char *row = rows.data + state->block.begin * rows.column_stride;
        for (int64_t i = 0; i < rows.rows; i++) {
            found->rows[lane++] = last = row + i * rows.row_stride;
            prefetch_bytes(row + i * rows.row_stride, bytes);
        }
    }
    for (; lane < TILE_COLUMNS; lane++)
        found->rows[lane] = last;
}

/* The bytes are transposed as they are, four keys to a word. */
static void apply_dense_booleans(const tile_state *state, const query_tile *queries,
                                 strip_range keys, const mask_rows *mask)
{
    int64_t end = ht_min(keys.end, state->block.count);
    per_query *scores = state->scores;
    for (int i = 0; i < queries->vectors; i++)
        for (int64_t first = keys.begin / 4 * 4; first < end; first += 4 * LANES) {
            int64_t count = ht_min(end - first, 4 * LANES);
            f32v words[LANES];
            UNROLLED_FOR (j, LANES)
                words[j] = (f32v)load_bytes(mask->rows[i * LANES + j] + first, (size_t)count);
            transpose(words);
            for (int64_t key = 0; key < count; key += 4)
                UNROLLED_FOR (j, 4) {
                    f32v *score = &scores[first + key + j][i];
                    u32v word = (u32v)words[key / 4];
                    i32v seen = (i32v)(j < 3 ? word & 0xFFU << 8 * j : word >> 24);
                    *score = blend(less_int(splat_int(0), seen), *score, splat(-INFINITY));
                }
        }
}

static void apply_biases(const tile_state *state, const query_tile *queries, strip_range keys)
{
    const ht_attention_task *task = state->task;
    int64_t begin = keys.begin / LANES * LANES, pitch = state->row_pitch;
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

static inline void apply_mask(const tile_state *state, const query_tile *queries, strip_range keys,
                              const mask_rows *rows)
{
    const ht_matrix *mask = &state->task->mask.first;
    if (mask->dtype == HT_BOOL && mask->column_stride == 1)
        apply_dense_booleans(state, queries, keys, rows);
    else
        apply_biases(state, queries, keys);
}

/* Hides the keys that are out of a query's view, or past the last. Returns whether any is. */
static bool apply_window(const tile_state *state, const query_tile *queries, strip_range keys)
{
    const ht_attention_task *task = state->task;
    key_range open = keys_seen_by_all(task, queries->run);
    int64_t left_end = ht_clamp(open.begin - state->block.begin, keys.begin, keys.end);
    int64_t right_begin = ht_clamp(open.end - state->block.begin, keys.begin, keys.end);
    if (left_end == keys.begin && right_begin == keys.end)
        return false;

    per_query *scores = state->scores;
    for (int i = 0; i < queries->vectors; i++) {
        lane_view view = view_of_lanes(state, queries, i);
        for (int64_t key = keys.begin; key < left_end; key++)
            scores[key][i] = blend(less_int(splat_int((int32_t)key), view.first), splat(-INFINITY),
                                   scores[key][i]);
        for (int64_t key = right_begin; key < keys.end; key++)
            scores[key][i] = blend(less_int(view.last, splat_int((int32_t)key)), splat(-INFINITY),
                                   scores[key][i]);
    }
    return true;
}

#endif
