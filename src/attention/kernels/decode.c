/* Decode, for a few queries, which would leave most lanes of a tile empty. Their scores have keys
 * in the lanes instead, and the cache is read once for all the heads that share it. A task has all
 * the queries of a key head, and one split of its keys. */
#include "attention/kernels/decode_products.h"
#include "attention/kernels/quarantine.h"
#include "attention/kernels/scores.h"
#include "matmul/kernels/gemv.h"

#define GEMV HT_HERE(ht_gemv_kernels)

/* What cannot be read in place goes through memory, a piece at a time. */
enum {
    PIECE_KEYS = HT_PIECE_KEYS,
    SCORE_PITCH = HT_SPLIT_KEYS + 16,
    WIDE_HEAD = 128,
    STATE_ROWS = (HT_MOST_DECODE_QUERIES + LANES - 1) / LANES * LANES
};

typedef struct {
    const ht_attention_task *task;
    query_run run;
    int64_t rows, depth, pitch; /* these two are D and Dv in whole vectors */
    /* Set where the keys that are left out depend on more than a query's own row of the mask. Every
     * piece is then summed in one way, so that leaving it out changes no bit. */
    bool by_pieces;
    float tops[STATE_ROWS], totals[STATE_ROWS];
    float *queries;       /* [rows][depth] */
    float *scores, *bias; /* [rows][SCORE_PITCH] */
    float *sums;          /* [rows][pitch] */
    float *piece;         /* [PIECE_KEYS][depth or pitch] */
    void *product_scratch;
} decode_state;

static size_t lay_out(decode_state *state, const ht_attention_settings *settings, void *scratch)
{
    ht_arena arena = {.base = scratch};
    int64_t rows = settings->task_heads * settings->task_queries;
    state->depth = ht_round_up(settings->depth, LANES);
    state->pitch = ht_round_up(settings->value_depth, LANES);
    state->queries = ht_take(&arena, rows * state->depth, sizeof(float));
    state->scores = ht_take(&arena, rows * SCORE_PITCH, sizeof(float));
    state->bias = ht_take(&arena, rows * SCORE_PITCH, sizeof(float));
    state->sums = ht_take(&arena, rows * state->pitch, sizeof(float));
    state->piece = ht_take(&arena, PIECE_KEYS * ht_max(state->depth, state->pitch), sizeof(float));
    state->product_scratch = ht_take(&arena, HT_GEMV_SCRATCH_BYTES, 1);
    return arena.used;
}

static size_t scratch_bytes(const ht_attention_settings *settings)
{
    decode_state state;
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
static void find_bias(const decode_state *state, ht_range keys, bool masked)
{
    int64_t count = ht_length(keys);
    if (masked)
        read_run(state->bias, SCORE_PITCH, state->task, &state->task->mask, state->run, keys.first,
                 count);
    for (int64_t row = 0; row < state->rows; row++) {
        float *bias = state->bias + row * SCORE_PITCH;
        int64_t query = row % state->task->queries;
        ht_range seen = keys_in_view(state->task, query, query);
        fill(bias, 0, masked ? 0 : count, 0);
        fill(bias, 0, ht_min(seen.first - keys.first, count), -INFINITY);
        fill(bias, ht_max(seen.end - keys.first, 0), count, -INFINITY);
    }
}

/* Whether all the queries have all of `count` keys hidden. */
static bool all_hidden(const decode_state *state, const float *bias, int64_t count)
{
    f32v highest = splat(-INFINITY);
    for (int64_t row = 0; row < state->rows; row++)
        for (int64_t key = 0; key < count; key += LANES) {
            f32v some = min(load(bias + row * SCORE_PITCH + key), splat(INFINITY)); /* not NaN */
            highest = max(highest, blend(first_lanes(count - key), some, highest));
        }
    return max_lanes(highest) == -INFINITY;
}

/* Finishes a row's scores, and returns their maximum in some lane. */
INLINE f32v finish_scores(const decode_state *state, int64_t row, const float *bias, int64_t count)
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
static void fold_rows(decode_state *state, const float *bias, int64_t count)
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

/* A GEMV decodes and scales FP8 in registers, and draws wide rows from memory faster. Either is
 * most of the work only for the fewest queries. */
static bool suits_gemv(const decode_state *state, const ht_matrix *cache)
{
    bool in_spans = cache->columns % SPAN_ELEMENTS == 0;
    if (cache->rows < PIECE_KEYS || state->by_pieces)
        return false;
    if (ht_is_fp8(cache->dtype))
        return state->rows <= PASS_QUERIES * (in_spans + (cache->scales.data != NULL));
    return state->rows == 1 && in_spans && cache->columns >= WIDE_HEAD;
}

/* Copies a piece of a run, from its row `first` on. */
static cache_rows read_piece(const decode_state *state, int64_t pitch, const ht_matrix *run,
                             int64_t first, int64_t count)
{
    int64_t end = first + count;
    ht_matrix piece = ht_matrix_rows(run, first, count);
    read_padded(state->piece, pitch, &piece);
    ht_matrix next = ht_matrix_rows(run, end, ht_min(run->rows - end, PIECE_KEYS));
    if (state->rows > PASS_QUERIES) /* with fewer there is too little work to hide it */
        prefetch_rows(&next);
    return (cache_rows){(char *)state->piece, 4 * pitch, 0, piece.rows, pitch, HT_F32};
}

static void multiply_keys(const decode_state *state, float *to, const ht_matrix *keys)
{
    query_rows scores = {to, SCORE_PITCH}, queries = {state->queries, state->depth};
    if (suits_gemv(state, keys)) {
        GEMV.multiply_floats(to, SCORE_PITCH, state->queries, state->depth, state->rows, keys,
                             state->product_scratch);
    } else if (is_read_in_place(keys) &&
               (keys->rows >= LANES || keys->rows % MOST_DOTTED_KEYS == 0)) {
        cache_rows rows = rows_in_place(keys);
        score_keys(scores, queries, state->rows, &rows);
    } else {
        for (int64_t key = 0; key < keys->rows; key += PIECE_KEYS) {
            cache_rows piece =
                read_piece(state, state->depth, keys, key, ht_min(keys->rows - key, PIECE_KEYS));
            fill(state->piece, piece.keys * state->depth,
                 ht_round_up(piece.keys, MOST_DOTTED_KEYS) * state->depth, 0);
            score_keys(rows_from(scores, 0, key), queries, state->rows, &piece);
        }
    }
}

/* Quarantines the piece of values that has been read, whose first key and bias are given. */
static void screen_piece(const decode_state *state, int64_t first, int64_t count, const float *bias)
{
    bool tainted[PIECE_KEYS];
    float taint[HT_MAX_HEAD_SIZE];
    if (!quarantine_values(tainted, state->piece, state->pitch, count, state->pitch))
        return;
    for (int64_t key = 0; key < count; key++) {
        if (!tainted[key])
            continue;
        read_taint(taint, state->task, first + key);
        for (int64_t row = 0; row < state->rows; row++)
            for (int64_t i = 0; bias[row * SCORE_PITCH + key] != -INFINITY && i < state->pitch; i++)
                state->sums[row * state->pitch + i] += taint[i];
    }
}

/* Adds to the sums. With a `bias`, values that are not finite reach only the queries that see them,
 * and nothing else changes by a bit. */
static void weigh_by_pieces(const decode_state *state, ht_range keys, const float *bias)
{
    query_rows sums = {state->sums, state->pitch};
    for (int64_t key = keys.first; key < keys.end;) {
        ht_matrix run = ht_run_at(&state->task->v, key, keys.end);
        int64_t at = key - keys.first;
        cache_rows piece = rows_in_place(&run);
        for (int64_t row = 0; row < run.rows; row += piece.keys, at += piece.keys) {
            int64_t count = ht_min(run.rows - row, PIECE_KEYS - at % PIECE_KEYS);
            piece.data = run.data + row * run.row_stride;
            piece.keys = count;
            if (bias || !is_read_in_place(&run))
                piece = read_piece(state, state->pitch, &run, row, count);
            if (bias)
                screen_piece(state, key + row, count, bias + at);
            weigh_values(sums, (query_rows){state->scores + at, SCORE_PITCH}, state->rows, &piece);
        }
        key += run.rows;
    }
}

/* A hidden value does no harm unless it is NaN or infinite, which the sums then show. */
static void multiply_values(const decode_state *state, ht_range keys, const float *bias)
{
    ht_matrix values = ht_run_at(&state->task->v, keys.first, keys.end);
    if (!bias && values.rows == ht_length(keys) && suits_gemv(state, &values)) {
        values = ht_transposed(&values);
        GEMV.multiply_floats(state->sums, state->pitch, state->scores, SCORE_PITCH, state->rows,
                             &values, state->product_scratch);
        return;
    }
    weigh_by_pieces(state, keys, NULL);
    if (bias && !all_finite(state->sums, LANES, state->rows * state->pitch / LANES, LANES)) {
        fill(state->sums, 0, state->rows * state->pitch, 0);
        weigh_by_pieces(state, keys, bias);
    }
}

/* Drops whole hidden pieces at either end. `state->bias` starts at the first of `keys`. */
static ht_range trim(const decode_state *state, ht_range keys)
{
    int64_t first = 0, end = ht_length(keys);
    while (first < end && all_hidden(state, state->bias + first, ht_min(end - first, PIECE_KEYS)))
        first = ht_min(first + PIECE_KEYS, end);
    for (int64_t last = (end - 1) / PIECE_KEYS * PIECE_KEYS;
         last > first && all_hidden(state, state->bias + last, end - last); last -= PIECE_KEYS)
        end = last;
    return (ht_range){keys.first + first, keys.first + end};
}

/* Returns how many keys it took. */
static int64_t attend_split(decode_state *state)
{
    const ht_attention_task *task = state->task;
    ht_range keys = keys_seen_by_any(task, state->run), open = keys_seen_by_all(task, state->run);
    float mask = keys.first < keys.end ? uniform_bias(task, state->run, keys) : -INFINITY;
    if (mask == -INFINITY)
        return 0;

    const float *bias = NULL;
    if (mask != 0 || keys.first < open.first || keys.end > open.end) {
        find_bias(state, keys, mask != 0);
        ht_range trimmed = trim(state, keys);
        bias = state->bias + (trimmed.first - keys.first);
        keys = trimmed;
    }
    if (keys.first == keys.end)
        return 0;

    for (int64_t key = keys.first; key < keys.end;) {
        ht_matrix run = ht_run_at(&task->k, key, keys.end);
        multiply_keys(state, state->scores + (key - keys.first), &run);
        key += run.rows;
    }
    fold_rows(state, bias, ht_length(keys));
    multiply_values(state, keys, bias);
    return ht_length(keys);
}

/* Whether the task's queries may have different rows in a tensor. */
static bool rows_differ(const ht_stack *tensor, const ht_attention_task *task)
{
    return (task->heads > 1 && tensor->stride != 0) ||
           (task->queries > 1 && tensor->first.row_stride != 0) || tensor->first.scales.data;
}

static ht_attention_report attend(const ht_attention_task *task, void *scratch)
{
    int64_t rows = task->heads * task->queries;
    decode_state state = {.task = task, .run = {.rows = rows}, .rows = rows};
    lay_out(&state, task->settings, scratch);
    if (task->settings->depth < state.depth)
        fill(state.queries, 0, rows * state.depth, 0);
    read_run(state.queries, state.depth, task, &task->q, state.run, 0, task->settings->depth);

    state.by_pieces = task->mask.first.data && rows_differ(&task->mask, task);
    start_softmax(state.tops, state.totals, STATE_ROWS, task, state.run);
    fill(state.sums, 0, rows * state.pitch, 0);
    int64_t taken = attend_split(&state);

    finish_rows(task, state.run, state.sums, state.pitch, state.tops, state.totals,
                !task->partial.sums);
    int64_t channels = task->settings->depth + task->settings->value_depth;
    return (ht_attention_report){.f32_products = (uint64_t)(taken * rows * channels)};
}

/* Measured: here each query pays for summing lanes, and a tile pays for reading the cache as for
 * one more vector of queries. */
static bool pays(int64_t queries, int64_t channels)
{
    int64_t vectors = ht_ceil_div(queries, LANES) + 1;
    return 10 * queries * (channels + 4 * LANES) <= 7 * vectors * LANES * (channels + LANES);
}

const ht_decode_kernels HT_HERE(ht_decode_kernels) = {
    .route = {.scratch_bytes = scratch_bytes, .attend = attend}, .pays = pays};
