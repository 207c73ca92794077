/* Begins and ends a call, and reserves its workers and scratch. */
#include "core/call.h"

#include "core/common.h"
#include "core/context.h"
#include "core/parallel.h"

/* Handing work to a spinning thread and hearing back takes about a microsecond, and with an
 * executor such as OpenMP's more than two. */
enum {
    NANOSECONDS_PER_WORKER = 1500,
    NANOSECONDS_PER_EXECUTED_WORKER = 2600
};

/* Between workers' scratch. A prefetcher that ran on into the next one's would take its lines, and
 * it runs further the more there is to stream through. */
enum {
    LEAST_SCRATCH_GAP = 1 << 12,
    MOST_SCRATCH_GAP = 1 << 17
};

ht_status ht_begin(ht_call *call, const char *operation, ht_context *context)
{
    HT_TRY(ht_resolve_context(operation, &context));
    *call = (ht_call){.operation = operation,
                      .target = context->target,
                      .threads = context->threads,
                      .workers = 1,
                      .context = context,
                      .probe = context->probe,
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
    ht_change_float_mode(call->mode, call->caller_mode);
    return status;
}

void ht_flush_subnormals(ht_call *call)
{
    ht_change_float_mode(call->mode, HT_FLUSHING_MODE);
    call->mode = HT_FLUSHING_MODE;
}

int ht_workers_for(const ht_call *call, int64_t tasks, double nanoseconds)
{
    int64_t most = ht_min(call->threads, tasks);
    double worthwhile =
        nanoseconds * (call->context->executor.parallel_for ? 1.0 / NANOSECONDS_PER_EXECUTED_WORKER
                                                            : 1.0 / NANOSECONDS_PER_WORKER);
    return (int)ht_max(worthwhile < (double)most ? (int64_t)worthwhile : most, 1);
}

static void claim_workers(ht_call *call, int workers)
{
    bool needs_pool = workers > 1 && !call->context->executor.parallel_for;
    call->has_pool = needs_pool && ht_pool_claim(&call->context->pool);
    call->workers = needs_pool && !call->has_pool ? 1 : workers;
}

static size_t lay_out_scratch(ht_call *call, char *base, size_t shared_bytes)
{
    ht_arena arena = {.base = base};
    call->ranges = ht_take(&arena, call->workers > 1 ? call->workers : 0, sizeof(ht_task_range));
    call->shared_scratch = ht_take(&arena, 1, shared_bytes);
    ht_take(&arena, 1, sizeof(bool)); /* the first worker's mark; the others' lie in the gaps */
    call->worker_scratch = ht_take(&arena, call->workers, call->worker_bytes);
    return arena.used;
}

ht_status ht_reserve(ht_call *call, int workers, size_t shared_bytes, size_t bytes_per_worker)
{
    if (workers == 1 && shared_bytes == 0 && bytes_per_worker == 0)
        return HT_OK;
    claim_workers(call, workers);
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
    /* Last, as their stacks might take the memory that scratch needs. */
    if (call->has_pool)
        call->workers = ht_pool_grow(&call->context->pool, workers, &call->context->allocator);
    return HT_OK;
}

void ht_reset_workers(const ht_call *call)
{
    for (int i = 0; i < call->workers; i++)
        ((bool *)ht_worker_scratch(call, i))[-1] = false;
}

ht_allocator ht_call_allocator(const ht_call *call)
{
    return call->context->allocator;
}
