/* Prefill, for many queries: takes a task's tiles of queries through its blocks of keys. */
#include "attention/kernels/block_step.h"
#include "attention/kernels/scratch.h"
#include "attention/kernels/weightless.h"

_Static_assert(HT_SPLIT_KEYS % BLOCK_KEYS == 0, "splits start at a block");

static size_t scratch_bytes(const ht_attention_settings *settings)
{
    prefill_state state;
    return lay_out(&state, settings, NULL);
}

static void number_lanes(const prefill_state *state, query_tile *queries)
{
    int32_t first = (int32_t)(has_one_head(state->task, queries->run) ? 0 : queries->run.query);
    int32_t end = (int32_t)ht_min(state->task->settings->queries, INT32_MAX);
    int32_t *position = (int32_t *)queries->position;
    for (int32_t lane = 0, query = first; lane < queries->vectors * LANES; lane++, query++) {
        query = query == end ? 0 : query;
        position[lane] = query - first;
    }
}

static void start_tile(const prefill_state *state, query_tile *queries, bool may_skip)
{
    queries->finished = false;
    queries->may_skip = may_skip;
    queries->skipped_top = -INFINITY;
    queries->work = (ht_attention_report){0};
    start_softmax((float *)queries->top, (float *)queries->total, TILE_COLUMNS, state->task,
                  queries->run);
    memset(queries->sums, 0, (size_t)ht_round_up(state->channels, LANES) * sizeof(per_query));
    for (int i = 0; on_int16(state) && i < queries->vectors; i++) {
        noise_account *account = &queries->accounts[i];
        memset(account->floors, 0, (size_t)state->groups * sizeof(f32v));
        account->noise = account->mass = account->uneven_mass = splat(0);
        queries->heavy[i].shrink = splat(1);
        queries->heavy[i].started = false;
    }
}

/* A last tile of one vector would be slow, so it takes another from the one before. */
static void cut_run(prefill_state *state, query_run whole)
{
    for (int64_t row = 0, rows; row < whole.rows; row += rows) {
        rows = ht_min(whole.rows - row, TILE_COLUMNS);
        if (TILE_VECTORS > 2 && ht_ceil_div(whole.rows - row, LANES) == TILE_VECTORS + 1)
            rows -= LANES;
        query_tile *queries = &state->tiles[state->tile_count++];
        queries->run = part_of_run(state->task, whole, row, rows);
        queries->vectors = (int)ht_ceil_div(rows, LANES);
        queries->has_f32 = false;
        number_lanes(state, queries);
        start_tile(state, queries, !state->task->partial.sums);
        if (on_int16(state))
            pack_queries(state, queries);
        else if (on_bf16(state))
            pair_queries(state, queries);
    }
}

static void cut_tiles(prefill_state *state)
{
    const ht_attention_task *task = state->task;
    int64_t heads = heads_share_tiles(task->settings) ? task->heads : 1;
    state->tile_count = 0;
    for (int64_t head = 0; head < task->heads; head += heads)
        cut_run(state, (query_run){head, task->query, heads * task->queries});
}

static void read_f32_values(const prefill_state *state, key_block *block)
{
    const ht_attention_task *task = state->task;
    int64_t pitch = state->pitch, padding = ht_round_up(block->count, TILE_ROWS) - block->count;
    for (int64_t channel = ht_round_up(state->width, LANES); channel < state->channels;
         channel += LANES)
        for (int64_t key = 0; key < block->count; key++)
            store(block->values + key * pitch + channel, splat(0));
    ht_range open = keys_in_view(task, task->settings->queries - 1, 0);
    bool hides = task->mask.first.data || block->begin < open.first ||
                 block->begin + block->count > open.end;
    read_cache(block->values, pitch, &task->v, block->begin, block->count);
    block->has_taint = hides && quarantine_values(block->tainted, block->values, pitch,
                                                  block->count, state->width);
    memset(block->values + block->count * pitch, 0, (size_t)(padding * pitch) * sizeof(float));
}

static void load_block(prefill_state *state)
{
    key_block *block = &state->block;
    block->loaded = true;
    block->has_f32 = false;
    if (on_int16(state)) {
        pack_values(state, block);
        pack_keys(state, block);
    } else if (on_bf16(state)) {
        pair_block(state, block);
    } else {
        read_f32_values(state, block);
    }
}

/* step_tile counts keys from the block's first, in whole micropanels. */
static void visit_block(prefill_state *state, query_tile *queries)
{
    key_block *block = &state->block;
    ht_range whole = {block->begin, block->begin + block->count};
    ht_range seen = intersect(keys_seen_by_any(state->task, queries->run), whole);
    if (seen.first >= seen.end)
        return;
    float bias = uniform_bias(state->task, queries->run, seen);
    if (bias == -INFINITY || skip_on_trial(state, queries, bias))
        return;
    block->prefetches_next = !block->loaded;
    if (!block->loaded)
        load_block(state);
    ht_range keys = {(seen.first - block->begin) / TILE_ROWS * TILE_ROWS,
                     ht_round_up(seen.end - block->begin, TILE_ROWS)};
    step_tile(state, queries, keys, bias != 0);
}

/* Blocks lie at fixed key positions, so the keys that are skipped change no bit. */
static void visit_blocks(prefill_state *state)
{
    const ht_attention_task *task = state->task;
    ht_range seen = keys_in_view(task, task->query, task->query + task->queries - 1);
    key_block *block = &state->block;
    int64_t first = seen.first / BLOCK_KEYS,
            blocks = seen.first < seen.end ? ht_ceil_div(seen.end, BLOCK_KEYS) - first : 0;
    /* Under causality the last keys mostly weigh most, and help the guard if they come first. */
    bool backwards = on_int16(state) && task->settings->causal;
    state->block_step = backwards ? -BLOCK_KEYS : BLOCK_KEYS;
    for (int64_t i = 0; i < blocks; i++) {
        block->begin = (first + (backwards ? blocks - 1 - i : i)) * BLOCK_KEYS;
        block->count = ht_min(task->keys.end - block->begin, BLOCK_KEYS);
        block->loaded = false;
        block->reach = -1;
        for (int64_t t = 0; t < state->tile_count; t++)
            if (!state->tiles[t].finished)
                visit_block(state, &state->tiles[t]);
    }
}

/* Puts a vector's sums in `state->rows`, with those of its heavy keys, each times its `factor`. */
static void gather_sums(const prefill_state *state, const query_tile *queries, int vector,
                        f32v factor)
{
    const heavy_sums *heavy = &queries->heavy[vector];
    float factors[LANES];
    store(factors, factor);
    const float *shrink = (const float *)&heavy->shrink;
    for (int64_t channel = 0; channel < state->width; channel += LANES) {
        f32v square[LANES];
        UNROLLED_FOR (j, LANES)
            square[j] = queries->sums[channel + j][vector];
        transpose(square);
        if (on_int16(state) && heavy->started)
            UNROLLED_FOR (j, LANES)
                square[j] = fmadd(load(heavy->rows + j * state->pitch + channel), splat(shrink[j]),
                                  square[j]);
        /* Adding zero clears the sign that a hidden value may have given to a sum of zero. */
        UNROLLED_FOR (j, LANES)
            store(state->rows + j * state->row_pitch + channel,
                  fmadd(square[j], splat(factors[j]), splat(0)));
    }
}

static void write_tile(const prefill_state *state, const query_tile *queries)
{
    const ht_attention_task *task = state->task;
    for (int i = 0; i < queries->vectors; i++) {
        query_run run = vector_run(state, queries, i);
        const float *tops = (const float *)&queries->top[i];
        const float *totals = (const float *)&queries->total[i];
        gather_sums(state, queries, i,
                    task->partial.sums ? splat(1) : softmax_reciprocal(queries->total[i]));
        if (task->partial.sums)
            write_partial(task, run, state->rows, state->row_pitch, tops, totals);
        else
            write_results(task, run, state->rows, state->row_pitch, tops, totals);
    }
}

/* Writes the tiles that stand, and starts the rest again. Returns whether there are any. */
static bool finish_tiles(const prefill_state *state, ht_attention_report *report)
{
    bool again = false;
    for (query_tile *queries = state->tiles; queries < state->tiles + state->tile_count;
         queries++) {
        if (skipped_wrongly(queries)) {
            start_tile(state, queries, false);
            again = true;
        } else if (!queries->finished) {
            write_tile(state, queries);
            report->int16_products += queries->work.int16_products;
            report->f32_products += queries->work.f32_products;
            report->bf16_products += queries->work.bf16_products;
            queries->finished = true;
        }
    }
    return again;
}

static ht_attention_report attend(const ht_attention_task *task, int64_t count, void *scratch)
{
    (void)count; /* the plan gives prefill one key head at a time */
    prefill_state state;
    state.task = task;
    state.query_peak = -1;
    lay_out(&state, task->settings, scratch);
    if (on_int16(&state)) {
        find_centre(&state);
        draw_dither(state.query_dither, state.depth, QUERY_DITHER);
        draw_dither(state.key_dither, state.depth, KEY_DITHER);
        memset(state.block.value_terms, 0, (size_t)state.pitch * sizeof(uint32_t));
    }

    ht_attention_report report = {0};
    cut_tiles(&state);
    do
        visit_blocks(&state);
    while (finish_tiles(&state, &report));
    return report;
}

const ht_prefill_kernels HT_DOT_HERE(ht_prefill_kernels) = {
    .route = {.scratch_bytes = scratch_bytes, .attend = attend},
    .has_int16 = FAST_I16_DOT,
    .has_bf16 = READS_BF16_PAIRS};
