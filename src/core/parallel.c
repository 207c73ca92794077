/* Shares a call's tasks among its workers. */
#include "core/parallel.h"

#include "core/call.h"
#include "core/context.h"

enum {
    DESCRIPTION_BYTES = 1280
};

typedef struct {
    ht_task *run;
    const void *job;
    ht_task_range *ranges;
    char *scratch;
    size_t scratch_bytes;
    int workers;
    ht_float_mode mode;
} parallel_job;

/* A job's description lies in the frames above ht_parallel's. Each of its lines takes about 100 ns
 * to move between cores, but all can move at once. */
static void prefetch_description(const parallel_job *parallel)
{
    for (int64_t at = HT_CACHE_LINE; at < DESCRIPTION_BYTES; at += HT_CACHE_LINE)
        ht_prefetch(parallel, at);
}

static void prefetch_to_write(const void *base, int64_t distance)
{
#ifdef __x86_64__ /* all of which accept the instruction, though compilers do not assume so */
    __asm__ volatile("prefetchw (%0, %1)" : : "r"(base), "r"(distance));
#else
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)distance), 1);
#endif
}

/* The next call will write the same lines, and those that the workers' prefetchers ran on to. */
static void reclaim_description(const parallel_job *parallel)
{
    for (int64_t at = 0; at < DESCRIPTION_BYTES + HT_PREFETCHER_REACH; at += HT_CACHE_LINE)
        prefetch_to_write(parallel, at);
    for (int i = 0; i < parallel->workers; i++)
        prefetch_to_write(&parallel->ranges[i], 0);
}

static void work(void *argument, size_t worker)
{
    if (worker > 0)
        prefetch_description(argument);
    parallel_job parallel = *(const parallel_job *)argument;
    void *scratch = parallel.scratch + worker * parallel.scratch_bytes;
    ht_float_mode own_mode = ht_swap_float_mode(parallel.mode);
    ht_task_range *own = &parallel.ranges[worker], *range = own;
    do {
        ht_task_range *following =
            &parallel.ranges[(range - parallel.ranges + 1) % parallel.workers];
        bool more = range == own || range->next < range->end;
        for (int64_t task; more && (task = range->next++) < range->end;) {
            more = task + 1 < range->end;
            if (!more && worker > 0)
                __builtin_prefetch(following);
            parallel.run(parallel.job, task, scratch);
        }
        range = following;
    } while (range != own);
    ht_swap_float_mode(own_mode);
}

void ht_parallel(const ht_call *call, int64_t tasks, ht_task *run, const void *job)
{
    int workers = (int)ht_min(call->workers, tasks);
    if (workers <= 1) {
        for (int64_t task = 0; task < tasks; task++)
            run(job, task, call->worker_scratch);
        return;
    }

    int64_t share = tasks / workers, extra = tasks % workers;
    for (int i = 0; i < workers; i++) {
        atomic_init(&call->ranges[i].next, i * share + ht_min(i, extra));
        call->ranges[i].end = (i + 1) * share + ht_min(i + 1, extra);
    }
    struct {
        char gap[HT_PREFETCHER_REACH]; /* from the frames that the caller's own tasks will write */
        alignas(HT_CACHE_LINE) parallel_job parallel;
    } frame;
    frame.parallel = (parallel_job){
        run, job, call->ranges, call->worker_scratch, call->worker_bytes, workers, call->mode};
    const ht_executor *executor = &call->context->executor;
    if (executor->parallel_for)
        executor->parallel_for(executor->user, (size_t)workers, work, &frame.parallel);
    else
        ht_pool_run(&call->context->pool, workers, work, &frame.parallel);
    reclaim_description(&frame.parallel);
}
