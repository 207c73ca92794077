/* Starts, wakes and stops a context's threads. */
#define _GNU_SOURCE
#include "core/pool.h"

#include "core/common.h"
#ifdef __linux__
#include "core/openmp_places.h"
#endif

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <time.h>

enum {
    IDLE,
    OFFERED,
    WORKING,
    STOPPING
};

/* Long enough to bridge the gap between a model's layers, where a wake-up would cost more. */
enum {
    SPIN_NANOSECONDS = 300000,
    PAUSES_PER_YIELD = 256
};

struct ht_pool_thread {
    alignas(HT_CACHE_LINE) atomic_int state;
    atomic_bool asleep;
    void (*work)(void *argument, size_t worker);
    void *argument;
    size_t worker;
    pthread_t handle;
    pthread_mutex_t lock;
    pthread_cond_t woken;
};

/* Changes in the child of a fork, which inherits a pool's memory and claim but not its threads. */
static atomic_uint process_generation = 1;

static void enter_child(void)
{
    process_generation++;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, enter_child);
}

static int64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Spins briefly while the thread is in `state`, then lets whoever shares this CPU run. */
static bool stays(const ht_pool_thread *thread, int state)
{
    for (int i = 0; i < PAUSES_PER_YIELD; i++) {
        if (thread->state != state)
            return false;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
    sched_yield();
    return true;
}

static void await_offer(ht_pool_thread *thread)
{
    for (int64_t deadline = nanoseconds() + SPIN_NANOSECONDS; nanoseconds() < deadline;)
        if (!stays(thread, IDLE))
            return;

    /* One wait only: after an offer that came and went, spinning is ready for the next. */
    pthread_mutex_lock(&thread->lock);
    thread->asleep = true;
    if (thread->state == IDLE)
        pthread_cond_wait(&thread->woken, &thread->lock);
    thread->asleep = false;
    pthread_mutex_unlock(&thread->lock);
}

static void *serve(void *argument)
{
    ht_pool_thread *thread = argument;
    for (;;) {
        await_offer(thread);
        int state = OFFERED;
        if (atomic_compare_exchange_strong(&thread->state, &state, WORKING)) {
            thread->work(thread->argument, thread->worker);
            atomic_store_explicit(&thread->state, IDLE, memory_order_release);
        } else if (state == STOPPING) {
            return NULL;
        }
    }
}

static void post(ht_pool_thread *thread, int state)
{
    thread->state = state;
    if (!thread->asleep)
        return;
    pthread_mutex_lock(&thread->lock);
    pthread_mutex_unlock(&thread->lock);
    pthread_cond_signal(&thread->woken);
}

bool ht_pool_claim(ht_pool *pool)
{
    unsigned generation = process_generation;
    return atomic_exchange(&pool->holder, generation) != generation;
}

void ht_pool_unclaim(ht_pool *pool)
{
    atomic_store_explicit(&pool->holder, 0, memory_order_release);
}

/* The thread blocks the signals that are sent to a process, which are the host program's to take.
 */
static int start(ht_pool_thread *thread)
{
    sigset_t blocked, old;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &old);
    int error = pthread_create(&thread->handle, NULL, serve, thread);
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    return error;
}

/* New threads inherit their starter's CPUs, which under OpenMP's pinning may be a single one. */
static void spread_threads(const ht_pool *pool, int first)
{
#ifdef __linux__
    ht_openmp_places places;
    if (first == pool->started || !ht_find_openmp_places(&places))
        return;
    if (CPU_COUNT(&places.own) == 1) /* the starter cannot move aside, so leave its CPU to it */
        CPU_XOR(&places.all, &places.all, &places.own);
    for (int i = first; i < pool->started; i++)
        pthread_setaffinity_np(pool->threads[i]->handle, sizeof places.all, &places.all);
#else
    (void)pool, (void)first;
#endif
}

int ht_pool_grow(ht_pool *pool, int workers, const ht_allocator *allocator)
{
    if (pool->generation != process_generation) {
        ht_pool_stop(pool, allocator);
        pool->generation = process_generation;
    }
    int first = pool->started;
    while (pool->started < workers - 1) {
        ht_pool_thread *thread =
            allocator->allocate(allocator->user, sizeof *thread, HT_CACHE_LINE);
        if (!thread)
            break;
        *thread = (ht_pool_thread){.worker = (size_t)pool->started + 1,
                                   .lock = PTHREAD_MUTEX_INITIALIZER,
                                   .woken = PTHREAD_COND_INITIALIZER};
        if (start(thread) != 0) {
            allocator->release(allocator->user, thread);
            break;
        }
        pool->threads[pool->started] = thread;
        pool->started++;
    }
    spread_threads(pool, first);
    return (int)ht_min(workers, pool->started + 1);
}

void ht_pool_run(ht_pool *pool, int workers, void (*work)(void *argument, size_t worker),
                 void *argument)
{
    for (int i = 0; i < workers - 1; i++) {
        pool->threads[i]->work = work;
        pool->threads[i]->argument = argument;
        post(pool->threads[i], OFFERED);
    }
    work(argument, 0);
    for (int i = 0; i < workers - 1; i++) {
        int state = OFFERED;
        if (pool->threads[i]->state != OFFERED ||
            !atomic_compare_exchange_strong(&pool->threads[i]->state, &state, IDLE))
            while (stays(pool->threads[i], WORKING))
                continue;
    }
}

void ht_pool_stop(ht_pool *pool, const ht_allocator *allocator)
{
    while (pool->started > 0) {
        ht_pool_thread *thread = pool->threads[--pool->started];
        if (pool->generation == process_generation) {
            post(thread, STOPPING);
            pthread_join(thread->handle, NULL);
            pthread_cond_destroy(&thread->woken);
            pthread_mutex_destroy(&thread->lock);
        }
        allocator->release(allocator->user, thread);
    }
}
