/* ht_attention: chooses a route, and cuts the work into tasks by entry, heads, queries and keys.
 * How queries are cut changes no bit, so it may follow the thread count; nothing else does. */
#include "kernels/attention.h"
#include "core/call.h"
#include "core/view.h"
#include "ops/attention_arguments.h"
#include "ops/operand.h"

#include <math.h>
#include <stdatomic.h>

enum {
    /* Packing a key for int16 costs what so many queries save on it, packing a query what so many
     * keys save, and a task's start what so many scores save. */
    KEY_COST = 20,
    QUERY_COST = 18,
    START_COST = 1200,
    /* With fewer, flat attention can cancel in all channels, and leave a floor below the noise. */
    INT16_FEWEST_CHANNELS = 32,
    /* With fewer, a channel's results are too often all near zero for the guard. */
    INT16_FEWEST_QUERIES = 8,
    /* Heads up to this long share their packed keys. Longer ones are balanced each on its own. */
    SHARING_QUERIES = 384,
    /* A task's queries and sums should stay in the second-level cache. */
    TASK_BYTES = 640 * 1024,
    /* With so few queries, on a key head or in all, only splitting the keys gives enough tasks. */
    SPLIT_GROUP_QUERIES = 64,
    SPLIT_ENTRY_QUERIES = 768,
};

typedef struct {
    _Atomic uint64_t int16_products, f32_products;
} tally;

typedef struct {
    const ht_attention_arguments *arguments;
    const ht_attention_route *route;
    const ht_attention_join_kernels *joiner;
    ht_attention_settings settings;
    int64_t entries, group; /* in the batch; query heads on each key head */
    int64_t cuts, head_cuts, query_cuts, query_units;
    int64_t part_keys, parts;
    int64_t rows;               /* all queries of all heads and entries */
    ht_attention_part partials; /* [parts][rows] */
    ht_encoding encoding;
    tally *work;
} attention_job;

static bool is_strict(const ht_attention_arguments *arguments)
{
    ht_math math = arguments->options.math;
    return math == HT_MATH_STRICT || (math == HT_MATH_DEFAULT && arguments->out.dtype == HT_F32);
}

/* The u of the accuracy promise, or 0 where the int16 route is not allowed or would not pay. */
static float int16_unit(const attention_job *job)
{
    const ht_attention_arguments *arguments = job->arguments;
    ht_dtype dtype = arguments->out.dtype;
    double rows = (double)(job->group * arguments->queries), keys = (double)arguments->keys;
    bool pays = arguments->queries >= INT16_FEWEST_QUERIES &&
                rows * keys >= keys * KEY_COST + rows * QUERY_COST + START_COST &&
                arguments->depth > 0 && arguments->value_depth >= INT16_FEWEST_CHANNELS;
    if (!pays || is_strict(arguments))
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
    job->settings = (ht_attention_settings){
        .queries = arguments->queries,
        .depth = arguments->depth,
        .value_depth = arguments->value_depth,
        .scale = isnan(scale) ? (float)(1 / sqrt((double)ht_max(arguments->depth, 1))) : scale,
        .softcap = arguments->options.softcap,
        .strict = is_strict(arguments),
        .unit = tiles->has_int16 && !few ? int16_unit(job) : 0};
}

/* The guard is content more often with larger juries, and threads with smaller. Short heads share
 * one, and so fill their tiles. */
static void size_juries(attention_job *job)
{
    ht_attention_settings *settings = &job->settings;
    int64_t rows = (job->rows >= 16 * HT_QUERY_ALIGNMENT ? 2 : 1) * HT_QUERY_ALIGNMENT;
    settings->jury_queries = settings->unit > 0 ? rows : HT_QUERY_ALIGNMENT;
    int64_t most_heads = ht_max(rows / settings->queries, 1);
    settings->jury_heads = ht_ceil_div(job->group, ht_ceil_div(job->group, most_heads));
    settings->balanced_heads =
        settings->unit > 0 && settings->queries > SHARING_QUERIES ? 1 : job->group;
}

/* Parts lie at fixed key positions, so that other entries of the batch change no bit. */
static int64_t first_part(const attention_job *job, ht_attention_view view)
{
    return ht_clamp(view.first_seen, 0, view.keys) / job->part_keys;
}

/* Returns about how many scores there are. */
static double split_keys(attention_job *job)
{
    const ht_attention_arguments *arguments = job->arguments;
    int64_t queries = arguments->queries;
    job->part_keys = ht_max(arguments->keys, 1);
    if (job->group * queries <= SPLIT_GROUP_QUERIES && job->settings.unit == 0)
        job->part_keys = HT_KEY_ALIGNMENT;
    else if (arguments->heads * queries <= SPLIT_ENTRY_QUERIES)
        job->part_keys = 2 * HT_KEY_ALIGNMENT;

    double scores = 0;
    job->parts = 1;
    for (int64_t entry = 0; entry < job->entries; entry++) {
        int64_t index[HT_MAX_RANK];
        ht_unravel(index, entry, arguments->batch_rank, arguments->out.shape);
        ht_attention_view view = ht_attention_view_of(arguments, index);
        int64_t first = ht_max(view.first_seen, 0),
                end = ht_clamp(view.last_seen + queries, 0, view.keys);
        job->parts = ht_max(job->parts, ht_ceil_div(end, job->part_keys) - first_part(job, view));
        scores += (double)ht_max(end - first, 1) * (double)(arguments->heads * queries);
    }
    return scores;
}

/* Each task prepares its keys anew, so tasks are as large as the cache and the workers allow. */
static void split_queries(attention_job *job, int workers)
{
    const ht_attention_arguments *arguments = job->arguments;
    ht_attention_settings *settings = &job->settings;
    int64_t queries = settings->queries, unit = settings->jury_queries;
    int64_t row_bytes =
        (settings->unit > 0 ? 2 : 4) * settings->depth + 4 * settings->value_depth + 64;
    int64_t most_rows = ht_max(TASK_BYTES / row_bytes, unit);

    int64_t whole = job->entries * arguments->key_heads * job->parts;
    const ht_attention_options *options = &arguments->options;
    bool alike = !options->kv_lengths && (whole >= workers || !options->causal);
    int64_t cuts =
        alike && whole % workers == 0 ? 1 : ht_ceil_div((alike ? 2 : 4) * (int64_t)workers, whole);
    most_rows = ht_clamp(job->group * queries / cuts, unit / 2, most_rows);

    int64_t juries = ht_ceil_div(settings->balanced_heads, settings->jury_heads);
    int64_t most_juries = ht_max(most_rows / (settings->jury_heads * queries), 1);
    settings->task_heads =
        ht_ceil_div(juries, ht_ceil_div(juries, most_juries)) * settings->jury_heads;
    job->head_cuts = ht_ceil_div(job->group, settings->task_heads);
    job->query_units = ht_max(queries / unit, 1);
    job->query_cuts = ht_min(ht_ceil_div(queries, most_rows), job->query_units);
    settings->task_queries =
        ht_min(ht_ceil_div(job->query_units, job->query_cuts) * unit + queries % unit, queries);
}

static size_t lay_out_partials(attention_job *job, void *scratch)
{
    ht_arena arena = {.base = scratch};
    if (job->parts > 1) {
        size_t row_bytes = (size_t)job->rows * sizeof(float);
        job->partials.tops = ht_take(&arena, job->parts, row_bytes);
        job->partials.totals = ht_take(&arena, job->parts, row_bytes);
        job->partials.sums =
            ht_take(&arena, job->parts * ht_max(job->settings.value_depth, 1), row_bytes);
        if (job->settings.unit > 0)
            job->partials.deviations =
                ht_take(&arena, job->parts * job->settings.value_depth, row_bytes);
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

static void place_operands(ht_attention_task *task, const attention_job *job, int64_t entry,
                           int64_t head, int64_t part)
{
    const ht_attention_arguments *arguments = job->arguments;
    int axis = arguments->batch_rank;
    int64_t index[HT_MAX_RANK] = {0};
    ht_unravel(index, entry, axis, arguments->out.shape);
    index[axis] = head;
    task->q = heads_at(&arguments->q, index);
    task->out = heads_at(&arguments->out, index);
    if (arguments->mask.data)
        task->mask = heads_at(&arguments->mask, index);
    if (arguments->sinks.data && part == 0)
        task->sinks = heads_at(&arguments->sinks, index);
    if (arguments->lse.data)
        task->lse = heads_at(&arguments->lse, index);

    if (job->settings.unit > 0) {
        index[axis] = head - head % job->settings.balanced_heads;
        task->sampled_q = heads_at(&arguments->q, index);
        if (arguments->mask.data)
            task->sampled_mask = heads_at(&arguments->mask, index);
    }

    ht_attention_view view = ht_attention_view_of(arguments, index);
    index[axis] = head / job->group;
    task->k = ht_matrix_at(&arguments->k, index, axis + 1, axis + 2);
    task->v = ht_matrix_at(&arguments->v, index, axis + 1, axis + 2);
    task->k.rows = task->v.rows = view.keys;
    task->first_seen = view.first_seen;
    task->last_seen = view.last_seen;
    task->key_begin = (first_part(job, view) + part) * job->part_keys;
    task->key_end = ht_min(task->key_begin + job->part_keys, view.keys);
}

/* Later queries come first, since under causality they take longest. */
static ht_attention_task make_task(const attention_job *job, int64_t cut, int64_t part)
{
    const ht_attention_arguments *arguments = job->arguments;
    const ht_attention_settings *settings = &job->settings;
    enum {
        ENTRY,
        KEY_HEAD,
        HEADS,
        QUERIES,
        AXES
    };
    int64_t at[AXES];
    ht_unravel(at, cut, AXES,
               (int64_t[]){job->entries, arguments->key_heads, job->head_cuts, job->query_cuts});
    int64_t in_group = at[HEADS] * settings->task_heads,
            head = at[KEY_HEAD] * job->group + in_group;
    int64_t piece = job->query_cuts - 1 - at[QUERIES], unit = settings->jury_queries;
    int64_t share = job->query_units / job->query_cuts, extra = job->query_units % job->query_cuts;
    int64_t row = (at[ENTRY] * arguments->heads + head) * settings->queries;

    ht_attention_task task = {.settings = settings,
                              .heads = ht_min(job->group - in_group, settings->task_heads),
                              .query = (piece * share + ht_min(piece, extra)) * unit,
                              .encoding = ht_encoding_at(job->encoding, row, 0)};
    task.queries =
        at[QUERIES] == 0 ? settings->queries - task.query : (share + (piece < extra)) * unit;
    place_operands(&task, job, at[ENTRY], head, part);
    if (job->parts > 1) {
        row += part * job->rows;
        task.part = (ht_attention_part){.sums = job->partials.sums + row * settings->value_depth,
                                        .tops = job->partials.tops + row,
                                        .totals = job->partials.totals + row};
        if (job->partials.deviations)
            task.part.deviations = job->partials.deviations + row * settings->value_depth;
    }
    return task;
}

static void run_task(const attention_job *job, const ht_attention_task *task, void *scratch)
{
    ht_attention_report work = job->route->attend(task, scratch);
    if (job->arguments->options.report) {
        job->work->int16_products += work.int16_products;
        job->work->f32_products += work.f32_products;
    }
}

static void attend(const void *argument, int64_t number, void *scratch)
{
    const attention_job *job = argument;
    /* Tasks follow the keys as they lie in memory, where the heads may be interleaved. */
    const int64_t *strides = job->arguments->k.strides + job->arguments->batch_rank;
    bool heads_first = ht_abs(strides[0]) < ht_abs(strides[1]);
    ht_attention_task task = heads_first ? make_task(job, number % job->cuts, number / job->cuts)
                                         : make_task(job, number / job->parts, number % job->parts);
    run_task(job, &task, scratch);
}

static void join(const void *argument, int64_t cut, void *scratch)
{
    const attention_job *job = argument;
    ht_attention_task task = make_task(job, cut, 0);
    if (job->joiner->join(&task, job->parts, job->rows))
        return;
    ht_attention_settings in_f32 = job->settings;
    in_f32.unit = 0;
    task.settings = &in_f32;
    task.key_end = task.k.rows;
    task.part = (ht_attention_part){0};
    run_task(job, &task, scratch);
}

/* The guard judges a join's queries together, so then their cut cannot follow the thread count. */
static attention_job plan_join(attention_job job)
{
    if (job.settings.unit > 0) {
        job.settings.task_heads = job.settings.jury_heads = 1;
        job.head_cuts = job.group;
        job.query_cuts = job.query_units;
        job.cuts = job.entries * job.arguments->heads * job.query_cuts;
    }
    return job;
}

static ht_status plan_and_run(ht_call *call, attention_job *job)
{
    const ht_attention_arguments *arguments = job->arguments;
    job->group = arguments->heads / arguments->key_heads;
    job->entries = job->rows / (arguments->heads * arguments->queries);
    choose_route(job, call);
    size_juries(job);
    double scores = split_keys(job), depth = (double)(arguments->depth + arguments->value_depth);
    double reads = scores / (double)(job->group * arguments->queries);
    double nanoseconds = (scores * 0.01 + reads * 0.1) * (depth + 16) + (double)job->rows * 30 +
                         (double)(job->entries * arguments->key_heads) * 250;
    int workers = ht_workers_for(call, INT64_MAX, nanoseconds);
    split_queries(job, workers);

    job->cuts = job->entries * arguments->key_heads * job->head_cuts * job->query_cuts;
    int64_t tasks;
    if (__builtin_mul_overflow(job->cuts, job->parts, &tasks))
        return HT_FAIL(HT_BAD_VALUE, call->operation, "the number of scores overflows");
    HT_TRY(ht_reserve(call, (int)ht_min(workers, tasks), lay_out_partials(job, NULL),
                      job->route->scratch_bytes(&job->settings)));
    lay_out_partials(job, call->shared_scratch);
    job->encoding = ht_start_encoding(&arguments->options.rounding, &arguments->out);
    /* A small scale times a weight can be subnormal where the value that it stands for is not. */
    if (!is_strict(arguments) && !arguments->k.scales.data && !arguments->v.scales.data)
        ht_flush_subnormals(call);
    ht_parallel(call, tasks, attend, job);
    if (job->parts > 1) {
        attention_job joining = plan_join(*job);
        ht_parallel(call, joining.cuts, join, &joining);
    }
    return HT_OK;
}

static ht_status attention(ht_call *call, const ht_tensor *out, const ht_tensor *q,
                           const ht_tensor *k, const ht_tensor *v,
                           const ht_attention_options *options)
{
    ht_attention_arguments arguments;
    HT_TRY(ht_check_attention(call->operation, &arguments, out, q, k, v, options));
    tally work = {0};
    attention_job job = {.arguments = &arguments, .rows = 1, .work = &work};
    for (int axis = 0; axis < out->rank - 1; axis++)
        job.rows *= out->shape[axis];
    if (job.rows > 0 && (arguments.value_depth > 0 || arguments.lse.data))
        HT_TRY(plan_and_run(call, &job));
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
