/* Attention for a few queries, which would leave most lanes of a tile empty. Keys lie in the lanes
 * instead, and the cache is read once for all the heads that share it. A task has one block of
 * keys. */
#include "attention/kernels/cache.h"
#include "attention/kernels/quarantine.h"
#include "attention/kernels/weightless.h"
#include "matmul/kernels/gemv.h"

#define FEW_ROWS HT_HERE(ht_few_rows_kernels)

/* What cannot be read in place goes through memory, a piece at a time. */
enum {
    BLOCK_KEYS = HT_KEY_ALIGNMENT,
    SCORE_PITCH = BLOCK_KEYS + 16,
    PIECE_KEYS = 32,
    WIDE_HEAD = 128
};
enum {
    MOST_QUERIES = 24, /* on a key head */
    STATE_ROWS = (MOST_QUERIES + LANES - 1) / LANES * LANES
};

typedef struct {
    const ht_attention_task *task;
    query_run run;
    int64_t rows, depth, pitch; /* these two are D and Dv in whole vectors */
    /* Set where the keys that are left out depend on more than a query's own row of the mask. Every
     * piece is then summed in one way, so that leaving it out changes no bit. */
    bool by_pieces;
    float tops[STATE_ROWS], totals[STATE_ROWS];
    score_bound bound;
    float skipped_top;
    float *queries;        /* [rows][depth] */
    float *scores, *bias;  /* [rows][SCORE_PITCH] */
    float *sums, *product; /* [rows][pitch] */
    float *piece;          /* [PIECE_KEYS][depth or pitch] */
    void *product_scratch;
} row_state;

static size_t lay_out(row_state *state, const ht_attention_settings *settings, void *scratch)
{
    ht_arena arena = {.base = scratch};
    int64_t rows = settings->task_heads * settings->task_queries;
    state->depth = ht_round_up(settings->depth, LANES);
    state->pitch = ht_round_up(settings->value_depth, LANES);
    state->queries = ht_take(&arena, rows * state->depth, sizeof(float));
    state->scores = ht_take(&arena, rows * SCORE_PITCH, sizeof(float));
    state->bias = ht_take(&arena, rows * SCORE_PITCH, sizeof(float));
    state->sums = ht_take(&arena, rows * state->pitch, sizeof(float));
    state->product = ht_take(&arena, rows * state->pitch, sizeof(float));
    state->piece = ht_take(&arena, PIECE_KEYS * ht_max(state->depth, state->pitch), sizeof(float));
    state->bound.query_peaks = ht_take(&arena, state->depth, sizeof(float));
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
    for (; begin + LANES <= end; begin += LANES)
        store(row + begin, splat(value));
    if (begin < end)
        store_first(row + begin, splat(value), end - begin);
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

/* The highest bias of `count` keys; infinite if one is NaN. */
static float highest_bias(const row_state *state, const float *bias, int64_t count)
{
    f32v highest = splat(-INFINITY);
    for (int64_t row = 0; row < state->rows; row++)
        for (int64_t key = 0; key < count; key += LANES) {
            f32v some = min(load(bias + row * SCORE_PITCH + key), splat(INFINITY));
            highest = max(highest, blend(first_lanes(count - key), some, highest));
        }
    return max_lanes(highest);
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

/* Finishes a row's scores, and returns their maximum in some lane. */
INLINE f32v finish_scores(const row_state *state, int64_t row, const float *bias, int64_t count)
{
    float scale = state->task->settings->scale, softcap = state->task->settings->softcap;
    float *scores = state->scores + row * SCORE_PITCH;
    f32v top = splat(state->tops[row]);
    for (int64_t key = 0; key < count; key += LANES) {
        f32v score = load(scores + key) * scale;
        if (softcap != INFINITY)
            score = cap_score(score, softcap);
        if (bias)
            score = add_bias(score, load(bias + row * SCORE_PITCH + key));
        if (key + LANES > count)
            score = blend(first_lanes(count - key), score, splat(-INFINITY));
        store(scores + key, score);
        top = max(score, top);
    }
    return top;
}

/* Returns the weights' sums by lane. */
INLINE f32v make_weights(float *scores, int64_t count, float top)
{
    f32v shift = softmax_shift(splat(top)), total = splat(0);
    for (int64_t key = 0; key < count; key += LANES) {
        f32v weight = softmax_weight(load(scores + key), shift);
        store(scores + key, weight);
        total += weight;
    }
    return total;
}

/* Turns products into weights, and adds those to the sinks' under their maximum. Each step goes
 * over a vector's worth of rows, which hides the latency of short ones. */
static void fold_rows(row_state *state, const float *bias, int64_t count)
{
    for (int64_t first = 0; first < state->rows; first += LANES) {
        int64_t rows = ht_min(state->rows - first, LANES);
        float *tops = state->tops + first;
        f32v old_tops = load(tops), totals[LANES];
        for (int64_t i = 0; i < rows; i++)
            tops[i] = max_lanes(finish_scores(state, first + i, bias, count));
        for (int64_t i = 0; i < rows; i++)
            totals[i] = make_weights(state->scores + (first + i) * SCORE_PITCH, count, tops[i]);
        f32v shrink = softmax_shrink(old_tops, load(tops));
        store(state->totals + first,
              fmadd(load(state->totals + first), shrink, sum_each_of(totals, rows)));
    }
}

/* few_rows.c decodes and scales FP8 in registers, and draws wide rows from memory faster. Either is
 * most of the work only for the fewest queries. */
static bool suits_few_rows(const row_state *state, const ht_matrix *cache)
{
    bool in_spans = cache->columns % SPAN_ELEMENTS == 0;
    if (cache->rows < PIECE_KEYS || state->by_pieces)
        return false;
    if (ht_is_fp8(cache->dtype))
        return state->rows <= PASS_QUERIES * (in_spans + (cache->scales.data != NULL));
    return state->rows == 1 && in_spans && cache->columns >= WIDE_HEAD;
}

static cache_rows read_piece(const row_state *state, int64_t pitch, const ht_matrix *cache,
                             int64_t first)
{
    ht_matrix some = ht_matrix_rows(cache, first, ht_min(cache->rows - first, PIECE_KEYS));
    read_values(state->piece, pitch, &some);
    if (state->rows > PASS_QUERIES) /* with fewer there is too little work to hide it */
        prefetch_rows(cache, first + PIECE_KEYS, ht_min(first + 2 * PIECE_KEYS, cache->rows));
    return (cache_rows){(char *)state->piece, 4 * pitch, 0, some.rows, pitch, HT_F32};
}

static void multiply_keys(const row_state *state, const ht_matrix *keys)
{
    query_rows scores = {state->scores, SCORE_PITCH}, queries = {state->queries, state->depth};
    if (suits_few_rows(state, keys)) {
        FEW_ROWS.multiply(state->scores, SCORE_PITCH, state->queries, state->depth, state->rows,
                          keys, state->product_scratch);
    } else if (is_read_in_place(keys) &&
               (keys->rows >= LANES || keys->rows % MOST_DOTTED_KEYS == 0)) {
        cache_rows rows = rows_in_place(keys);
        score_keys(scores, queries, state->rows, &rows);
    } else {
        for (int64_t key = 0; key < keys->rows; key += PIECE_KEYS) {
            cache_rows piece = read_piece(state, state->depth, keys, key);
            fill(state->piece, piece.keys * state->depth,
                 ht_round_up(piece.keys, MOST_DOTTED_KEYS) * state->depth, 0);
            score_keys(rows_from(scores, 0, key), queries, state->rows, &piece);
        }
    }
}

static void release_value(const row_state *state, int64_t key, uint64_t seen)
{
    if (!seen)
        return;
    float taint[HT_MAX_HEAD_SIZE];
    read_taint(taint, &state->task->v, key);
    for (; seen; seen &= seen - 1) {
        float *sums = state->sums + __builtin_ctzll(seen) * state->pitch;
        for (int64_t channel = 0; channel < state->pitch; channel += LANES)
            store(sums + channel, load(sums + channel) + load(taint + channel));
    }
}

/* Quarantines the piece of values that has been read, whose first key and bias are given. */
static void screen_piece(const row_state *state, int64_t first, int64_t count, const float *bias)
{
    ht_matrix values = ht_matrix_rows(&state->task->v, first, count);
    bool tainted[PIECE_KEYS];
    if (!quarantine_values(tainted, state->piece, state->pitch, &values))
        return;
    for (int64_t key = 0; key < count; key++)
        if (tainted[key])
            release_value(state, first + key, witnesses(bias + key, SCORE_PITCH, state->rows));
}

/* Sets `product`. With a `bias`, values that are not finite reach only the queries that see them,
 * and nothing else changes by a bit. */
static void weigh_by_pieces(const row_state *state, key_range keys, float *weights,
                            const float *bias)
{
    ht_matrix values = ht_matrix_rows(&state->task->v, keys.begin, keys.end - keys.begin);
    bool in_place = is_read_in_place(&values) && !bias;
    cache_rows piece = rows_in_place(&values);
    fill(state->product, 0, state->rows * state->pitch, 0);
    for (int64_t key = 0; key < values.rows; key += PIECE_KEYS) {
        piece.data = values.data + key * values.row_stride;
        piece.keys = ht_min(values.rows - key, PIECE_KEYS);
        if (!in_place)
            piece = read_piece(state, state->pitch, &values, key);
        if (bias)
            screen_piece(state, keys.begin + key, piece.keys, bias + key);
        weigh_values((query_rows){state->product, state->pitch},
                     (query_rows){weights + key, SCORE_PITCH}, state->rows, &piece);
    }
}

static void add_product(const row_state *state)
{
    float *sums = state->sums, *product = state->product;
    for (int64_t i = 0, count = state->rows * state->pitch; i < count; i += LANES)
        store(sums + i, load(sums + i) + load(product + i));
}

/* For keys that all the queries see. */
static void add_values(const row_state *state, key_range keys)
{
    ht_matrix values = ht_matrix_rows(&state->task->v, keys.begin, keys.end - keys.begin);
    if (suits_few_rows(state, &values)) {
        values = ht_transposed(&values);
        fill(state->product, 0, state->rows * state->pitch, 0);
        FEW_ROWS.multiply(state->product, state->pitch, state->scores, SCORE_PITCH, state->rows,
                          &values, state->product_scratch);
    } else {
        weigh_by_pieces(state, keys, state->scores, NULL);
    }
    add_product(state);
}

/* A hidden value does no harm unless it is NaN or infinite, which the product then shows. */
static void add_partly_hidden_values(const row_state *state, key_range keys, const float *bias)
{
    int64_t count = keys.end - keys.begin, open = 0;
    while (!state->by_pieces && open < count &&
           !any_hidden(state, bias + open, ht_min(count - open, PIECE_KEYS)))
        open = ht_min(open + PIECE_KEYS, count);
    if (open > 0)
        add_values(state, (key_range){keys.begin, keys.begin + open});
    if (open == count)
        return;
    keys.begin += open;
    weigh_by_pieces(state, keys, state->scores + open, NULL);
    if (!all_finite(state->product, LANES, state->rows * state->pitch / LANES, LANES))
        weigh_by_pieces(state, keys, state->scores + open, bias + open);
    add_product(state);
}

static bool weighs_nothing(row_state *state, key_range keys, float bias, bool may_skip)
{
    return bias == -INFINITY ||
           (may_skip && skip_on_trial(&state->bound, state->task, keys, bias, &state->skipped_top));
}

/* Drops whole pieces at either end. `state->bias` starts at the first of `keys`. */
static key_range trim(row_state *state, key_range keys, bool may_skip)
{
    int64_t origin = keys.begin;
    for (int at_end = 0; at_end <= 1; at_end++)
        while (keys.begin < keys.end) {
            int64_t first =
                at_end ? keys.end - 1 - (keys.end - 1 - origin) % PIECE_KEYS : keys.begin;
            key_range piece = {first, ht_min(first + PIECE_KEYS, keys.end)};
            float bias = highest_bias(state, state->bias + (first - origin), piece.end - first);
            if (!weighs_nothing(state, piece, bias, may_skip))
                break;
            keys = at_end ? (key_range){keys.begin, piece.begin} : (key_range){piece.end, keys.end};
        }
    return keys;
}

/* Returns how many keys it took. */
static int64_t attend_block(row_state *state, bool may_skip)
{
    const ht_attention_task *task = state->task;
    state->skipped_top = -INFINITY;
    start_softmax(state->tops, state->totals, STATE_ROWS, task, state->run);
    fill(state->sums, 0, state->rows * state->pitch, 0);
    key_range keys = keys_seen_by_any(task, state->run), open = keys_seen_by_all(task, state->run);
    float mask = keys.begin < keys.end ? uniform_bias(task, state->run, keys) : -INFINITY;
    if (mask == -INFINITY)
        return 0;

    const float *bias = NULL;
    if (mask != 0 || keys.begin < open.begin || keys.end > open.end) {
        find_bias(state, keys, mask != 0);
        key_range trimmed = trim(state, keys, may_skip);
        bias = state->bias + (trimmed.begin - keys.begin);
        keys = trimmed;
    }
    int64_t count = keys.end - keys.begin;
    if (count == 0)
        return 0;

    ht_matrix k = ht_matrix_rows(&task->k, keys.begin, count);
    multiply_keys(state, &k);
    fold_rows(state, bias, count);
    if (bias)
        add_partly_hidden_values(state, keys, bias);
    else
        add_values(state, keys);
    return count;
}

/* Whether the task's queries may have different rows in a tensor. */
static bool rows_differ(const ht_heads *tensor, const ht_attention_task *task)
{
    return (task->heads > 1 && tensor->stride != 0) ||
           (task->queries > 1 && tensor->first.row_stride != 0) || tensor->first.scales.data;
}

static ht_attention_report attend(const ht_attention_task *task, void *scratch)
{
    row_state state = {.task = task, .run = {.rows = task->heads * task->queries}};
    state.rows = state.run.rows;
    lay_out(&state, task->settings, scratch);
    if (task->k.columns < state.depth)
        fill(state.queries, 0, state.rows * state.depth, 0);
    read_run(state.queries, state.depth, task, &task->q, state.run, 0, task->k.columns);

    const ht_heads *mask = &task->mask;
    /* The fewest queries wait only for memory, of which a bound would read as much. */
    bool skips = mask->first.data && mask->first.dtype != HT_BOOL && state.rows > PASS_QUERIES;
    state.by_pieces = skips || (mask->first.data && rows_differ(mask, task));
    int64_t taken = attend_block(&state, skips && task->may_skip);
    if (!task->part.sums && skipped_wrongly(state.skipped_top, state.tops, state.rows))
        taken = attend_block(&state, false);

    if (task->part.sums) {
        write_part(task, state.run, state.sums, state.pitch, state.tops, state.totals,
                   state.skipped_top);
    } else {
        for (int64_t row = 0; row < state.rows; row++)
            divide_row(state.sums + row * state.pitch, state.pitch, state.totals[row]);
        write_results(task, state.run, state.sums, state.pitch, state.tops, state.totals);
    }
    return (ht_attention_report){
        .f32_products = (uint64_t)(taken * state.rows * (task->k.columns + task->v.columns))};
}

/* Measured: here each query pays for summing lanes, and a tile pays for reading the cache as for
 * one more vector of queries. */
static bool beats_tiles(int64_t queries, int64_t channels)
{
    int64_t vectors = ht_ceil_div(queries, LANES) + 1;
    return queries <= MOST_QUERIES &&
           10 * queries * (channels + 4 * LANES) <= 7 * vectors * LANES * (channels + LANES);
}

const ht_attention_row_kernels HT_HERE(ht_attention_row_kernels) = {
    .route = {.scratch_bytes = scratch_bytes, .attend = attend}, .beats_tiles = beats_tiles};
