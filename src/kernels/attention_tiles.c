/* Attention for many queries: takes a task's tiles of queries through its blocks of keys. */
#include "kernels/attention/block_step.h"
#include "kernels/attention/guard.h"
#include "kernels/attention/scratch.h"

_Static_assert(HT_KEY_ALIGNMENT % BLOCK_KEYS == 0, "parts start at a block");

static size_t scratch_bytes(const ht_attention_settings *settings)
{
    tile_state state;
    return lay_out(&state, settings, NULL);
}

static void number_lanes(const tile_state *state, query_tile *queries)
{
    int32_t first = (int32_t)(has_one_head(state->task, queries->run) ? 0 : queries->run.query);
    int32_t end = (int32_t)ht_min(state->task->settings->queries, INT32_MAX);
    int32_t *position = (int32_t *)queries->position;
    for (int32_t lane = 0, query = first; lane < queries->vectors * LANES; lane++, query++) {
        query = query == end ? 0 : query;
        position[lane] = query - first;
    }
}

static void start_tile(const tile_state *state, query_tile *queries, bool on_int16)
{
    queries->on_int16 = on_int16;
    queries->rejected = queries->finished = false;
    queries->work = (ht_attention_report){0};
    start_softmax((float *)queries->top, (float *)queries->total, TILE_COLUMNS, state->task,
                  queries->run);
    memset(queries->sums, 0, (size_t)ht_round_up(state->channels, LANES) * sizeof(per_query));
    if (FAST_I16_DOT && on_int16) {
        memset(queries->noise, 0, sizeof queries->noise);
        memset(queries->live, 0, (size_t)state->pitch * sizeof *queries->live);
        pack_queries(state, queries);
    }
}

/* A last tile of one vector would be slow, so it takes another from the one before. */
static void cut_jury(tile_state *state, query_run whole, bool on_int16)
{
    for (int64_t row = 0, rows; row < whole.rows; row += rows) {
        rows = ht_min(whole.rows - row, TILE_COLUMNS);
        if (TILE_VECTORS > 2 && ht_ceil_div(whole.rows - row, LANES) == TILE_VECTORS + 1)
            rows -= LANES;
        query_tile *queries = &state->tiles[state->tile_count++];
        queries->run = part_of_run(state->task, whole, row, rows);
        queries->vectors = (int)ht_ceil_div(rows, LANES);
        queries->ends_jury = row + rows == whole.rows;
        queries->has_f32 = false;
        number_lanes(state, queries);
        start_tile(state, queries, on_int16);
    }
}

static void cut_tiles(tile_state *state, bool on_int16)
{
    const ht_attention_task *task = state->task;
    int64_t heads = task->settings->jury_heads, size = task->settings->jury_queries;
    state->tile_count = 0;
    for (int64_t head = 0; head < task->heads; head += heads)
        for (int64_t query = 0, queries; query < task->queries; query += queries) {
            queries = task->queries - query < 2 * size ? task->queries - query : size;
            int64_t rows = ht_min(task->heads - head, heads) * queries;
            cut_jury(state, (query_run){head, task->query + query, rows}, on_int16);
        }
}

static void read_f32_values(const tile_state *state, key_block *block)
{
    const ht_attention_task *task = state->task;
    int64_t pitch = state->pitch, padding = ht_round_up(block->count, TILE_ROWS) - block->count;
    ht_matrix values = ht_matrix_rows(&task->v, block->begin, block->count);
    for (int64_t channel = ht_round_up(values.columns, LANES); channel < state->channels;
         channel += LANES)
        for (int64_t key = 0; key < block->count; key++)
            store(block->values + key * pitch + channel, splat(0));
    key_range open = keys_in_view(task, task->settings->queries - 1, 0);
    bool hides = task->mask.first.data || block->begin < open.begin ||
                 block->begin + block->count > open.end;
    read_values(block->values, pitch, &values);
    block->has_taint = hides && quarantine_values(block->tainted, block->values, pitch, &values);
    memset(block->values + block->count * pitch, 0, (size_t)(padding * pitch) * sizeof(float));
}

/* The whole block whatever the task's queries see, so that it is the same in every task. All the
 * tiles of a sweep are on one route. */
static void load_block(tile_state *state, bool on_int16)
{
    key_block *block = &state->block;
    block->loaded = true;
    block->has_f32 = false;
    block->packed = FAST_I16_DOT && on_int16 && pack_values(state, block);
    if (block->packed)
        pack_keys(state, block);
    else if (!on_int16)
        read_f32_values(state, block);
}

static void visit_block(tile_state *state, query_tile *queries)
{
    key_block *block = &state->block;
    key_range seen = intersect(keys_seen_by_any(state->task, queries->run),
                               (key_range){block->begin, block->begin + block->count});
    if (seen.begin >= seen.end)
        return;
    mask_effect mask = survey_mask(state->task, queries->run, seen);
    if (mask == MASK_HIDES_ALL)
        return;
    block->fetches_next = !block->loaded;
    if (!block->loaded)
        load_block(state, queries->on_int16);
    queries->rejected = queries->on_int16 && !block->packed;
    strip_range keys = {(seen.begin - block->begin) / TILE_ROWS * TILE_ROWS,
                        ht_round_up(seen.end - block->begin, TILE_ROWS)};
    if (!queries->rejected)
        step_tile(state, queries, keys, mask == MASK_MIXED);
}

/* Blocks lie at fixed key positions, so the keys that are skipped change no bit. */
static void sweep(tile_state *state)
{
    const ht_attention_task *task = state->task;
    key_range seen = keys_in_view(task, task->query, task->query + task->queries - 1);
    key_block *block = &state->block;
    for (int64_t key = seen.begin / BLOCK_KEYS * BLOCK_KEYS; key < seen.end; key += BLOCK_KEYS) {
        block->begin = key;
        block->count = ht_min(task->key_end - key, BLOCK_KEYS);
        block->loaded = false;
        for (int64_t t = 0; t < state->tile_count; t++)
            if (!state->tiles[t].finished && !state->tiles[t].rejected)
                visit_block(state, &state->tiles[t]);
    }
    for (query_tile *queries = state->tiles; queries < state->tiles + state->tile_count; queries++)
        for (int i = 0; i < queries->vectors; i++)
            queries->reciprocal[i] = softmax_reciprocal(queries->total[i]);
}

static void guard_tiles(const tile_state *state)
{
    for (int64_t t = 0, first = 0; t < state->tile_count; t++)
        if (state->tiles[t].ends_jury) {
            judge(state, state->tiles + first, t + 1 - first);
            first = t + 1;
        }
}

/* Transposes the sums to rows, undoing any balance. A part's are not divided. */
static void write_tile(const tile_state *state, const query_tile *queries)
{
    const ht_attention_task *task = state->task;
    for (int i = 0; i < queries->vectors; i++) {
        f32v factor = task->part.sums ? splat(1) : queries->reciprocal[i];
        for (int64_t channel = 0, pitch = state->row_pitch; channel < task->v.columns;
             channel += LANES) {
            f32v square[LANES];
            f32v size =
                queries->on_int16 ? 1 / load(state->balance.value_gain + channel) : splat(1);
            UNROLLED_FOR (j, LANES)
                square[j] = queries->sums[channel + j][i] * factor;
            transpose(square);
            UNROLLED_FOR (j, LANES)
                store(state->rows + j * pitch + channel, square[j] * size);
        }
        (task->part.sums ? write_part : write_results)(
            task, vector_run(state, queries, i), state->rows, state->row_pitch,
            (const float *)&queries->top[i], (const float *)&queries->total[i]);
    }
}

/* The guard has seen only this part of the keys, so the join judges the channels again. */
static void write_deviations(const tile_state *state, const query_tile *queries)
{
    int64_t width = state->task->v.columns;
    int64_t first = queries->run.head * state->task->settings->queries + queries->run.query;
    float *to = state->task->part.deviations + first * width;
    for (int64_t row = 0; row < queries->run.rows; row++, to += width) {
        float noise = queries->on_int16 ? ((const float *)queries->noise)[row] : 0;
        float deviation = noise > 0 ? sqrtf(noise) : 0;
        for (int64_t channel = 0; channel < width; channel += LANES) {
            f32v size = noise > 0 ? load(queries->live + channel) /
                                        load(state->balance.value_gain + channel)
                                  : splat(0);
            store_first(to + channel, size * deviation, ht_min(width - channel, LANES));
        }
    }
}

/* Writes the tiles that stand, and starts the rest again in f32. Returns whether there are any. */
static bool finish_tiles(const tile_state *state, ht_attention_report *report)
{
    bool again = false;
    for (query_tile *queries = state->tiles; queries < state->tiles + state->tile_count;
         queries++) {
        if (queries->rejected) {
            start_tile(state, queries, false);
            again = true;
        } else if (!queries->finished) {
            write_tile(state, queries);
            if (state->task->part.deviations)
                write_deviations(state, queries);
            report->int16_products += queries->work.int16_products;
            report->f32_products += queries->work.f32_products;
            queries->finished = true;
        }
    }
    return again;
}

static ht_attention_report attend(const ht_attention_task *task, void *scratch)
{
    tile_state state;
    state.task = task;
    lay_out(&state, task->settings, scratch);
    key_range sample =
        FAST_I16_DOT && task->settings->unit > 0 ? keys_to_sample(&state) : (key_range){0};
    bool on_int16 =
        sample.begin < sample.end && head_suits_int16(&state, balance_heads(&state, sample));

    if (on_int16) {
        draw_dither(state.query_dither, state.depth, QUERY_DITHER);
        draw_dither(state.key_dither, state.depth, KEY_DITHER);
    }

    ht_attention_report report = {0};
    cut_tiles(&state, on_int16);
    sweep(&state);
    if (on_int16)
        guard_tiles(&state);
    while (finish_tiles(&state, &report))
        sweep(&state);
    return report;
}

const ht_attention_tile_kernels HT_HERE(ht_attention_tile_kernels) = {
    .route = {.scratch_bytes = scratch_bytes, .attend = attend}, .has_int16 = FAST_I16_DOT};
