/* Attention for many queries: takes a task's tiles of queries through its blocks of keys. */
#include "kernels/attention/block_step.h"
#include "kernels/attention/guard.h"

_Static_assert(HT_KEY_ALIGNMENT % BLOCK_KEYS == 0, "parts start at a block");

/* Short heads share a tile, and long ones have several. */
static int64_t heads_per_tile(int64_t queries)
{
    return ht_max(TILE_COLUMNS / queries, 1);
}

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

static size_t lay_out(tile_state *state, const ht_attention_settings *settings, void *scratch)
{
    ht_arena arena = {.base = scratch};
    state->depth = settings->depth;
    state->pairs = ht_round_up(settings->depth, 4) / 2;
    state->key_pitch = spread_pitch(state->depth);
    state->channels = ht_round_up(settings->value_depth, TILE_ROWS);
    int64_t pitch = state->pitch = spread_pitch(state->channels);
    state->row_pitch =
        spread_pitch(ht_max(ht_max(ht_round_up(state->depth, 2 * LANES), pitch), BLOCK_KEYS));
    int64_t pairs = settings->unit > 0 ? state->pairs : 0, depth = ht_round_up(state->depth, LANES);

    state->scores = ht_take(&arena, BLOCK_KEYS, sizeof(per_query));
    state->block.key_pairs = take_floats(&arena, pairs * BLOCK_KEYS);
    state->block.value_pairs = take_floats(&arena, BLOCK_KEYS / 2 * pitch);
    state->block.keys = take_floats(&arena, BLOCK_KEYS * state->key_pitch);
    state->block.value_terms = ht_take(&arena, (BLOCK_STRIPS + 1) * pitch, sizeof(uint32_t));
    state->block.tallies = ht_take(&arena, pitch / LANES, sizeof(value_tally));
    state->block.values = take_floats(&arena, BLOCK_KEYS * pitch);
    state->block.live = take_floats(&arena, pitch);
    state->rows = take_floats(&arena, ht_max(TILE_COLUMNS, SAMPLE_ROWS) * state->row_pitch);
    state->balance = (head_balance){take_floats(&arena, depth), take_floats(&arena, depth),
                                    take_floats(&arena, depth), take_floats(&arena, pitch)};

    int64_t tiles = settings->task_heads * ht_ceil_div(settings->task_queries, TILE_COLUMNS);
    state->tiles = ht_take(&arena, tiles, sizeof(query_tile));
    for (int64_t t = 0; t < tiles; t++) {
        query_tile unplaced, *queries = scratch ? &state->tiles[t] : &unplaced;
        queries->queries = ht_take(&arena, state->depth, sizeof(per_query));
        queries->query_pairs = ht_take(&arena, pairs, sizeof(per_query));
        queries->sums = ht_take(&arena, ht_round_up(state->channels, LANES), sizeof(per_query));
        queries->live = take_floats(&arena, pitch);
    }
    return arena.used;
}

static size_t scratch_bytes(const ht_attention_settings *settings)
{
    tile_state state;
    return lay_out(&state, settings, NULL);
}

static void number_lanes(query_tile *queries)
{
    int32_t *position = (int32_t *)queries->position;
    for (int32_t lane = 0, query = 0; lane < TILE_COLUMNS; lane++, query++) {
        query = query == queries->run.queries ? 0 : query;
        position[lane] = query;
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

static void cut_tiles(tile_state *state, bool on_int16)
{
    const ht_attention_task *task = state->task;
    int64_t heads = heads_per_tile(task->queries);
    state->tile_count = 0;
    for (int64_t head = 0; head < task->heads; head += heads)
        for (int64_t query = 0; query < task->queries; query += TILE_COLUMNS) {
            query_tile *queries = &state->tiles[state->tile_count++];
            queries->run = (query_run){head, ht_min(task->heads - head, heads), task->query + query,
                                       ht_min(task->queries - query, TILE_COLUMNS)};
            queries->vectors = (int)ht_ceil_div(row_count(queries->run), LANES);
            queries->has_f32 = false;
            number_lanes(queries);
            start_tile(state, queries, on_int16);
        }
}

static void read_f32_values(const tile_state *state, key_block *block)
{
    int64_t pitch = state->pitch, padding = ht_round_up(block->count, TILE_ROWS) - block->count;
    ht_matrix values = ht_matrix_rows(&state->task->v, block->begin, block->count);
    for (int64_t channel = ht_round_up(values.columns, LANES); channel < state->channels;
         channel += LANES)
        for (int64_t key = 0; key < block->count; key++)
            store(block->values + key * pitch + channel, splat(0));
    block->has_taint = read_screened(block->tainted, block->values, pitch, &values);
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
    mask_effect mask = survey_mask(&state->task->mask, queries->run, seen);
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
}

/* Lanes that hold no query become zero, so that the guard does not see them. */
static void divide_sums(const tile_state *state, query_tile *queries)
{
    for (int i = 0; i < queries->vectors; i++) {
        lanemask real = lanes_in_use(queries, i);
        f32v reciprocal = softmax_reciprocal(queries->total[i]);
        for (int64_t channel = 0; channel < state->channels; channel++)
            queries->sums[channel][i] =
                blend(real, queries->sums[channel][i] * reciprocal, splat(0));
        queries->noise[i] =
            blend(real, max(splat(0), queries->noise[i]) * reciprocal * reciprocal, splat(0));
    }
}

static void guard_tiles(const tile_state *state)
{
    int64_t size = state->task->settings->guarded_queries / TILE_COLUMNS;
    int64_t juries = ht_max(state->task->queries / state->task->settings->guarded_queries, 1);
    for (int64_t t = 0; t < state->tile_count; t++)
        divide_sums(state, &state->tiles[t]);
    for (int64_t i = 0; i < juries; i++)
        judge(state, state->tiles + i * size, i + 1 < juries ? size : state->tile_count - i * size);
}

/* Transposes the sums to `state->rows`, undoing any balance, and any division that a part lacks. */
static void sums_to_rows(const tile_state *state, const query_tile *queries)
{
    bool undivided = queries->on_int16 == (state->task->part.sums != NULL);
    for (int i = 0; i < queries->vectors; i++) {
        f32v total = queries->total[i], factor = splat(1);
        if (undivided)
            factor = queries->on_int16 ? total : softmax_reciprocal(total);
        float *rows = state->rows + i * LANES * state->row_pitch;
        for (int64_t channel = 0; channel < state->channels; channel += LANES) {
            f32v square[LANES];
            f32v size =
                queries->on_int16 ? 1 / load(state->balance.value_gain + channel) : splat(1);
            UNROLLED_FOR (j, LANES)
                square[j] = queries->sums[channel + j][i] * factor;
            transpose(square);
            UNROLLED_FOR (j, LANES)
                store(rows + j * state->row_pitch + channel, square[j] * size);
        }
    }
}

/* Writes the tiles that stand, and starts the rest again in f32. Returns whether there are any. */
static bool finish_tiles(const tile_state *state, ht_attention_report *report)
{
    const ht_attention_task *task = state->task;
    bool again = false;
    for (query_tile *queries = state->tiles; queries < state->tiles + state->tile_count;
         queries++) {
        if (queries->rejected) {
            start_tile(state, queries, false);
            again = true;
        } else if (!queries->finished) {
            sums_to_rows(state, queries);
            (task->part.sums ? write_part : write_results)(task, queries->run, state->rows,
                                                           state->row_pitch, (float *)queries->top,
                                                           (float *)queries->total);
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
        sample.begin < sample.end && head_suits_int16(&state, balance_head(&state, sample));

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
