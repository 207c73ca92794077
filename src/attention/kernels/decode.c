/* Decode, for a few queries, which would leave most lanes of a tile empty. A task has all the
 * queries of one or more key heads, and one split of their keys. For each head it:
 *
 *     finds the keys that some query sees      decode_masking.h
 *     lists the addresses of their rows        row_list.h
 *     multiplies queries by keys               decode_products.h, in decode_turns.h's order
 *     makes weights, with keys in the lanes    decode_softmax.h
 *     multiplies weights by values             decode_products.h */
#include "attention/kernels/decode_masking.h"
#include "attention/kernels/decode_softmax.h"

static size_t scratch_bytes(const ht_attention_settings *settings)
{
    decode_state state;
    ht_arena arena = {0};
    ht_take(&arena, settings->task_key_heads, sizeof state);
    for (int64_t head = 0; head < settings->task_key_heads; head++)
        lay_out(&state, settings, &arena);
    return arena.used;
}

static void open_side(decode_side *side, const ht_cache *cache, bool may_pair)
{
    const ht_matrix *first = &cache->pages.first;
    side->cache = cache;
    bool is_plain = multiplies_codes(first);
    side->dtype = has_blocks_of_i8(cache) ? BLOCKS_OF_I8 : first->dtype;
    side->is_copied = !is_plain && side->dtype != BLOCKS_OF_I8;
    side->in_pairs = READS_BF16_PAIRS && may_pair && is_plain;
    side->factor = is_plain ? fp8_factor(first->dtype) : 1;
    if (!is_plain || !first->scales.data)
        side->scales = NULL;
}

static int64_t row_bytes(const decode_side *side)
{
    const ht_matrix *first = &side->cache->pages.first;
    return ht_has_dense_rows(first) ? first->columns * ht_element_bytes(first->dtype) : 0;
}

/* The values' list follows the keys', and then come the first keys of the next split, which the
 * same thread is likely to take. So prefetching runs on from each into the next. */
static void list_split(decode_state *state)
{
    const ht_attention_task *task = state->task;
    decode_side *k = &state->k, *v = &state->v;
    int64_t ahead = state->turns_ahead * TURN_KEYS + TOUCHED_ROWS_AHEAD;
    v->rows = list_rows(k->rows, k->cache, state->keys);
    const char **end = list_rows(v->rows, v->cache, state->keys), **last = end + ahead + TURN_KEYS;
    if (task->keys.end < task->all_keys)
        end = list_rows(end, k->cache, ht_range_from(task->keys.end, ahead, task->all_keys));
    list_zeros(end, last);
    if (k->dtype == BLOCKS_OF_I8)
        list_block_scales(k->rows, k->cache, state->keys);
    if (v->dtype == BLOCKS_OF_I8)
        list_block_scales(v->rows, v->cache, state->keys);
}

static const decode_side *side_of(const decode_state *state, bool of_values)
{
    return of_values ? &state->v : &state->k;
}

static row_route choose_route(const decode_side *side, int64_t queries)
{
    if (side->is_copied)
        return COPIED;
    ht_dtype dtype = side->dtype;
    if (ht_is_fp8(dtype) && !ht_formats[dtype].has_negative_zero)
        return DECODED; /* see type_of_turn */
    if (side->in_pairs)
        return dtype != HT_BF16 && queries > 2 * PASS_QUERIES ? DECODED : AS_CODES;
    return ht_is_fp8(dtype) && queries > PASS_QUERIES ? DECODED : AS_CODES;
}

/* The heads have the same keys. */
static void multiply(const decode_state *states, int64_t count, bool of_values)
{
    const decode_side *side = side_of(states, of_values);
    head_operands heads[HT_MOST_TASK_KEY_HEADS];
    for (int64_t i = 0, turns_ahead = states->turns_ahead; i < count; i++) {
        const decode_state *state = &states[i];
        int64_t later = i + turns_ahead;
        heads[i] = (head_operands){
            side_of(state, of_values)->cache, side_of(state, of_values)->rows,
            side_of(&states[later % count], of_values)->rows + later / count * TURN_KEYS,
            state->scores,
            of_values
                ? (query_rows){state->sums, state->pitch}
                : (query_rows){side->in_pairs ? state->query_pairs : state->queries, state->depth}};
    }
    cache_product product = {.heads = heads,
                             .head_count = count,
                             .queries = states->rows,
                             .width = of_values ? states->pitch : states->depth,
                             .keys = states->keys,
                             .dtype = side->dtype,
                             .of_values = of_values,
                             .in_pairs = side->in_pairs,
                             .route = choose_route(side, states->rows),
                             .buffer = states->piece,
                             .gathered = states->gathered,
                             .row_bytes = row_bytes(side),
                             .sharers = 1};
    /* A few heads that lie side by side are prefetched as one, each turn taking its share. */
    if (count > 1 && heads[1].rows[0] == heads[0].rows[0] + product.row_bytes &&
        count * product.row_bytes <= HT_JOINTLY_PREFETCHED_BYTES) {
        product.sharers = count;
        product.row_bytes *= count;
        for (int64_t i = 0; i < count; i++)
            heads[i].ahead = heads[0].rows + TURN_KEYS + i * TURN_KEYS / count;
    }
    (of_values ? weigh_values : score_keys)(&product);
}

/* As the product takes it, without any scale. */
static float weight_at(const decode_state *state, int64_t row, int64_t key)
{
    const float *weights = state->scores + row * SCORE_PITCH;
    float weight = weights[key];
    if (state->v.in_pairs)
        weight = widen_bf16(load_bytes((const char *)weights + 2 * key, 2))[0];
    return weight == 0 ? 0 : weight / (state->v.scales ? state->v.scales[key] : state->v.factor);
}

/* A weight of 0 times NaN or infinity is NaN. So values that are not finite leave the product, and
 * reach only the queries that see them. No other query's sums change by a bit. */
RARE void leave_out_values(decode_state *state)
{
    for (int64_t key = 0; key < ht_length(state->keys); key++) {
        read_cache(state->piece, 0, &state->task->v, state->keys.first + key, 1);
        if (state->v.rows[key] == (const char *)zero_row ||
            all_finite(state->piece, 0, 1, state->pitch))
            continue;
        state->v.rows[key] = state->v.rows[key + SCALES_APART] = (const char *)zero_row;
        for (int64_t row = 0; row < state->rows; row++)
            if (sees(state, row, key))
                weigh_alone(state, row, state->piece, weight_at(state, row, key));
    }
}

INLINE void unzip_sums(float *sums, int64_t count, int vectors)
{
    for (int64_t first = 0; first < count; first += vectors * LANES, sums += vectors * LANES) {
        float zipped[SPAN_ELEMENTS];
        memcpy(zipped, sums, (size_t)vectors * VECTOR_BYTES);
        UNROLLED_FOR (i, vectors * LANES / 4)
            memcpy(sums + 4 * i, zipped + 4 * zipped_piece(i, vectors), 16);
    }
}

static void finish_sums(decode_state *state)
{
    int64_t count = state->rows * state->pitch;
    if (!all_finite(state->sums, LANES, count / LANES, LANES)) {
        leave_out_values(state);
        fill(state->sums, 0, count, 0);
        multiply(state, 1, true);
    }
    if (READS_BF16_PAIRS && state->v.in_pairs) {
        if (state->v.dtype == HT_BF16)
            unzip_sums(state->sums, count, 2);
        else
            unzip_sums(state->sums, count, 4);
    }
    /* The addition also clears the sign of a zero, whether or not there are lone sums. */
    float factor = state->v.scales ? 1 / WEIGHT_ZOOM : 1;
    for (int64_t i = 0; i < count; i += LANES)
        store(state->sums + i, load(state->sums + i) * factor +
                                   (state->has_lone_sums ? load(state->lone_sums + i) : splat(0)));
}

static void attend_keys(decode_state *states, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        list_split(&states[i]);
    for (int64_t turn = 0;
         turn < states->turns_ahead && turn * TURN_KEYS < count * ht_length(states->keys); turn++) {
        prefetcher first = {states[turn % count].k.rows + turn / count * TURN_KEYS,
                            row_bytes(&states->k), 1, 0};
        prefetch_for(&first, TURN_KEYS);
    }
    for (const decode_state *state = states; state < states + count; state++) {
        if (state->k.scales)
            prefetch_scales(state->k.cache, state->keys);
        if (state->v.scales)
            prefetch_scales(state->v.cache, state->keys);
    }
    multiply(states, count, false);
    for (int64_t i = 0; i < count; i++)
        fold_rows(&states[i]);
    multiply(states, count, true);
    for (int64_t i = 0; i < count; i++)
        finish_sums(&states[i]);
}

static void read_queries(decode_state *state)
{
    const ht_attention_task *task = state->task;
    if (task->settings->depth < state->depth)
        fill(state->queries, 0, state->rows * state->depth, 0);
    read_run(state->queries, state->depth, task, &task->q, state->run, 0, task->settings->depth);
    if (!READS_BF16_PAIRS || !state->k.in_pairs)
        return;
    for (int64_t row = 0; row < state->rows; row++)
        for (int64_t d = 0; d < state->depth; d += 2 * LANES) {
            const float *from = state->queries + row * state->depth + d;
            u32v pairs = narrow_high_halves((u32v[]){(u32v)load(from), (u32v)load(from + LANES)});
            float *to = state->query_pairs + row * state->depth;
            if (state->k.dtype == HT_BF16)
                store(to + d / 2, (f32v)pairs);
            else
                UNROLLED_FOR (i, LANES / 4)
                    memcpy(to + 4 * zipped_piece(d / 8 + i, 2), (char *)&pairs + 16 * i, 16);
        }
}

static void start_head(decode_state *state, const ht_attention_task *task, ht_arena *arena)
{
    int64_t rows = task->heads * task->queries;
    state->task = task;
    state->run = (query_run){.rows = rows};
    state->rows = rows;
    state->bias = NULL;
    state->has_lone_sums = false;
    lay_out(state, task->settings, arena);
    open_side(&state->k, &task->k, task->settings->pairs_keys);
    open_side(&state->v, &task->v, task->settings->pairs_values);
    uint32_t turn_bytes = TURN_KEYS * (uint32_t)ht_max(row_bytes(&state->k), HT_CACHE_LINE);
    state->turns_ahead = HT_PREFETCHED_BYTES / turn_bytes + 1;
    read_queries(state);
    start_softmax(state->tops, state->totals, STATE_ROWS, task, state->run);
    fill(state->sums, 0, rows * state->pitch, 0);
    find_keys(state);
}

static ht_attention_report attend(const ht_attention_task *tasks, int64_t count, void *scratch)
{
    ht_arena arena = {.base = scratch};
    decode_state *states = ht_take(&arena, count, sizeof *states);
    for (int64_t i = 0; i < count; i++)
        start_head(&states[i], &tasks[i], &arena);
    for (int64_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && states[end].keys.first == states[first].keys.first &&
               states[end].keys.end == states[first].keys.end)
            end++;
        if (ht_length(states[first].keys) > 0)
            attend_keys(states + first, end - first);
    }
    ht_attention_report report = {0};
    for (decode_state *state = states; state < states + count; state++) {
        finish_rows(state->task, state->run, state->sums, state->pitch, state->tops, state->totals,
                    !state->task->partial.sums);
        int64_t scores = ht_length(state->keys) * state->rows;
        *(state->k.in_pairs ? &report.bf16_products : &report.f32_products) +=
            (uint64_t)(scores * tasks->settings->depth);
        *(state->v.in_pairs ? &report.bf16_products : &report.f32_products) +=
            (uint64_t)(scores * tasks->settings->value_depth);
    }
    return report;
}

/* Measured: here each query pays for summing lanes, and a tile pays for reading the cache as for
 * one more vector of queries. Pairs halve the rest. */
static bool pays(const ht_attention_settings *settings, int64_t queries)
{
    if (READS_BF16_PAIRS && settings->pairs_keys && settings->pairs_values)
        return true;
    int64_t channels = settings->depth + settings->value_depth;
    int64_t vectors = ht_ceil_div(queries, LANES) + 1;
    return 10 * queries * (channels + 4 * LANES) <= 7 * vectors * LANES * (channels + LANES);
}

const ht_decode_kernels HT_HERE(ht_decode_kernels) = {
    .route = {.scratch_bytes = scratch_bytes, .attend = attend}, .pays = pays};
