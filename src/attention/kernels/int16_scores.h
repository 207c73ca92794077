/* A tile's scores on int16 pair dots. Each pair of a query and a key that would be too coarse is
 * scored again in f32, and no other, so a score depends on its own two rows alone. */
#pragma once

#include "attention/kernels/f32_scores.h"
#include "attention/kernels/pack_scores.h"

/* A standard deviation, in units of the promise's u. The promise itself is 8u. */
#define SCORE_ERROR_LIMIT 1.25F

/* Each operand's rounding, of variance 1/12 of its step's square, meets the other's norm. So a
 * score's error is known before the product is taken. If two sizes suit, so do all smaller ones. */
INLINE lanemask suit_int16(const prefill_state *state, row_sizes q, row_sizes k)
{
    f32v from_q = q.step * k.norm, from_k = k.step * q.norm;
    float limit = SCORE_ERROR_LIMIT * state->unit;
    return less(fmadd(from_q, from_q, from_k * from_k), splat(12 * limit * limit));
}

/* Also raises `top` to the micropanel's scores. */
INLINE void score_micropanel_int16(const prefill_state *state, const query_tile *queries,
                                   int64_t micropanel, f32v *top, int vectors)
{
    const key_block *block = &state->block;
    broadcast_operand keys = {{block->key_pairs, BLOCK_KEYS, 1}, block->key_terms};
    tile_shape shape = microkernel_shape(DOT_I16, vectors);
    for (int64_t key = micropanel; key < micropanel + TILE_ROWS; key += shape.rows) {
        per_query *scores = state->scores + key;
        tile product;
        run_microkernel(&product, shape, keys, key, (const per_query *)queries->query_pairs,
                        queries->start, state->pairs);
        UNROLLED_FOR (i, vectors) {
            f32v step = queries->step[i], offset = queries->offset[i], highest = top[i];
            UNROLLED_FOR (row, shape.rows) {
                f32v sum =
                    fmadd(tile_sum(&product, DOT_I16, row, i), splat(block->key_steps[key + row]),
                          splat(block->key_offsets[key + row]));
                f32v score = fmadd(sum, step, offset);
                scores[row][i] = score;
                highest = max(highest, score);
            }
            top[i] = highest;
        }
    }
}

/* The keys that may not suit some query, of which only the tile's first `vectors` have any. The
 * list is padded to whole micropanels with its last. */
typedef struct {
    int64_t keys[BLOCK_KEYS + TILE_ROWS];
    int count, vectors;
} doubtful_keys;

static void list_doubtful_keys(doubtful_keys *list, const prefill_state *state,
                               const query_tile *queries)
{
    const key_block *block = &state->block;
    uint32_t doubtful[BLOCK_KEYS / LANES] = {0};
    list->count = list->vectors = 0;
    for (int i = 0; i < queries->vectors; i++) {
        ht_range seen = keys_seen_by_any(state->task, vector_run(state, queries, i));
        int64_t begin = ht_max(seen.first - block->begin, 0),
                end = ht_min(seen.end - block->begin, block->count);
        row_sizes most = largest_sizes(queries->sizes[i]);
        for (int64_t key = begin / LANES * LANES; key < end; key += LANES) {
            row_sizes sizes = {load(block->key_steps + key), load(block->key_norms + key)};
            uint32_t found = lane_bits(first_lanes(end - key)) &
                             ~lane_bits(first_lanes(begin - key)) &
                             ~lane_bits(suit_int16(state, most, sizes));
            doubtful[key / LANES] |= found;
            list->vectors = found ? i + 1 : list->vectors;
        }
    }
    for (int64_t key = 0; key < BLOCK_KEYS; key += LANES)
        for (uint32_t found = doubtful[key / LANES]; found; found &= found - 1)
            list->keys[list->count++] = key + __builtin_ctz(found);
    for (int i = 0; list->count > 0 && i < TILE_ROWS; i++)
        list->keys[list->count + i] = list->keys[list->count - 1];
}

INLINE void rescore_micropanel(const prefill_state *state, const query_tile *queries,
                               const int64_t keys[TILE_ROWS], int vectors)
{
    const key_block *block = &state->block;
    int64_t starts[TILE_ROWS];
    UNROLLED_FOR (row, TILE_ROWS)
        starts[row] = keys[row] * state->key_pitch;
    tile product;
    clear_tile(&product, microkernel_shape(DOT_F32, vectors));
    multiply_uneven_tile(&product, microkernel_shape(DOT_F32, vectors),
                         (tile_operand){block->keys, 1, 0}, starts,
                         (tile_operand){queries->queries, TILE_COLUMNS, 0}, state->depth);
    float scale = state->task->settings->scale;
    UNROLLED_FOR (row, TILE_ROWS) {
        row_sizes sizes = {splat(block->key_steps[keys[row]]), splat(block->key_norms[keys[row]])};
        f32v *scores = state->scores[keys[row]];
        UNROLLED_FOR (i, vectors)
            scores[i] = blend(suit_int16(state, queries->sizes[i], sizes), scores[i],
                              tile_sum(&product, DOT_F32, row, i) * scale);
    }
}

/* Gives the pairs that do not suit int16 the bits of score_micropanel_f32. Returns whether there
 * may have been any. */
APART bool rescore_in_f32(prefill_state *state, query_tile *queries)
{
    doubtful_keys list;
    list_doubtful_keys(&list, state, queries);
    if (list.count == 0)
        return false;
    read_f32_operands(state, queries);
    for (int first = 0; first < list.count; first += TILE_ROWS)
        if (list.vectors == 1)
            rescore_micropanel(state, queries, list.keys + first, 1);
        else if (list.vectors < TILE_VECTORS)
            rescore_micropanel(state, queries, list.keys + first, 2);
        else
            rescore_micropanel(state, queries, list.keys + first, TILE_VECTORS);
    recount_as_f32(queries,
                   state->depth * list.count * ht_min(queries->run.rows, list.vectors * LANES));
    return true;
}
