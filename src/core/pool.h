/* A context's own threads. They start on first use, and again in the child of a fork. */
#pragma once

#include <halftile/context.h>

#include <stdatomic.h>

typedef struct ht_pool_thread ht_pool_thread;

/* Valid when zeroed. */
typedef struct ht_pool {
    atomic_uint holder;  /* the process generation in which it was claimed, or 0 */
    unsigned generation; /* in which its threads were started */
    int started;
    ht_pool_thread *threads[HT_MAX_THREADS - 1];
} ht_pool;

/* False while another call has it. The next two functions need the claim. */
bool ht_pool_claim(ht_pool *pool);
void ht_pool_unclaim(ht_pool *pool);

/* Starts threads until there are `workers`, counting the caller, or until one cannot be started.
 * Returns how many of the `workers` there are. */
int ht_pool_grow(ht_pool *pool, int workers, const ht_allocator *allocator);

/* Runs `work` on the caller as worker 0, and offers it to `workers - 1` threads. One that has not
 * begun when the caller ends is not waited for, so each worker must be able to do all the work. */
void ht_pool_run(ht_pool *pool, int workers, void (*work)(void *argument, size_t worker),
                 void *argument);

void ht_pool_stop(ht_pool *pool, const ht_allocator *allocator);
