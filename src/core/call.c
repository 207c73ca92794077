#include "core/call.h"

#include "common.h"
#include "core/context.h"

#include <errno.h>
#include <stdalign.h>

/* Handing work to a spinning thread and hearing back takes about a microsecond, and with an
 * executor such as OpenMP's more than two. */
enum {
    NANOSECONDS_PER_WORKER = 1500,
    NANOSECONDS_PER_EXECUTED_WORKER = 4000
};

/* In bytes. What one worker writes stays apart from what another reads, whose prefetcher would run
 * on and take the lines. */
enum {
    LEAST_SCRATCH_GAP = 1 << 12,
    MOST_SCRATCH_GAP = 1 << 17, /* it runs further the more there is to stream through */
    PREFETCHER_REACH = 768,
    DESCRIPTION_BYTES = 1280
};

typedef struct ht_task_range {
    alignas(HT_CACHE_LINE) _Atomic int64_t next;
    int64_t end;
    char gap[PREFETCHER_REACH];
} ht_task_range;

ht_status ht_begin(ht_call *call, const char *operation, ht_context *context)
{
    HT_TRY(ht_resolve_context(operation, &context));
    *call = (ht_call){.operation = operation,
                      .target = context->target,
                      .threads = context->threads,
                      .workers = 1,
                      .context = context,
                      .mode = HT_IEEE_MODE,
                      .caller_mode = ht_swap_float_mode(HT_IEEE_MODE)};
    return HT_OK;
}

ht_status ht_end(ht_call *call, ht_status status)
{
    if (call->workspace)
        ht_return_workspace(call->context, call->workspace);
    if (call->has_pool)
        ht_pool_unclaim(&call->context->pool);
    ht_swap_float_mode(call->caller_mode);
    return status;
}

void ht_flush_subnormals(ht_call *call)
{
    call->mode = HT_FLUSHING_MODE;
    ht_swap_float_mode(call->mode);
}

int ht_workers_for(const ht_call *call, int64_t tasks, double nanoseconds)
{
    int64_t most = ht_min(call->threads, tasks);
    double worthwhile =
        nanoseconds * (call->context->executor.parallel_for ? 1.0 / NANOSECONDS_PER_EXECUTED_WORKER
                                                            : 1.0 / NANOSECONDS_PER_WORKER);
    return (int)ht_max(worthwhile < (double)most ? (int64_t)worthwhile : most, 1);
}

static ht_status reserve_workers(ht_call *call, int workers)
{
    ht_context *context = call->context;
    if (workers > 1 && !context->executor.parallel_for) {
        call->has_pool = ht_pool_claim(&context->pool);
        if (!call->has_pool)
            return HT_OK;
        int error = ht_pool_grow(&context->pool, workers, &context->allocator);
        if (error)
            return HT_FAIL(HT_NO_RESOURCES, call->operation, "could not start %d threads: %s",
                           workers, error == ENOMEM ? "no memory" : "the system refused one");
    }
    call->workers = workers;
    return HT_OK;
}

static size_t lay_out_scratch(ht_call *call, char *base, size_t shared_bytes)
{
    ht_arena arena = {.base = base};
    call->ranges = ht_take(&arena, call->workers > 1 ? call->workers : 0, sizeof(ht_task_range));
    call->shared_scratch = ht_take(&arena, 1, shared_bytes);
    call->worker_scratch = ht_take(&arena, call->workers, call->worker_bytes);
    return arena.used;
}

ht_status ht_reserve(ht_call *call, int workers, size_t shared_bytes, size_t bytes_per_worker)
{
    if (workers == 1 && shared_bytes == 0 && bytes_per_worker == 0)
        return HT_OK;
    HT_TRY(reserve_workers(call, workers));
    ht_arena one_worker = {0};
    ht_take(&one_worker, 1, bytes_per_worker);
    size_t gap = bytes_per_worker < LEAST_SCRATCH_GAP ? LEAST_SCRATCH_GAP : MOST_SCRATCH_GAP;
    ht_take(&one_worker, call->workers > 1, gap);
    call->worker_bytes = one_worker.used;

    size_t bytes = lay_out_scratch(call, NULL, shared_bytes);
    if (bytes <= SIZE_MAX / 4)
        call->workspace = ht_borrow_workspace(call->context, bytes);
    if (!call->workspace)
        return HT_FAIL(HT_NO_RESOURCES, call->operation, "no memory for %zu bytes of scratch",
                       bytes);
    lay_out_scratch(call, (char *)call->workspace + HT_CACHE_LINE, shared_bytes);
    return HT_OK;
}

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
static void fetch_description(const parallel_job *parallel)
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
    for (int64_t at = 0; at < DESCRIPTION_BYTES + PREFETCHER_REACH; at += HT_CACHE_LINE)
        prefetch_to_write(parallel, at);
    for (int i = 0; i < parallel->workers; i++)
        prefetch_to_write(&parallel->ranges[i], 0);
}

static void work(void *argument, size_t worker)
{
    if (worker > 0)
        fetch_description(argument);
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
        char gap[PREFETCHER_REACH]; /* from the frames that the caller's own tasks will write */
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

ht_allocator ht_call_allocator(const ht_call *call)
{
    return call->context->allocator;
}
