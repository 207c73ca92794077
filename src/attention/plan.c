/* Chooses each sequence's route, splits its keys, and cuts its queries into tasks. */
#include "attention/attention.h"
#include "core/route.h"

#include <math.h>

enum {
    /* With fewer, flat attention can cancel in all channels, and leave a floor below the noise. */
    INT16_FEWEST_CHANNELS = 32,
    VECTOR_QUERIES = 16, /* on the widest target */
    PAIRED_BYTES = 4 * VECTOR_QUERIES,
    TILE_QUERIES = 48
};
_Static_assert(HT_MOST_DECODE_QUERIES < 2 * HT_FEWEST_TASK_QUERIES, "decode's are never cut");

static bool decodes(const ht_attention_plan *plan, const ht_sequence_plan *own)
{
    return own->route == &HT_KERNELS(ht_decode_kernels, plan->call)->route;
}

/* Whether its rows are whole vectors of codes that are exact in bf16. */
static bool suits_pairs(const ht_tensor *cache)
{
    int64_t bytes = ht_element_bytes(cache->dtype);
    return (cache->dtype == HT_BF16 || bytes == 1) &&
           ht_length_of(cache, 0) * bytes % PAIRED_BYTES == 0;
}

/* Scores lose nothing. Weights are rounded, which only a bf16 result hides, and one query's are too
 * little work for that to pay. */
static void allow_pairs(ht_attention_settings *settings, const ht_attention_arguments *arguments,
                        int64_t rows)
{
    bool allowed = !ht_is_strict_attention(arguments);
    settings->pairs_keys = allowed && arguments->q.dtype == HT_BF16 && !arguments->q.scales.data &&
                           suits_pairs(&arguments->k);
    settings->pairs_values =
        allowed && arguments->out.dtype == HT_BF16 && rows > 1 && suits_pairs(&arguments->v);
}

static bool is_plain_bf16(const ht_tensor *tensor)
{
    return tensor->dtype == HT_BF16 && !tensor->scales.data;
}

static void choose_route(ht_sequence_plan *own, const ht_attention_plan *plan, int64_t keys)
{
    const ht_call *call = plan->call;
    const ht_decode_kernels *decode = HT_KERNELS(ht_decode_kernels, call);
    const ht_prefill_kernels *prefill = HT_KERNELS(ht_prefill_kernels, call);
    ht_attention_settings *settings = &own->settings;
    int64_t rows = plan->group * settings->queries;
    allow_pairs(settings, plan->arguments, rows);
    own->route_name = "decode";
    own->route = &decode->route;
    if (rows <= HT_MOST_DECODE_QUERIES &&
        ht_takes_route(call, own->route_name, decode->pays(settings, rows)))
        return;

    own->route_name = "prefill-bf16";
    own->route = &prefill->route;
    const ht_attention_arguments *arguments = plan->arguments;
    double cost = (double)keys * HT_KEY_COST + (double)rows * HT_QUERY_COST + HT_START_COST;
    double scores = (double)rows * (double)keys;
    double unseen =
        settings->causal ? (double)rows * (double)ht_min(settings->queries, keys) / 2 : 0;
    if (prefill->has_bf16 && settings->pairs_keys && settings->pairs_values &&
        is_plain_bf16(&arguments->q) && is_plain_bf16(&arguments->k) &&
        is_plain_bf16(&arguments->v) &&
        ht_takes_route(call, own->route_name, scores - unseen < cost * HT_COSTS_AGAINST_BF16))
        return;

    settings->pairs_keys = settings->pairs_values = false;
    own->route_name = "prefill-int16";
    bool accepts = prefill->has_int16 && !ht_is_strict_attention(plan->arguments) &&
                   settings->depth > 0 && settings->value_depth >= INT16_FEWEST_CHANNELS;
    ht_dtype dtype = arguments->out.dtype;
    if (accepts && ht_takes_route(call, own->route_name, scores >= cost))
        settings->unit = dtype == HT_F32 || dtype == HT_F16 ? 0x1p-11F : 0x1p-8F;
    else
        own->route_name = "prefill-f32";
}

/* A few queries have no other way to use more threads than key heads. Splits must not follow the
 * thread count, so their number is one that suits most counts. */
static int64_t count_splits(int64_t keys, int64_t key_heads, double nanoseconds)
{
    int64_t fewest = ht_ceil_div(keys, HT_SPLIT_KEYS);
    double turns = ceil((double)fewest * (double)key_heads / HT_SPLITS_WANTED);
    double wanted = turns * HT_SPLITS_WANTED / (double)key_heads;
    int64_t affordable = (int64_t)fmin(nanoseconds / HT_LEAST_SPLIT_NANOSECONDS,
                                       (double)keys / HT_FEWEST_SPLIT_KEYS);
    return ht_max(turns > 1 ? (int64_t)wanted : ht_min((int64_t)wanted, affordable), fewest);
}

/* Split-K: where there are too few queries to share out, tasks take some of the keys each. */
static void split_keys(ht_sequence_plan *own, const ht_attention_plan *plan,
                       const ht_attended *sequence)
{
    const ht_attention_arguments *arguments = plan->arguments;
    /* Prefill's blocks lie at fixed positions, so that those it skips change no bit. */
    int64_t first = ht_clamp(sequence->first_seen, 0, sequence->tokens.keys);
    int64_t end = ht_min(sequence->last_seen + sequence->tokens.queries, sequence->tokens.keys);
    own->first_key = decodes(plan, own) ? first : first / HT_BLOCK_KEYS * HT_BLOCK_KEYS;
    int64_t keys = ht_max(end - own->first_key, 1), rows = plan->group * sequence->tokens.queries;
    double channels = (double)(arguments->depth + arguments->value_depth + 16);
    double on_keys = (double)keys * ((double)rows * 0.01 + 0.1) * channels;

    own->split_keys = keys;
    bool is_f32 = own->settings.unit == 0 && !own->settings.pairs_keys;
    if (decodes(plan, own) || (rows <= HT_SPLIT_GROUP_QUERIES && is_f32)) {
        int64_t share = ht_ceil_div(keys, count_splits(keys, arguments->key_heads, on_keys));
        own->split_keys = ht_round_up(share, decodes(plan, own) ? HT_PIECE_KEYS : HT_BLOCK_KEYS);
    } else if (arguments->key_heads * rows <= HT_SPLIT_SEQUENCE_QUERIES) {
        own->split_keys = 2 * HT_SPLIT_KEYS;
    }
    own->splits = ht_ceil_div(keys, own->split_keys);
    own->nanoseconds = on_keys / (double)own->splits + (double)rows * 30 + 250;
}

static double query_cost(const ht_attended *sequence, int64_t query)
{
    int64_t first = ht_max(sequence->first_seen + query, 0);
    int64_t end = ht_min(sequence->last_seen + query + 1, sequence->tokens.keys);
    return (double)(ht_max(end - first, 0) + HT_QUERY_COST);
}

/* All of a sequence's plan that does not depend on the threads. */
static ht_sequence_plan plan_arithmetic(const ht_attention_plan *plan, const ht_attended *sequence)
{
    const ht_attention_arguments *arguments = plan->arguments;
    float scale = arguments->options.scale;
    ht_sequence_plan own = {
        .settings = {.queries = sequence->tokens.queries,
                     .head_rows = arguments->batch.queries,
                     .depth = arguments->depth,
                     .value_depth = arguments->value_depth,
                     .scale = isnan(scale) ? (float)(1 / sqrt((double)ht_max(arguments->depth, 1)))
                                           : scale,
                     .softcap = arguments->options.softcap,
                     .causal = arguments->options.causal}};
    choose_route(&own, plan, sequence->tokens.keys);
    split_keys(&own, plan, sequence);
    /* On the line through the middle query's cost and the last one's; flat under a window. */
    double middle = query_cost(sequence, sequence->tokens.queries / 2);
    own.first_cost =
        fmin(fmax(2 * middle / query_cost(sequence, sequence->tokens.queries - 1) - 1, 0), 1);
    return own;
}

/* Long cuts can afford to end on whole tiles, which run faster. */
static int64_t cut_unit(const ht_sequence_plan *own)
{
    int64_t length = own->settings.queries / own->query_cuts;
    return length >= 8 * TILE_QUERIES ? TILE_QUERIES : VECTOR_QUERIES;
}

/* Under causality a later query sees more keys, so cuts of equal cost grow shorter. The cost of the
 * queries up to a share x of them is a trapezium's area, and this solves that for x. */
int64_t ht_first_query(const ht_sequence_plan *own, int64_t cut)
{
    int64_t queries = own->settings.queries;
    if (cut == 0 || cut == own->query_cuts)
        return cut == 0 ? 0 : queries;
    double area = (double)cut / (double)own->query_cuts, a = own->first_cost;
    double x = area * (a + 1) / (a + sqrt(a * a + area * (1 - a * a)));
    int64_t unit = cut_unit(own);
    return ht_min((int64_t)(x * (double)ht_ceil_div(queries, unit) + 0.5) * unit, queries);
}

/* Into about as many tasks as are `wanted` for each split of each key head; or into more, where the
 * queries would not fit the cache. A task has some whole heads, or a part of one. */
static void cut_queries(ht_sequence_plan *own, int64_t group, int64_t wanted)
{
    ht_attention_settings *settings = &own->settings;
    int64_t queries = settings->queries;
    int64_t bytes = (settings->unit > 0 ? 2 : 4) * settings->depth + 4 * settings->value_depth + 64;
    int64_t most = ht_round_up(HT_QUERY_BLOCK_BYTES / bytes, TILE_QUERIES);
    wanted = ht_max(ht_min(wanted, group * queries / HT_FEWEST_TASK_QUERIES), 1);

    settings->task_heads =
        ht_even_share(group, ht_clamp(most / queries, 1, ht_ceil_div(group, wanted)));
    own->head_cuts = ht_ceil_div(group, settings->task_heads);
    own->query_cuts = ht_max(wanted / group, ht_ceil_div(queries, most));
    /* The first cut is the longest, but for rounding. */
    settings->task_queries = ht_min(ht_min(ht_first_query(own, 1), most) + cut_unit(own), queries);
}

/* Whether a head's keys lie in short runs: in small pages, or among those of other heads. */
static bool has_short_runs(const ht_attention_arguments *arguments)
{
    const ht_tensor *k = &arguments->k;
    const int64_t *strides = k->strides + arguments->batch.rank;
    int64_t page = ht_length_of(k, 1) * arguments->depth * ht_element_bytes(k->dtype);
    return ht_abs(strides[0]) < ht_abs(strides[1]) ||
           (arguments->options.pages && page < HT_SHORT_RUN_BYTES);
}

/* Memory is far faster in long runs, so decode then takes neighbouring heads together, as far as
 * that leaves each worker two tasks. It changes no bit. */
static void cut_key_heads(ht_sequence_plan *own, const ht_attention_plan *plan)
{
    int64_t key_heads = plan->arguments->key_heads, together = 1;
    if (decodes(plan, own) && has_short_runs(plan->arguments)) {
        double share = plan->nanoseconds / (plan->workers > 1 ? 2 * plan->workers : 1);
        together = ht_min(HT_MOST_TURN_QUERIES / (plan->group * own->settings.queries),
                          (int64_t)fmin(share / own->nanoseconds + 0.01, HT_MOST_TASK_KEY_HEADS));
    }
    own->settings.task_key_heads = ht_even_share(key_heads, ht_max(together, 1));
    own->key_head_cuts = ht_ceil_div(key_heads, own->settings.task_key_heads);
}

/* Every task packs its keys anew, so cuts add work. This tries one task for each worker, then two
 * and so on, and keeps the cut that would finish first. `splits` is all the call's work, counted in
 * the longest sequence's splits. */
static void cut_longest(ht_attention_plan *plan, double splits)
{
    ht_sequence_plan trial = plan->longest;
    double least = INFINITY;
    for (int each = 1; each <= (plan->workers > 1 ? HT_MOST_TASKS_PER_WORKER : 1); each++) {
        cut_queries(&trial, plan->group, (int64_t)(each * plan->workers / splits));
        double turns = splits * (double)(trial.head_cuts * trial.query_cuts) / plan->workers;
        /* Unequal tasks end raggedly. */
        turns = plan->arguments->are_alike ? ceil(turns) : fmax(turns, 1) + 0.5;
        int64_t queries = ht_ceil_div(trial.settings.queries, trial.query_cuts);
        int64_t rows = ht_round_up(trial.settings.task_heads * queries, VECTOR_QUERIES);
        double time = turns * (double)(rows + HT_KEY_COST);
        if (time < least) {
            least = time;
            plan->longest = trial;
        }
    }
}

ht_sequence_plan ht_plan_sequence(const ht_attention_plan *plan, const ht_attended *sequence)
{
    const ht_sequence_plan *longest = &plan->longest;
    if (plan->arguments->are_alike)
        return *longest;
    if (sequence->tokens.queries == 0)
        return (ht_sequence_plan){0};
    ht_sequence_plan own = plan_arithmetic(plan, sequence);
    double cuts = (double)(longest->head_cuts * longest->query_cuts);
    cut_queries(&own, plan->group, (int64_t)ceil(own.nanoseconds / longest->nanoseconds * cuts));
    cut_key_heads(&own, plan);
    return own;
}

/* sum + a * b, or INT64_MAX. */
static int64_t add_product(int64_t sum, int64_t a, int64_t b)
{
    bool overflows = __builtin_mul_overflow(a, b, &a) || __builtin_add_overflow(sum, a, &sum);
    return overflows ? INT64_MAX : sum;
}

ht_attention_counts ht_count_tasks(const ht_attention_plan *plan, const ht_sequence_plan *own)
{
    const ht_attention_arguments *arguments = plan->arguments;
    int64_t cuts = own->key_head_cuts * own->head_cuts * own->query_cuts;
    int64_t rows = own->splits > 1 ? arguments->heads * own->settings.queries : 0;
    return (ht_attention_counts){add_product(0, cuts, own->splits),
                                 add_product(0, rows, own->splits)};
}

void ht_plan_attention(ht_attention_plan *plan, const ht_call *call,
                       const ht_attention_arguments *arguments)
{
    *plan = (ht_attention_plan){
        .call = call, .arguments = arguments, .group = arguments->heads / arguments->key_heads};
    /* Of sequences that are alike, the first stands for all. */
    int64_t copies = arguments->are_alike ? arguments->batch.sequences : 1;
    int64_t distinct = arguments->are_alike ? 1 : arguments->batch.sequences;
    double splits = 0, each_split = (double)(copies * arguments->key_heads);
    for (int64_t number = 0; number < distinct; number++) {
        ht_attended sequence;
        ht_place_attended(&sequence, arguments, number);
        if (sequence.tokens.queries == 0)
            continue;
        ht_sequence_plan own = plan_arithmetic(plan, &sequence);
        if (own.nanoseconds > plan->longest.nanoseconds) {
            splits *= plan->longest.nanoseconds / own.nanoseconds;
            plan->longest = own;
        }
        splits += own.nanoseconds / plan->longest.nanoseconds * each_split * (double)own.splits;
    }
    ht_report_route(call, plan->longest.route_name);
    plan->nanoseconds = splits * plan->longest.nanoseconds;
    plan->workers = ht_workers_for(call, INT64_MAX, plan->nanoseconds);
    cut_longest(plan, splits);
    cut_key_heads(&plan->longest, plan);

    ht_attention_counts *total = &plan->total;
    for (int64_t number = 0; number < distinct; number++) {
        ht_attended sequence;
        ht_place_attended(&sequence, arguments, number);
        ht_sequence_plan own = ht_plan_sequence(plan, &sequence);
        ht_attention_counts counts = ht_count_tasks(plan, &own);
        total->tasks = add_product(total->tasks, counts.tasks, copies);
        total->partial_rows = add_product(total->partial_rows, counts.partial_rows, copies);
        if (own.route)
            plan->worker_bytes =
                ht_larger(plan->worker_bytes, own.route->scratch_bytes(&own.settings));
        plan->task_key_heads = ht_max(plan->task_key_heads, own.settings.task_key_heads);
    }
}
