/* Runs a plan for many threads on the caller's alone, and times each task. The linker's --wrap
 * sends ht_parallel here, and bench/simulation.py reads the log. */
#include "core/call.h"
#include "core/common.h"
#include "core/context.h"
#include "stopwatch.h"

#include <stdlib.h>

enum {
    LOG_WORDS = 1 << 20
};

/* Python clears and reads this. */
HT_API struct {
    int64_t nanoseconds; /* spent in ht_parallel, on tasks or not */
    int64_t length;      /* past LOG_WORDS if some were lost */
    /* For each call of ht_parallel: its workers, its tasks, and the nanoseconds of each task. */
    int64_t words[LOG_WORDS];
} bench_task_log;

static void note(int64_t word)
{
    if (bench_task_log.length < LOG_WORDS)
        bench_task_log.words[bench_task_log.length] = word;
    bench_task_log.length++;
}

/* A context that has an executor starts no threads. */
static void no_executor(void *user, size_t count, void (*task)(void *, size_t), void *argument)
{
    (void)user, (void)count, (void)task, (void)argument;
    abort();
}

/* Until bench_end_loan. */
HT_API ht_status bench_lend_simulated_context(int threads);

ht_status bench_lend_simulated_context(int threads)
{
    ht_context_options options = ht_context_defaults();
    options.threads = threads;
    options.executor.parallel_for = no_executor;
    return ht_context_create(&bench_lent, &options);
}

/* A worker with a core of its own would find its scratch in that core's cache. */
static void warm(const volatile char *scratch, size_t bytes)
{
    for (int64_t at = (int64_t)bytes - HT_CACHE_LINE; at >= 0; at -= HT_CACHE_LINE)
        (void)scratch[at];
}

__typeof__(ht_parallel) __real_ht_parallel, __wrap_ht_parallel;

void __wrap_ht_parallel(const ht_call *call, int64_t tasks, ht_task *run, const void *job)
{
    if (call->context != bench_lent || call->context->executor.parallel_for != no_executor) {
        __real_ht_parallel(call, tasks, run, job);
        return;
    }
    int64_t entered = bench_now(), workers = ht_min(call->workers, tasks), task = 0;
    note(workers);
    note(tasks);
    for (int worker = 0; worker < workers; worker++) {
        void *scratch = ht_worker_scratch(call, worker);
        if (workers > 1)
            warm(scratch, call->worker_bytes);
        int64_t end = task + tasks / workers + (worker < tasks % workers);
        for (int64_t start = bench_now(), stop; task < end; task++, start = stop) {
            run(job, task, scratch);
            stop = bench_now();
            note(stop - start);
        }
    }
    bench_task_log.nanoseconds += bench_now() - entered;
}
