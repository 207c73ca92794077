/* Decode's working state, and where it lies in a worker's scratch. */
#pragma once

#include "attention/kernels/decode_products.h"
#include "attention/kernels/scores.h"

enum {
    PIECE_KEYS = HT_PIECE_KEYS,
    STATE_ROWS = (HT_MOST_DECODE_QUERIES + LANES - 1) / LANES * LANES,
    /* That a list may run on for: prefetched, touched, and written in whole vectors. */
    MOST_ROWS_AHEAD = HT_PREFETCHED_BYTES / HT_CACHE_LINE + TOUCHED_ROWS_AHEAD + 4 * TURN_KEYS
};

_Static_assert(2 * HT_SPLIT_KEYS + MOST_ROWS_AHEAD <= SCALES_APART, "the lists do not meet");

/* The split's keys, or its values. */
typedef struct {
    const ht_cache *cache;
    ht_dtype dtype; /* or BLOCKS_OF_I8 */
    bool is_copied; /* to f32, a turn at a time */
    bool in_pairs;
    float factor; /* that the rows are read without */
    const char **rows;
    float *scales; /* where the rows are read without them; otherwise NULL */
} decode_side;

/* Of one key head. */
typedef struct {
    const ht_attention_task *task;
    query_run run;
    int64_t rows, depth, pitch; /* these two are D and Dv in whole vectors */
    ht_range keys;              /* that some query sees; all that follows counts from the first */
    const float *bias;          /* [rows][SCORE_PITCH], or NULL if it would be zero */
    decode_side k, v;
    int64_t turns_ahead; /* that are prefetched */
    float tops[STATE_ROWS], totals[STATE_ROWS];
    float *queries, *query_pairs; /* [rows][depth] */
    float *scores, *biases;       /* [rows][SCORE_PITCH] */
    float *sums, *lone_sums; /* [rows][pitch]; the second of keys that the product leaves out */
    bool has_lone_sums;
    float *piece, *gathered; /* [TURN_KEYS][depth or pitch] */
} decode_state;

static void lay_out(decode_state *state, const ht_attention_settings *settings, ht_arena *arena)
{
    int64_t rows = settings->task_heads * settings->task_queries;
    state->depth = ht_round_up(settings->depth, LANES);
    state->pitch = ht_round_up(settings->value_depth, LANES);
    state->queries = ht_take(arena, rows * state->depth, sizeof(float));
    state->query_pairs = ht_take(arena, rows * state->depth, sizeof(float));
    state->scores = ht_take(arena, rows * SCORE_PITCH, sizeof(float));
    state->biases = ht_take(arena, rows * SCORE_PITCH, sizeof(float));
    state->sums = ht_take(arena, rows * state->pitch, sizeof(float));
    state->lone_sums = ht_take(arena, rows * state->pitch, sizeof(float));
    state->piece = ht_take(arena, TURN_KEYS * ht_max(state->depth, state->pitch), sizeof(float));
    state->gathered = ht_take(arena, TURN_KEYS * ht_max(state->depth, state->pitch), sizeof(float));
    state->k.rows = ht_take(arena, 2 * SCALES_APART, sizeof *state->k.rows);
    state->k.scales = ht_take(arena, HT_SPLIT_KEYS, sizeof(float));
    state->v.scales = ht_take(arena, HT_SPLIT_KEYS, sizeof(float));
}

static void fill(float *row, int64_t begin, int64_t end, float value)
{
    for (; begin + LANES <= end; begin += LANES)
        store(row + begin, splat(value));
    if (begin < end)
        store_first(row + begin, splat(value), end - begin);
}

INLINE bool sees(const decode_state *state, int64_t row, int64_t key)
{
    return !state->bias || state->bias[row * SCORE_PITCH + key] != -INFINITY;
}
