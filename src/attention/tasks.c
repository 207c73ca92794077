/* Runs attention's plan: turns a task's number into its share of the tensors, for a kernel. */
#include "attention/attention.h"
#include "formats/operand.h"

#include <stdatomic.h>
#include <string.h>

typedef struct {
    _Atomic uint64_t int16_products, f32_products, bf16_products;
} tally;

typedef struct {
    ht_attention_plan plan;        /* a copy, as workers prefetch what lies here */
    ht_attention_counts *before;   /* [sequences], or NULL if they are alike */
    ht_attention_partial partials; /* for each split sequence, [splits][heads][queries] */
    atomic_uchar *arrivals;        /* [tasks], if any keys are split: see join_splits */
    ht_encoding encoding;
    tally *work;
} attention_job;

typedef struct {
    ht_attended sequence;
    ht_sequence_plan plan;
    ht_attention_counts before;
} placed_sequence;

static void find_sequence(placed_sequence *found, const attention_job *job, int64_t task)
{
    const ht_attention_plan *plan = &job->plan;
    int64_t low = 0, high = plan->arguments->batch.sequences;
    if (job->before) {
        while (high - low > 1) {
            int64_t middle = low + (high - low) / 2;
            *(job->before[middle].tasks <= task ? &low : &high) = middle;
        }
        found->before = job->before[low];
    } else {
        int64_t each = plan->total.tasks / high;
        low = task / each;
        found->before = (ht_attention_counts){low * each, low * (plan->total.partial_rows / high)};
    }
    ht_place_attended(&found->sequence, plan->arguments, low);
    found->plan = ht_plan_sequence(plan, &found->sequence);
}

static void place_tensors(ht_attention_task *task, const attention_job *job, ht_sequence *tokens,
                          int64_t head, int64_t split)
{
    const ht_attention_arguments *arguments = job->plan.arguments;
    int axis = arguments->batch.rank;
    tokens->key_index[axis] = head / job->plan.group;
    ht_place_cache(&task->k, &arguments->k, &arguments->batch, tokens);
    ht_place_cache(&task->v, &arguments->v, &arguments->batch, tokens);

    int64_t *index = tokens->query_index;
    index[axis] = head;
    task->encoding = ht_encoding_at(job->encoding, ht_row_number(&arguments->out, index), 0);
    ht_place_stack(&task->q, &arguments->q, index, axis);
    ht_place_stack(&task->out, &arguments->out, index, axis);
    if (arguments->sinks.data && split == 0)
        ht_place_stack(&task->sinks, &arguments->sinks, index, axis);
    if (arguments->lse.data)
        ht_place_stack(&task->lse, &arguments->lse, index, axis);
    if (arguments->mask.data) {
        index[axis + 2] = tokens->key_index[axis + 1];
        ht_place_stack(&task->mask, &arguments->mask, index, axis);
        index[axis + 2] = 0;
    }
}

/* The key heads of a `cut`, which counts the cuts of queries, within those of heads, within those
 * of key heads. */
static ht_range key_heads_of(const attention_job *job, const ht_sequence_plan *own, int64_t cut)
{
    int64_t together = own->settings.task_key_heads;
    return ht_range_from(cut / (own->query_cuts * own->head_cuts) * together, together,
                         job->plan.arguments->key_heads);
}

static void make_task(ht_attention_task *task, const attention_job *job, placed_sequence *placed,
                      int64_t key_head, int64_t cut, int64_t split)
{
    const ht_attention_arguments *arguments = job->plan.arguments;
    const ht_sequence_plan *own = &placed->plan;
    ht_attended *sequence = &placed->sequence;
    int64_t group = job->plan.group, heads = own->settings.task_heads;
    int64_t in_group = cut / own->query_cuts % own->head_cuts * heads,
            head = key_head * group + in_group;
    int64_t query_cut = cut % own->query_cuts, row = head * sequence->tokens.queries;
    int64_t key = own->first_key + split * own->split_keys;
    *task = (ht_attention_task){.settings = &own->settings,
                                .heads = ht_min(group - in_group, heads),
                                .query = ht_first_query(own, query_cut),
                                .keys = ht_range_from(key, own->split_keys, sequence->tokens.keys),
                                .all_keys = sequence->tokens.keys,
                                .first_seen = sequence->first_seen,
                                .last_seen = sequence->last_seen};
    task->queries = ht_first_query(own, query_cut + 1) - task->query;
    if (own->splits > 1) {
        row += placed->before.partial_rows + split * arguments->heads * sequence->tokens.queries;
        task->partial =
            (ht_attention_partial){job->partials.sums + row * arguments->value_depth,
                                   job->partials.tops + row, job->partials.totals + row};
    }
    place_tensors(task, job, &sequence->tokens, head, split);
}

/* Splits are joined in a fixed tree, so the order in which they finish changes no bit. Whichever
 * task is the last of a few neighbours to arrive joins them, into the first, and goes up a level.
 * No task waits, and no thread is woken again. */
static void join_splits(const attention_job *job, placed_sequence *placed, int64_t cut,
                        int64_t split)
{
    int64_t splits = placed->plan.splits,
            rows = job->plan.arguments->heads * placed->sequence.tokens.queries;
    for (int64_t step = 1; step < splits; step *= HT_JOINED_SPLITS) {
        split -= split % (step * HT_JOINED_SPLITS);
        int64_t count = ht_min(ht_ceil_div(splits - split, step), HT_JOINED_SPLITS);
        if (count == 1)
            continue;
        /* They meet at the second one's counter, which no other level uses. */
        if (++job->arrivals[placed->before.tasks + cut * splits + split + step] < count)
            return;
        for (ht_range heads = key_heads_of(job, &placed->plan, cut); heads.first < heads.end;
             heads.first++) {
            ht_attention_task first;
            make_task(&first, job, placed, heads.first, cut, split);
            first.huge_values = &(ht_huge_values){0};
            HT_KERNELS(ht_attention_join_kernels, job->plan.call)
                ->join(&first, count, step * rows, step * HT_JOINED_SPLITS >= splits);
        }
    }
}

/* They follow the kernels' part of a worker's scratch. */
static size_t offset_of_tasks(const ht_attention_plan *plan)
{
    return (size_t)ht_round_up((int64_t)plan->worker_bytes, HT_CACHE_LINE);
}

static void attend(const void *argument, int64_t number, void *scratch)
{
    const attention_job *job = argument;
    const ht_attention_arguments *arguments = job->plan.arguments;
    placed_sequence placed;
    find_sequence(&placed, job, number);
    number -= placed.before.tasks;
    const ht_sequence_plan *own = &placed.plan;
    int64_t cut = number / own->splits, split = number % own->splits;
    ht_range heads = key_heads_of(job, own, cut);
    int64_t count = ht_length(heads);
    ht_attention_task *tasks = (ht_attention_task *)((char *)scratch + offset_of_tasks(&job->plan));
    for (int64_t i = 0; i < count; i++)
        make_task(&tasks[i], job, &placed, heads.first + i, cut, split);

    ht_range all = {tasks->query, tasks->query + tasks->queries};
    for (int64_t query = all.first; query < all.end; query += tasks->queries) {
        ht_huge_values huge_values[HT_MOST_TASK_KEY_HEADS] = {0};
        for (int64_t i = 0; i < count; i++) {
            tasks[i].query = query;
            tasks[i].queries = ht_min(all.end - query, own->settings.task_queries);
            tasks[i].huge_values = &huge_values[i];
        }
        ht_attention_report work = own->route->attend(tasks, count, scratch);
        if (arguments->options.report) {
            job->work->int16_products += work.int16_products;
            job->work->f32_products += work.f32_products;
            job->work->bf16_products += work.bf16_products;
        }
    }
    join_splits(job, &placed, cut, split);
}

static size_t lay_out(attention_job *job, void *scratch)
{
    const ht_attention_arguments *arguments = job->plan.arguments;
    ht_arena arena = {.base = scratch};
    int64_t rows = job->plan.total.partial_rows;
    if (!arguments->are_alike)
        job->before = ht_take(&arena, arguments->batch.sequences, sizeof *job->before);
    job->arrivals = ht_take(&arena, rows > 0 ? job->plan.total.tasks : 0, sizeof *job->arrivals);
    job->partials.tops = ht_take(&arena, rows, sizeof(float));
    job->partials.totals = ht_take(&arena, rows, sizeof(float));
    job->partials.sums = ht_take(&arena, rows, (size_t)arguments->value_depth * sizeof(float));
    return arena.used;
}

static void list_sequences(ht_attention_counts *before, const ht_attention_plan *plan)
{
    ht_attention_counts sum = {0};
    for (int64_t number = 0; number < plan->arguments->batch.sequences; number++) {
        ht_attended sequence;
        ht_place_attended(&sequence, plan->arguments, number);
        ht_sequence_plan own = ht_plan_sequence(plan, &sequence);
        ht_attention_counts counts = ht_count_tasks(plan, &own);
        before[number] = sum;
        sum.tasks += counts.tasks;
        sum.partial_rows += counts.partial_rows;
    }
}

ht_status ht_run_attention(ht_call *call, const ht_attention_plan *plan)
{
    const ht_attention_arguments *arguments = plan->arguments;
    tally work = {0};
    attention_job job = {.plan = *plan, .work = &work};
    if (plan->total.tasks == INT64_MAX)
        return HT_FAIL(HT_BAD_VALUE, call->operation, "the number of scores overflows");
    HT_TRY(ht_reserve(call, (int)ht_min(plan->workers, plan->total.tasks), lay_out(&job, NULL),
                      offset_of_tasks(plan) +
                          (size_t)plan->task_key_heads * sizeof(ht_attention_task)));
    lay_out(&job, call->shared_scratch);
    if (job.before)
        list_sequences(job.before, plan);
    if (plan->total.partial_rows > 0)
        memset(job.arrivals, 0, (size_t)plan->total.tasks * sizeof *job.arrivals);
    job.encoding = ht_start_encoding(&arguments->options.rounding, &arguments->out);
    /* A small scale times a weight can be subnormal where the value that it stands for is not. */
    if (!ht_is_strict_attention(arguments) && !arguments->k.scales.data &&
        !arguments->v.scales.data)
        ht_flush_subnormals(call);
    ht_parallel(call, plan->total.tasks, attend, &job);
    if (arguments->options.report)
        *arguments->options.report =
            (ht_attention_report){work.int16_products, work.f32_products, work.bf16_products};
    return HT_OK;
}
