/* ht_attention: chooses a route, and cuts the work into tasks by entry, heads, queries and keys.
 * How queries are cut changes no bit, so it may follow the thread count; nothing else does.
 * Each entry of the batch is planned by its own length. */
#include "attention/kernels/attention.h"
#include "attention/arguments.h"
#include "core/call.h"
#include "core/view.h"
#include "formats/operand.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

enum {
    /* Packing a key for int16 costs what so many queries save on it, packing a query what so many
     * keys save, and a task's start what so many scores save. */
    KEY_COST = 20,
    QUERY_COST = 18,
    START_COST = 1200,
    /* With fewer, flat attention can cancel in all channels, and leave a floor below the noise. */
    INT16_FEWEST_CHANNELS = 32,
    /* A task's queries and sums should stay in the second-level cache. */
    TASK_BYTES = 640 * 1024,
    /* With so few queries, on a key head or in all, only splitting the keys gives enough tasks. */
    SPLIT_GROUP_QUERIES = 64,
    SPLIT_ENTRY_QUERIES = 768,
};

typedef struct {
    _Atomic uint64_t int16_products, f32_products;
} tally;

/* How many parts of the keys the entries before one have: in all, and in entries with several. */
typedef struct {
    int64_t parts, joined_parts;
} part_count;

typedef struct {
    const ht_attention_arguments *arguments;
    const ht_attention_route *route;
    const ht_attention_join_kernels *joiner;
    ht_attention_settings settings;
    bool has_int16;
    int64_t entries, group, rows; /* in the batch; heads on each key head; queries in an entry */
    int64_t cuts, head_cuts, query_cuts, query_units; /* of one part of an entry */
    part_count total;
    part_count *before;         /* [entries]; NULL if no entry has several parts */
    ht_attention_part partials; /* [joined parts][rows] */
    ht_encoding encoding;
    tally *work;
} attention_job;

typedef struct {
    int64_t number, index[HT_MAX_RANK];
    ht_attention_view view;
    float unit;
    int64_t seen_keys;
    /* Parts lie at fixed key positions, so that other entries of the batch change no bit. */
    int64_t part_keys, first_part, parts;
} entry_plan;

static bool is_strict(const ht_attention_arguments *arguments)
{
    ht_math math = arguments->options.math;
    return math == HT_MATH_STRICT || (math == HT_MATH_DEFAULT && arguments->out.dtype == HT_F32);
}

/* The u of the accuracy promise, or 0 where the int16 route is not allowed or would not pay. */
static float int16_unit(const attention_job *job, int64_t length)
{
    const ht_attention_arguments *arguments = job->arguments;
    ht_dtype dtype = arguments->out.dtype;
    double rows = (double)(job->group * arguments->queries), keys = (double)length;
    bool pays = rows * keys >= keys * KEY_COST + rows * QUERY_COST + START_COST &&
                arguments->depth > 0 && arguments->value_depth >= INT16_FEWEST_CHANNELS;
    if (!job->has_int16 || !pays || is_strict(arguments))
        return 0;
    return dtype == HT_F32 || dtype == HT_F16 ? 0x1p-11F : 0x1p-8F;
}

static void choose_route(attention_job *job, const ht_call *call)
{
    const ht_attention_arguments *arguments = job->arguments;
    const ht_attention_tile_kernels *tiles = HT_KERNELS(ht_attention_tile_kernels, call);
    const ht_attention_row_kernels *rows = HT_KERNELS(ht_attention_row_kernels, call);
    float scale = arguments->options.scale;
    job->joiner = HT_KERNELS(ht_attention_join_kernels, call);
    /* The number of keys has no say, so that padding changes no bit. */
    bool few = rows->beats_tiles(job->group * arguments->queries,
                                 arguments->depth + arguments->value_depth);
    job->route = few ? &rows->route : &tiles->route;
    job->has_int16 = tiles->has_int16 && !few;
    job->settings = (ht_attention_settings){
        .queries = arguments->queries,
        .depth = arguments->depth,
        .value_depth = arguments->value_depth,
        .scale = isnan(scale) ? (float)(1 / sqrt((double)ht_max(arguments->depth, 1))) : scale,
        .softcap = arguments->options.softcap,
        .causal = arguments->options.causal,
        .may_use_int16 = int16_unit(job, arguments->keys) > 0};
}

static entry_plan plan_entry(const attention_job *job, int64_t number)
{
    const ht_attention_arguments *arguments = job->arguments;
    int64_t queries = arguments->queries;
    entry_plan entry = {.number = number, .parts = 1};
    ht_unravel(entry.index, number, arguments->batch_rank, arguments->out.shape);
    ht_attention_view view = entry.view = ht_attention_view_of(arguments, entry.index);
    entry.unit = int16_unit(job, view.keys);
    int64_t begin = ht_clamp(view.first_seen, 0, view.keys),
            end = ht_clamp(view.last_seen + queries, 0, view.keys);
    entry.seen_keys = ht_max(end - begin, 1);

    entry.part_keys = view.keys;
    if (job->group * queries <= SPLIT_GROUP_QUERIES && entry.unit == 0)
        entry.part_keys = HT_KEY_ALIGNMENT;
    else if (job->rows <= SPLIT_ENTRY_QUERIES)
        entry.part_keys = 2 * HT_KEY_ALIGNMENT;
    if (entry.part_keys < view.keys) {
        entry.first_part = begin / entry.part_keys;
        entry.parts = ht_max(ht_ceil_div(end, entry.part_keys) - entry.first_part, 1);
    }
    return entry;
}

/* The keys in view, of all the entries together and of the longest part. */
typedef struct {
    double all, longest;
} key_count;

/* Also fills in `before`, once that has its place. */
static key_count count_parts(attention_job *job)
{
    key_count keys = {0};
    part_count total = {0};
    for (int64_t number = 0; number < job->entries; number++) {
        entry_plan entry = plan_entry(job, number);
        if (job->before)
            job->before[number] = total;
        /* So many that they saturate are refused later. */
        total.parts = ht_min(total.parts + entry.parts, INT64_MAX / 2);
        total.joined_parts =
            ht_min(total.joined_parts + (entry.parts > 1 ? entry.parts : 0), INT64_MAX / 2);
        double in_part = (double)entry.seen_keys / (double)entry.parts;
        keys = (key_count){keys.all + (double)entry.seen_keys,
                           in_part > keys.longest ? in_part : keys.longest};
    }
    job->total = total;
    return keys;
}

/* Each task prepares its keys anew, so tasks are as large as the cache and the workers allow. */
static void split_queries(attention_job *job, key_count keys, int workers)
{
    const ht_attention_arguments *arguments = job->arguments;
    ht_attention_settings *settings = &job->settings;
    int64_t queries = settings->queries, unit = HT_QUERY_ALIGNMENT;
    int64_t row_bytes =
        (settings->may_use_int16 ? 2 : 4) * settings->depth + 4 * settings->value_depth + 64;
    int64_t most_rows = ht_max(TASK_BYTES / row_bytes, unit);

    /* The work, in tasks of the largest size, if the queries were left whole. */
    int64_t whole = arguments->key_heads * (int64_t)fmin(keys.all / keys.longest + 0.5, 1 << 20);
    const ht_attention_options *options = &arguments->options;
    bool alike = !options->kv_lengths && (whole >= workers || !options->causal);
    int64_t cuts =
        alike && whole % workers == 0 ? 1 : ht_ceil_div((alike ? 2 : 4) * (int64_t)workers, whole);
    most_rows = ht_clamp(job->group * queries / cuts, unit, most_rows);

    settings->task_heads = ht_even_share(job->group, ht_max(most_rows / queries, 1));
    job->head_cuts = ht_ceil_div(job->group, settings->task_heads);
    job->query_units = ht_max(queries / unit, 1);
    job->query_cuts = ht_min(ht_ceil_div(queries, most_rows), job->query_units);
    settings->task_queries =
        ht_min(ht_ceil_div(job->query_units, job->query_cuts) * unit + queries % unit, queries);
    job->cuts = arguments->key_heads * job->head_cuts * job->query_cuts;
}

static size_t lay_out_partials(attention_job *job, void *scratch)
{
    ht_arena arena = {.base = scratch};
    int64_t parts = job->total.joined_parts;
    if (parts > 0) {
        size_t row_bytes = (size_t)job->rows * sizeof(float);
        job->before = ht_take(&arena, job->entries, sizeof(part_count));
        job->partials.tops = ht_take(&arena, parts, row_bytes);
        job->partials.totals = ht_take(&arena, parts, row_bytes);
        job->partials.skipped_tops = ht_take(&arena, parts, row_bytes);
        job->partials.sums = ht_take(&arena, parts, row_bytes * (size_t)job->settings.value_depth);
    }
    return arena.used;
}

static ht_heads heads_at(const ht_tensor *tensor, const int64_t *index)
{
    int axis = tensor->rank - 3;
    return (ht_heads){.first = ht_matrix_at(tensor, index, axis + 1, axis + 2),
                      .stride = tensor->strides[axis] * ht_element_bytes(tensor->dtype),
                      .scales = ht_matrix_at(tensor, index, axis, HT_NO_AXIS).scales.rows};
}

static void place_operands(ht_attention_task *task, const attention_job *job,
                           const entry_plan *entry, int64_t head, int64_t part)
{
    const ht_attention_arguments *arguments = job->arguments;
    int axis = arguments->batch_rank;
    int64_t index[HT_MAX_RANK];
    memcpy(index, entry->index, sizeof index);
    index[axis] = head;
    task->q = heads_at(&arguments->q, index);
    task->out = heads_at(&arguments->out, index);
    if (arguments->mask.data)
        task->mask = heads_at(&arguments->mask, index);
    if (arguments->sinks.data && part == 0)
        task->sinks = heads_at(&arguments->sinks, index);
    if (arguments->lse.data)
        task->lse = heads_at(&arguments->lse, index);

    ht_attention_view view = entry->view;
    index[axis] = head / job->group;
    task->k = ht_matrix_at(&arguments->k, index, axis + 1, axis + 2);
    task->v = ht_matrix_at(&arguments->v, index, axis + 1, axis + 2);
    task->k.rows = task->v.rows = view.keys;
    task->first_seen = view.first_seen;
    task->last_seen = view.last_seen;
    task->key_begin = (entry->first_part + part) * entry->part_keys;
    task->key_end = ht_min(task->key_begin + entry->part_keys, view.keys);
}

/* Later queries come first, since under causality they take longest. */
static ht_attention_task make_task(const attention_job *job, const entry_plan *entry, int64_t cut,
                                   int64_t part)
{
    const ht_attention_settings *settings = &job->settings;
    enum {
        KEY_HEAD,
        HEADS,
        QUERIES,
        AXES
    };
    int64_t at[AXES];
    ht_unravel(at, cut, AXES,
               (int64_t[]){job->arguments->key_heads, job->head_cuts, job->query_cuts});
    int64_t in_group = at[HEADS] * settings->task_heads,
            head = at[KEY_HEAD] * job->group + in_group;
    int64_t piece = job->query_cuts - 1 - at[QUERIES], unit = HT_QUERY_ALIGNMENT;
    int64_t share = job->query_units / job->query_cuts, extra = job->query_units % job->query_cuts;
    int64_t row = head * settings->queries;

    ht_attention_task task = {
        .settings = settings,
        .unit = entry->unit,
        .may_skip = true,
        .heads = ht_min(job->group - in_group, settings->task_heads),
        .query = (piece * share + ht_min(piece, extra)) * unit,
        .encoding = ht_encoding_at(job->encoding, entry->number * job->rows + row, 0)};
    task.queries =
        at[QUERIES] == 0 ? settings->queries - task.query : (share + (piece < extra)) * unit;
    place_operands(&task, job, entry, head, part);
    if (entry->parts > 1) {
        row += (job->before[entry->number].joined_parts + part) * job->rows;
        task.part = (ht_attention_part){.sums = job->partials.sums + row * settings->value_depth,
                                        .tops = job->partials.tops + row,
                                        .totals = job->partials.totals + row,
                                        .skipped_tops = job->partials.skipped_tops + row};
    }
    return task;
}

/* The entry that has one of the batch's parts. */
static int64_t find_entry(const attention_job *job, int64_t part)
{
    if (!job->before)
        return part;
    int64_t low = 0, high = job->entries;
    while (high - low > 1) {
        int64_t middle = low + (high - low) / 2;
        *(job->before[middle].parts <= part ? &low : &high) = middle;
    }
    return low;
}

static void run_task(const attention_job *job, ht_attention_task *task, void *scratch)
{
    task->huge_values = &(ht_huge_values){0};
    ht_attention_report work = job->route->attend(task, scratch);
    if (job->arguments->options.report) {
        job->work->int16_products += work.int16_products;
        job->work->f32_products += work.f32_products;
    }
}

static void attend(const void *argument, int64_t number, void *scratch)
{
    const attention_job *job = argument;
    entry_plan entry = plan_entry(job, find_entry(job, number / job->cuts));
    number -= (job->before ? job->before[entry.number].parts : entry.number) * job->cuts;
    /* Tasks follow the keys as they lie in memory, where the heads may be interleaved. */
    const int64_t *strides = job->arguments->k.strides + job->arguments->batch_rank;
    bool heads_first = ht_abs(strides[0]) < ht_abs(strides[1]);
    ht_attention_task task =
        heads_first ? make_task(job, &entry, number % job->cuts, number / job->cuts)
                    : make_task(job, &entry, number / entry.parts, number % entry.parts);
    run_task(job, &task, scratch);
}

static void join(const void *argument, int64_t number, void *scratch)
{
    const attention_job *job = argument;
    entry_plan entry = plan_entry(job, number / job->cuts);
    if (entry.parts == 1)
        return;
    ht_attention_task first = make_task(job, &entry, number % job->cuts, 0);
    first.huge_values = &(ht_huge_values){0};
    while (!job->joiner->join(&first, entry.parts, job->rows))
        for (int64_t part = 0; part < entry.parts; part++) {
            ht_attention_task task = make_task(job, &entry, number % job->cuts, part);
            task.may_skip = false;
            run_task(job, &task, scratch);
        }
}

static ht_status plan_and_run(ht_call *call, attention_job *job, int64_t all_rows)
{
    const ht_attention_arguments *arguments = job->arguments;
    job->group = arguments->heads / arguments->key_heads;
    job->rows = arguments->heads * arguments->queries;
    job->entries = all_rows / job->rows;
    choose_route(job, call);
    key_count keys = count_parts(job);
    double scores = keys.all * (double)job->rows, reads = keys.all * (double)arguments->key_heads;
    double depth = (double)(arguments->depth + arguments->value_depth);
    double nanoseconds = (scores * 0.01 + reads * 0.1) * (depth + 16) + (double)all_rows * 30 +
                         (double)(job->entries * arguments->key_heads) * 250;
    int workers = ht_workers_for(call, INT64_MAX, nanoseconds);
    split_queries(job, keys, workers);

    int64_t tasks;
    if (__builtin_mul_overflow(job->cuts, job->total.parts, &tasks))
        return HT_FAIL(HT_BAD_VALUE, call->operation, "the number of scores overflows");
    HT_TRY(ht_reserve(call, (int)ht_min(workers, tasks), lay_out_partials(job, NULL),
                      job->route->scratch_bytes(&job->settings)));
    lay_out_partials(job, call->shared_scratch);
    if (job->before)
        count_parts(job);
    job->encoding = ht_start_encoding(&arguments->options.rounding, &arguments->out);
    /* A small scale times a weight can be subnormal where the value that it stands for is not. */
    if (!is_strict(arguments) && !arguments->k.scales.data && !arguments->v.scales.data)
        ht_flush_subnormals(call);
    ht_parallel(call, tasks, attend, job);
    if (job->before)
        ht_parallel(call, job->entries * job->cuts, join, job);
    return HT_OK;
}

static ht_status attention(ht_call *call, const ht_tensor *out, const ht_tensor *q,
                           const ht_tensor *k, const ht_tensor *v,
                           const ht_attention_options *options)
{
    ht_attention_arguments arguments;
    HT_TRY(ht_check_attention(call->operation, &arguments, out, q, k, v, options));
    tally work = {0};
    attention_job job = {.arguments = &arguments, .work = &work};
    int64_t rows = 1;
    for (int axis = 0; axis < out->rank - 1; axis++)
        rows *= out->shape[axis];
    if (rows > 0 && (arguments.value_depth > 0 || arguments.lse.data))
        HT_TRY(plan_and_run(call, &job, rows));
    if (arguments.options.report)
        *arguments.options.report = (ht_attention_report){work.int16_products, work.f32_products};
    return HT_OK;
}

ht_status ht_attention(ht_context *context, const ht_tensor *out, const ht_tensor *q,
                       const ht_tensor *k, const ht_tensor *v, const ht_attention_options *options)
{
    ht_call call;
    HT_TRY(ht_begin(&call, __func__, context));
    return ht_end(&call, attention(&call, out, q, k, v, options));
}
