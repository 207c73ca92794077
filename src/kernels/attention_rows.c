/* Attention for a few queries, which would leave most lanes of a tile empty. Keys lie in the lanes
 * instead, and the cache is read once for all the heads that share it. */
#include "kernels/attention/quarantine.h"
#include "kernels/attention/scores.h"
#include "kernels/few_rows.h"

#define FEW_ROWS HT_HERE(ht_few_rows_kernels)

/* Values that some query must not see go through memory, a piece at a time. */
enum {
    BLOCK_KEYS = HT_KEY_ALIGNMENT,
    SCORE_PITCH = BLOCK_KEYS + 16,
    PIECE_KEYS = 32
};
enum {
    STATE_ROWS = (HT_FEW_QUERIES + LANES - 1) / LANES * LANES
};

typedef struct {
    const ht_attention_task *task;
    query_run run;
    int64_t rows, depth, pitch; /* pitch is Dv in whole vectors */
    float tops[STATE_ROWS], totals[STATE_ROWS];
    float *queries;        /* [rows][D] */
    float *scores, *bias;  /* [rows][SCORE_PITCH] */
    float *sums, *product; /* [rows][pitch] */
    float *values;         /* [PIECE_KEYS][pitch] */
    void *product_scratch;
} row_state;

static size_t lay_out(row_state *state, const ht_attention_settings *settings, void *scratch)
{
    ht_arena arena = {.base = scratch};
    int64_t rows = settings->task_heads * settings->task_queries;
    state->depth = settings->depth;
    state->pitch = ht_round_up(settings->value_depth, LANES);
    state->queries = ht_take(&arena, rows * state->depth, sizeof(float));
    state->scores = ht_take(&arena, rows * SCORE_PITCH, sizeof(float));
    state->bias = ht_take(&arena, rows * SCORE_PITCH, sizeof(float));
    state->sums = ht_take(&arena, rows * state->pitch, sizeof(float));
    state->product = ht_take(&arena, rows * state->pitch, sizeof(float));
    state->values = ht_take(&arena, PIECE_KEYS * state->pitch, sizeof(float));
    state->product_scratch = ht_take(&arena, HT_FEW_ROWS_SCRATCH_BYTES, 1);
    return arena.used;
}

static size_t scratch_bytes(const ht_attention_settings *settings)
{
    row_state state;
    return lay_out(&state, settings, NULL);
}

static void fill(float *row, int64_t begin, int64_t end, float value)
{
    for (int64_t i = begin; i < end; i += LANES)
        store_first(row + i, splat(value), ht_min(end - i, LANES));
}

/* The mask and the window as one bias, from the first of `keys`. */
static void find_bias(const row_state *state, key_range keys, bool masked)
{
    int64_t count = keys.end - keys.begin;
    if (masked)
        read_run(state->bias, SCORE_PITCH, state->task, &state->task->mask, state->run, keys.begin,
                 count);
    for (int64_t row = 0; row < state->rows; row++) {
        float *bias = state->bias + row * SCORE_PITCH;
        int64_t query = row % state->task->queries;
        key_range seen = keys_in_view(state->task, query, query);
        fill(bias, 0, masked ? 0 : count, 0);
        fill(bias, 0, ht_min(seen.begin - keys.begin, count), -INFINITY);
        fill(bias, ht_max(seen.end - keys.begin, 0), count, -INFINITY);
    }
}

static bool hidden_from_all(const row_state *state, int64_t key)
{
    return witnesses(state->bias + key, SCORE_PITCH, state->rows) == 0;
}

/* Whether any query has one of `count` keys hidden. */
static bool any_hidden(const row_state *state, const float *bias, int64_t count)
{
    f32v lowest = splat(0);
    for (int64_t row = 0; row < state->rows; row++)
        for (int64_t key = 0; key < count; key += LANES)
            lowest =
                min(load_first(bias + row * SCORE_PITCH + key, ht_min(count - key, LANES)), lowest);
    return any(equal(lowest, splat(-INFINITY)));
}

/* Turns a row's products into weights, and moves its running state under their maximum. */
static void fold_row(row_state *state, int64_t row, const float *bias, int64_t count)
{
    const ht_attention_settings *settings = state->task->settings;
    float *scores = state->scores + row * SCORE_PITCH;
    f32v old_top = splat(state->tops[row]), top = old_top, total = splat(0);
    for (int64_t key = 0; key < count; key += LANES) {
        f32v score = load(scores + key) * settings->scale;
        if (settings->softcap != INFINITY)
            score = cap_score(score, settings->softcap);
        if (bias)
            score = add_bias(score, load(bias + row * SCORE_PITCH + key));
        if (key + LANES > count)
            score = blend(first_lanes(count - key), score, splat(-INFINITY));
        store(scores + key, score);
        top = max(score, top);
    }
    top = splat(max_lanes(top));
    f32v shift = softmax_shift(top), shrink = softmax_shrink(old_top, top);
    for (int64_t key = 0; key < count; key += LANES) {
        f32v weight = softmax_weight(load(scores + key), shift);
        store(scores + key, weight);
        total += weight;
    }
    state->tops[row] = top[0];
    state->totals[row] = state->totals[row] * shrink[0] + sum_lanes(total);
    float *sums = state->sums + row * state->pitch;
    for (int64_t channel = 0; channel < state->pitch; channel += LANES)
        store(sums + channel, load(sums + channel) * shrink);
}

static void multiply_values(const row_state *state, const float *weights, ht_matrix values)
{
    values = ht_transposed(&values);
    FEW_ROWS.multiply(state->product, state->pitch, weights, SCORE_PITCH, state->rows, &values,
                      state->product_scratch);
}

static void add_product(const row_state *state)
{
    for (int64_t i = 0; i < state->rows * state->pitch; i += LANES)
        store(state->sums + i, load(state->sums + i) + load(state->product + i));
}

static void add_values(const row_state *state, const float *weights, ht_matrix values)
{
    multiply_values(state, weights, values);
    add_product(state);
}

/* For the keys from `offset` in the block, of which some are hidden. */
static void add_screened_values(const row_state *state, key_range keys, const float *bias,
                                int64_t offset)
{
    int64_t count = ht_min(keys.end - keys.begin - offset, PIECE_KEYS), first = keys.begin + offset;
    ht_matrix values = ht_matrix_rows(&state->task->v, first, count);
    bool tainted[PIECE_KEYS] = {0};
    read_values(state->values, state->pitch, &values);
    bool has_taint = quarantine_values(tainted, state->values, state->pitch, &values);
    add_values(state, state->scores + offset,
               ht_f32_matrix(state->values, count, values.columns, state->pitch));
    for (int64_t key = 0; has_taint && key < count; key++)
        if (tainted[key])
            release_value(state->sums, state->pitch, 1, &state->task->v, first + key,
                          witnesses(bias + offset + key, SCORE_PITCH, state->rows));
}

/* A hidden value does no harm unless it is NaN or infinite. But under strict math the path may
 * depend only on what is hidden, and not on what it holds. */
static void add_partly_hidden_values(const row_state *state, key_range keys, const float *bias)
{
    int64_t count = keys.end - keys.begin, done = 0;
    if (!state->task->settings->strict) {
        multiply_values(state, state->scores, ht_matrix_rows(&state->task->v, keys.begin, count));
        if (all_finite(state->product, state->pitch, state->rows, state->pitch)) {
            add_product(state);
            return;
        }
    }
    for (int64_t offset = 0; done < count; offset += PIECE_KEYS) {
        if (offset < count && !any_hidden(state, bias + offset, ht_min(count - offset, PIECE_KEYS)))
            continue;
        if (offset > done)
            add_values(
                state, state->scores + done,
                ht_matrix_rows(&state->task->v, keys.begin + done, ht_min(offset, count) - done));
        if (offset < count)
            add_screened_values(state, keys, bias, offset);
        done = offset + PIECE_KEYS;
    }
}

/* Returns how many keys it took. */
static int64_t attend_block(row_state *state, key_range keys)
{
    const ht_attention_task *task = state->task;
    mask_effect mask = survey_mask(task, state->run, keys);
    if (mask == MASK_HIDES_ALL)
        return 0;
    key_range open = keys_seen_by_all(task, state->run);
    const float *bias = NULL;
    if (mask == MASK_MIXED || keys.begin < open.begin || keys.end > open.end) {
        find_bias(state, keys, mask == MASK_MIXED);
        int64_t origin = keys.begin;
        while (keys.begin < keys.end && hidden_from_all(state, keys.begin - origin))
            keys.begin++;
        while (keys.begin < keys.end && hidden_from_all(state, keys.end - 1 - origin))
            keys.end--;
        bias = state->bias + (keys.begin - origin);
    }
    int64_t count = keys.end - keys.begin;
    if (count == 0)
        return 0;

    ht_matrix k = ht_matrix_rows(&task->k, keys.begin, count);
    FEW_ROWS.multiply(state->scores, SCORE_PITCH, state->queries, state->depth, state->rows, &k,
                      state->product_scratch);
    for (int64_t row = 0; row < state->rows; row++)
        fold_row(state, row, bias, count);
    if (bias)
        add_partly_hidden_values(state, keys, bias);
    else
        add_values(state, state->scores, ht_matrix_rows(&task->v, keys.begin, count));
    return count;
}

static ht_attention_report attend(const ht_attention_task *task, void *scratch)
{
    row_state state = {.task = task, .run = {.rows = task->heads * task->queries}};
    state.rows = state.run.rows;
    lay_out(&state, task->settings, scratch);
    read_run(state.queries, state.depth, task, &task->q, state.run, 0, state.depth);
    start_softmax(state.tops, state.totals, STATE_ROWS, task, state.run);
    memset(state.sums, 0, (size_t)(state.rows * state.pitch) * sizeof(float));
    memset(state.product, 0, (size_t)(state.rows * state.pitch) * sizeof(float));

    int64_t taken = 0;
    key_range seen = keys_seen_by_any(task, state.run);
    for (int64_t key = seen.begin, end; key < seen.end; key = end) {
        end = ht_min((key / BLOCK_KEYS + 1) * BLOCK_KEYS, seen.end);
        taken += attend_block(&state, (key_range){key, end});
    }

    for (int64_t row = 0; row < state.rows && !task->part.sums; row++)
        divide_row(state.sums + row * state.pitch, state.pitch, state.totals[row]);
    (task->part.sums ? write_part : write_results)(task, state.run, state.sums, state.pitch,
                                                   state.tops, state.totals);
    return (ht_attention_report){
        .f32_products = (uint64_t)(taken * state.rows * (state.depth + task->v.columns))};
}

const ht_attention_row_kernels HT_HERE(ht_attention_row_kernels) = {
    .route = {.scratch_bytes = scratch_bytes, .attend = attend}};
