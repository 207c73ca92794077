/* Runs attention's plan: turns a task's number into its share of the tensors, for a kernel. */
#include "attention/attention.h"
#include "formats/operand.h"

#include <stdatomic.h>

typedef struct {
    _Atomic uint64_t int16_products, f32_products;
} tally;

typedef struct {
    const ht_attention_plan *plan;
    ht_attention_counts *before;   /* [sequences], or NULL if they are alike */
    ht_attention_partial partials; /* for each split sequence, [splits][heads][queries] */
    ht_encoding encoding;
    tally *work;
} attention_job;

typedef struct {
    ht_sequence sequence;
    ht_sequence_plan plan;
    int64_t first_partial;
} placed_sequence;

/* Finds the sequence that has a task, or a task of the join, and counts `number` from its first. */
static void find_sequence(placed_sequence *found, const attention_job *job, bool of_join,
                          int64_t *number)
{
    const ht_attention_plan *plan = job->plan;
    int64_t low = 0, high = plan->arguments->sequences;
    if (job->before) {
        while (high - low > 1) {
            int64_t middle = low + (high - low) / 2;
            int64_t first = of_join ? job->before[middle].joins : job->before[middle].tasks;
            *(first <= *number ? &low : &high) = middle;
        }
        *number -= of_join ? job->before[low].joins : job->before[low].tasks;
        found->first_partial = job->before[low].partial_rows;
    } else {
        int64_t each = (of_join ? plan->total.joins : plan->total.tasks) / high;
        low = *number / each;
        *number %= each;
        found->first_partial = plan->total.partial_rows / high * low;
    }
    found->sequence = ht_sequence_at(plan->arguments, low);
    found->plan = ht_plan_sequence(plan, &found->sequence);
}

static void place_heads(ht_heads *heads, const ht_tensor *tensor, const int64_t *index)
{
    int axis = tensor->rank - 3;
    ht_place_matrix(&heads->first, tensor, index, axis + 1, axis + 2);
    heads->stride = tensor->strides[axis] * ht_element_bytes(tensor->dtype);
    if (tensor->scales.data)
        heads->scales = ht_matrix_at(tensor, index, axis, HT_NO_AXIS).scales.rows;
}

/* `cut` counts runs of `heads` query heads and cuts of their queries, through all the key heads.
 * Later queries come first, since under causality their keys are likeliest to be in the cache. */
static void make_task(ht_attention_task *task, const attention_job *job, placed_sequence *placed,
                      int64_t heads, int64_t cut, int64_t split)
{
    const ht_attention_arguments *arguments = job->plan->arguments;
    const ht_sequence_plan *own = &placed->plan;
    ht_sequence *sequence = &placed->sequence;
    int64_t group = job->plan->group, runs = ht_ceil_div(group, heads), run = cut / own->query_cuts;
    int64_t key_head = run / runs, in_group = run % runs * heads,
            head = key_head * group + in_group;
    int64_t query_cut = own->query_cuts - 1 - cut % own->query_cuts, row = head * sequence->queries;
    int64_t key = own->first_key + split * own->split_keys;
    *task = (ht_attention_task){.settings = &own->settings,
                                .heads = ht_min(group - in_group, heads),
                                .query = ht_first_query(own, query_cut),
                                .keys = {key, ht_min(key + own->split_keys, sequence->keys)},
                                .all_keys = sequence->keys,
                                .first_seen = sequence->first_seen,
                                .last_seen = sequence->last_seen,
                                .encoding =
                                    ht_encoding_at(job->encoding, sequence->first_row + row, 0)};
    task->queries = ht_first_query(own, query_cut + 1) - task->query;
    if (own->splits > 1) {
        row += placed->first_partial + split * arguments->heads * sequence->queries;
        task->partial =
            (ht_attention_partial){job->partials.sums + row * arguments->value_depth,
                                   job->partials.tops + row, job->partials.totals + row};
    }

    int axis = arguments->batch_rank;
    int64_t *index = sequence->index;
    index[axis] = key_head;
    ht_place_matrix(&task->k.dense, &arguments->k, index, axis + 1, axis + 2);
    ht_place_matrix(&task->v.dense, &arguments->v, index, axis + 1, axis + 2);
    index[axis] = head;
    place_heads(&task->q, &arguments->q, index);
    place_heads(&task->out, &arguments->out, index);
    if (arguments->mask.data)
        place_heads(&task->mask, &arguments->mask, index);
    if (arguments->sinks.data && split == 0)
        place_heads(&task->sinks, &arguments->sinks, index);
    if (arguments->lse.data)
        place_heads(&task->lse, &arguments->lse, index);
}

static void attend(const void *argument, int64_t number, void *scratch)
{
    const attention_job *job = argument;
    const ht_attention_arguments *arguments = job->plan->arguments;
    placed_sequence placed;
    find_sequence(&placed, job, false, &number);
    const ht_sequence_plan *own = &placed.plan;
    /* Tasks follow the keys as they lie in memory, where the heads may be interleaved. */
    const int64_t *strides = arguments->k.strides + arguments->batch_rank;
    bool heads_first = ht_abs(strides[0]) < ht_abs(strides[1]);
    int64_t cuts = arguments->key_heads * own->head_cuts * own->query_cuts;
    ht_attention_task task;
    make_task(&task, job, &placed, own->settings.task_heads,
              heads_first ? number % cuts : number / own->splits,
              heads_first ? number / cuts : number % own->splits);

    for (int64_t end = task.query + task.queries; task.query < end; task.query += task.queries) {
        task.queries = ht_min(end - task.query, own->settings.task_queries);
        task.huge_values = &(ht_huge_values){0};
        ht_attention_report work = own->route->attend(&task, scratch);
        if (arguments->options.report) {
            job->work->int16_products += work.int16_products;
            job->work->f32_products += work.f32_products;
        }
    }
}

static void join(const void *argument, int64_t number, void *scratch)
{
    (void)scratch;
    const attention_job *job = argument;
    placed_sequence placed;
    find_sequence(&placed, job, true, &number);
    ht_attention_task task;
    make_task(&task, job, &placed, placed.plan.join_heads, number, 0);
    task.huge_values = &(ht_huge_values){0};
    HT_KERNELS(ht_attention_join_kernels, job->plan->call)
        ->join(&task, placed.plan.splits, job->plan->arguments->heads * placed.sequence.queries);
}

static size_t lay_out(attention_job *job, void *scratch)
{
    const ht_attention_arguments *arguments = job->plan->arguments;
    ht_arena arena = {.base = scratch};
    int64_t rows = job->plan->total.partial_rows;
    if (!arguments->are_alike)
        job->before = ht_take(&arena, arguments->sequences, sizeof *job->before);
    job->partials.tops = ht_take(&arena, rows, sizeof(float));
    job->partials.totals = ht_take(&arena, rows, sizeof(float));
    job->partials.sums = ht_take(&arena, rows, (size_t)arguments->value_depth * sizeof(float));
    return arena.used;
}

static void list_sequences(ht_attention_counts *before, const ht_attention_plan *plan)
{
    ht_attention_counts sum = {0};
    for (int64_t number = 0; number < plan->arguments->sequences; number++) {
        ht_sequence sequence = ht_sequence_at(plan->arguments, number);
        ht_sequence_plan own = ht_plan_sequence(plan, &sequence);
        ht_attention_counts counts = ht_count_tasks(plan, &own);
        before[number] = sum;
        sum = (ht_attention_counts){sum.tasks + counts.tasks, sum.joins + counts.joins,
                                    sum.partial_rows + counts.partial_rows};
    }
}

ht_status ht_run_attention(ht_call *call, const ht_attention_plan *plan)
{
    const ht_attention_arguments *arguments = plan->arguments;
    tally work = {0};
    attention_job job = {.plan = plan, .work = &work};
    if (plan->total.tasks == INT64_MAX)
        return HT_FAIL(HT_BAD_VALUE, call->operation, "the number of scores overflows");
    HT_TRY(ht_reserve(call, (int)ht_min(plan->workers, plan->total.tasks), lay_out(&job, NULL),
                      plan->worker_bytes));
    lay_out(&job, call->shared_scratch);
    if (job.before)
        list_sequences(job.before, plan);
    job.encoding = ht_start_encoding(&arguments->options.rounding, &arguments->out);
    /* A small scale times a weight can be subnormal where the value that it stands for is not. */
    if (!ht_is_strict_attention(arguments) && !arguments->k.scales.data &&
        !arguments->v.scales.data)
        ht_flush_subnormals(call);
    ht_parallel(call, plan->total.tasks, attend, &job);
    ht_parallel(call, plan->total.joins, join, &job);
    if (arguments->options.report)
        *arguments->options.report = (ht_attention_report){work.int16_products, work.f32_products};
    return HT_OK;
}
