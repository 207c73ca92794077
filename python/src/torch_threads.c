/* The context for calls on torch tensors. It runs on torch's threads, since two pools that spin on
 * the same cores ruin both. */
#include "binding.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

typedef void range_task(int64_t begin, int64_t end, void *argument);

/* From torch's stable C interface. They give 0 for success. */
static int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, range_task *task,
                                     void *argument);
static int32_t (*torch_get_num_threads)(uint32_t *threads);

static _Atomic(ht_context *) context;
static atomic_bool has_own_limit; /* the user has set halftile's thread count */
static bool forked;

typedef struct job {
    void (*task)(void *argument, size_t index);
    void *argument;
} job;

static void run_range(int64_t begin, int64_t end, void *argument)
{
    const job *work = argument;
    for (int64_t index = begin; index < end; index++)
        work->task(work->argument, (size_t)index);
}

static void parallel_for(void *user, size_t count, void (*task)(void *argument, size_t index),
                         void *argument)
{
    (void)user;
    job work = {task, argument};
    torch_parallel_for(0, (int64_t)count, 1, run_range, &work); /* fails only if a task throws */
}

/* OpenMP hangs in a forked child, so that gets a new context with threads of its own. The old one
 * is dropped, not destroyed: another of the parent's threads may have been using it. */
static void leave_torch_threads(void)
{
    forked = true;
    context = NULL;
}

bool torch_threads_watch_forks(void)
{
    return pthread_atfork(NULL, NULL, leave_torch_threads) == 0 || PyErr_NoMemory();
}

bool torch_threads_load(void *library)
{
    *(void **)&torch_parallel_for = dlsym(library, "torch_parallel_for");
    *(void **)&torch_get_num_threads = dlsym(library, "torch_get_num_threads");
    return torch_parallel_for && torch_get_num_threads;
}

static ht_status create_context(void)
{
    ht_context_options options = ht_context_defaults();
    options.threads = 1;
    options.isa = ht_isa(NULL);
    if (!forked)
        options.executor.parallel_for = parallel_for;
    const char *count = getenv("HALFTILE_NUM_THREADS");
    if (count && *count)
        torch_threads_limit();
    ht_context *made = NULL, *none = NULL;
    ht_status status = ht_context_create(&made, &options);
    if (status == HT_OK && !atomic_compare_exchange_strong(&context, &none, made))
        ht_context_destroy(made); /* another thread came first */
    return status;
}

ht_context *torch_threads_context(void)
{
    int own = ht_get_num_threads(NULL); /* 0 for a bad environment variable */
    if (!succeeded(!own ? HT_BAD_VALUE : context ? HT_OK : create_context()))
        return NULL;
    uint32_t torchs = 1, limit = has_own_limit ? (uint32_t)own : HT_MAX_THREADS;
    torch_get_num_threads(&torchs);
    int threads = (int)(torchs < limit ? torchs : limit);
    if (ht_get_num_threads(context) != threads && !succeeded(ht_set_num_threads(context, threads)))
        return NULL;
    return context;
}

void torch_threads_limit(void)
{
    has_own_limit = true;
}

void torch_threads_release_scratch(void)
{
    if (context)
        ht_release_scratch(context);
}
