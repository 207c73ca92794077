/* Where prefill's state lies in a worker's scratch. */
#pragma once

#include "attention/kernels/prefill.h"

/* Rows a large power of two apart would crowd into a few sets of the cache. */
static int64_t spread_pitch(int64_t floats)
{
    floats = ht_round_up(floats, LANES);
    return floats % 128 == 0 ? floats + 16 : floats;
}

static float *take_floats(ht_arena *arena, int64_t count)
{
    return ht_take(arena, count, sizeof(float));
}

/* Returns the bytes used. With no scratch, it only counts them. */
static size_t lay_out(prefill_state *state, const ht_attention_settings *settings, void *scratch)
{
    ht_arena arena = {.base = scratch};
    state->unit = settings->unit;
    state->in_bf16 = settings->pairs_keys;
    state->depth = settings->depth;
    state->pairs = ht_round_up(settings->depth, 4) / 2;
    state->key_pitch = spread_pitch(state->depth);
    state->width = settings->value_depth;
    state->channels = ht_round_up(settings->value_depth, TILE_ROWS);
    int64_t pitch = state->pitch = spread_pitch(state->channels);
    state->row_pitch =
        spread_pitch(ht_max(ht_max(ht_round_up(state->depth, 2 * LANES), pitch), BLOCK_KEYS));
    int64_t pairs = settings->unit > 0 || state->in_bf16 ? state->pairs : 0,
            depth = ht_round_up(state->depth, LANES);

    state->scores = ht_take(&arena, BLOCK_KEYS, sizeof(per_query));
    state->block.key_pairs = take_floats(&arena, pairs * BLOCK_KEYS);
    state->block.value_pairs = take_floats(&arena, BLOCK_KEYS / 2 * pitch);
    state->block.keys = take_floats(&arena, BLOCK_KEYS * state->key_pitch);
    state->block.value_terms = ht_take(&arena, (BLOCK_MICROPANELS + 1) * pitch, sizeof(uint32_t));
    state->block.values = take_floats(&arena, BLOCK_KEYS * pitch);
    state->rows = take_floats(&arena, LANES * state->row_pitch);
    state->centre.mean = take_floats(&arena, depth);
    state->groups =
        ht_max((settings->value_depth + BAND_CHANNELS / 2) / BAND_CHANNELS, 1) * BAND_GROUPS;
    state->block.floors = take_floats(&arena, state->groups * BLOCK_KEYS);
    state->heavy_weights = ht_take(&arena, BLOCK_KEYS, sizeof(f32v));

    int64_t padded = ht_round_up(depth, 2 * LANES);
    state->query_dither =
        (channel_dither){take_floats(&arena, padded), take_floats(&arena, padded / 2)};
    state->key_dither =
        (channel_dither){take_floats(&arena, padded), take_floats(&arena, padded / 2)};

    int64_t heads = settings->task_heads, length = settings->task_queries;
    int64_t tiles = heads_share_tiles(settings) ? ht_ceil_div(heads * length, TILE_COLUMNS)
                                                : heads * ht_ceil_div(length, TILE_COLUMNS);
    state->tiles = ht_take(&arena, tiles, sizeof(query_tile));
    for (int64_t t = 0; t < tiles; t++) {
        query_tile unplaced, *queries = scratch ? &state->tiles[t] : &unplaced;
        queries->queries = ht_take(&arena, depth, sizeof(per_query));
        queries->query_pairs = ht_take(&arena, pairs, sizeof(per_query));
        queries->sums = ht_take(&arena, ht_round_up(state->channels, LANES), sizeof(per_query));
        for (int i = 0; settings->unit > 0 && i < TILE_VECTORS; i++) {
            queries->accounts[i].floors = ht_take(&arena, state->groups, sizeof(f32v));
            queries->heavy[i].rows = take_floats(&arena, LANES * pitch);
        }
    }
    return arena.used;
}
