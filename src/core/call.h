/* The life of one operation:
 *
 *     ht_call call;
 *     HT_TRY(ht_begin(&call, __func__, context));
 *     return ht_end(&call, check_plan_and_run(&call, ...));
 *
 * ht_reserve is the last step that may fail, so results are written only after it. */
#pragma once

#include "core/error.h"
#include "core/float_mode.h"

#include <halftile/context.h>

typedef struct ht_call {
    const char *operation;
    int target;  /* an index into each table of kernels */
    int threads; /* the most that it may use */
    int workers; /* how many it has, once reserved */
    void *shared_scratch;

    ht_context *context;
    struct ht_route_probe *probe;
    struct ht_workspace *workspace;
    struct ht_task_range *ranges;
    char *worker_scratch;
    size_t worker_bytes;
    bool has_pool;
    ht_float_mode mode, caller_mode;
} ht_call;

ht_status ht_begin(ht_call *call, const char *operation, ht_context *context);
/* Gives back what the call held, and returns `status`. */
ht_status ht_end(ht_call *call, ht_status status);

/* For the rest of the call, on all its threads. A subnormal can cost a CPU a hundred cycles. */
void ht_flush_subnormals(ht_call *call);

/* How many workers are worth waking for `tasks` that would take one thread about `nanoseconds`. */
int ht_workers_for(const ht_call *call, int64_t tasks, double nanoseconds);

/* Once per call. Scratch is uninitialised and lies on a cache line. The call may get fewer workers
 * than it asks for. */
ht_status ht_reserve(ht_call *call, int workers, size_t shared_bytes, size_t bytes_per_worker);

static inline void *ht_worker_scratch(const ht_call *call, int worker)
{
    return call->worker_scratch ? call->worker_scratch + (size_t)worker * call->worker_bytes : NULL;
}

/* A worker lays its scratch out in its first task, which keeps those lines on its own core. After
 * ht_reset_workers, ht_starts_worker is true once for each. The mark lies before the scratch. */
void ht_reset_workers(const ht_call *call);

static inline bool ht_starts_worker(void *worker_scratch)
{
    bool *is_started = (bool *)worker_scratch - 1, starts = !*is_started;
    *is_started = true;
    return starts;
}

/* Runs every task below `tasks`. Each worker takes its own run of neighbouring tasks in order, so
 * that it meets the same data in the next call, and then helps the others. */
typedef void ht_task(const void *job, int64_t task, void *worker_scratch);
void ht_parallel(const ht_call *call, int64_t tasks, ht_task *run, const void *job);

/* Memory that outlives the call and the context: keep the allocator, to release it. */
ht_allocator ht_call_allocator(const ht_call *call);
