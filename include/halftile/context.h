/* A context holds an instruction set, threads and scratch memory, so that a warm call allocates
 * nothing. Any thread may use any context at any time: a call that finds the context's threads busy
 * runs on its caller's alone, and one that cannot start them all runs on those that did start. A
 * context keeps working in the child of a fork. */
#ifndef HALFTILE_CONTEXT_H
#define HALFTILE_CONTEXT_H

#include <halftile/base.h>

typedef struct ht_context ht_context;

#define HT_MAX_THREADS 1024

/* The caller's threads, in place of the context's own. `parallel_for` calls `task(argument, i)`
 * once for each i below `count`, in any order and on any threads, and returns when all have
 * returned. Tasks never wait for each other, and `count` is at most the context's thread count. */
typedef struct ht_executor {
    void (*parallel_for)(void *user, size_t count, void (*task)(void *argument, size_t index),
                         void *argument);
    void *user;
} ht_executor;

/* `allocate` returns NULL on failure. `alignment` is a power of two that divides `bytes`. */
typedef struct ht_allocator {
    void *(*allocate)(void *user, size_t bytes, size_t alignment);
    void (*release)(void *user, void *memory);
    void *user;
} ht_allocator;

typedef struct ht_context_options {
    size_t size;
    /* 1 to HT_MAX_THREADS, the caller's included. The default, HT_AUTO_THREADS, takes
     * HALFTILE_NUM_THREADS, else the physical cores in the affinity mask, or the CPU quota if that
     * is smaller. Where OpenMP has pinned the caller, its places stand for the mask. */
    int threads;
    /* A name from ht_isa_name. The default, NULL, takes HALFTILE_ISA, else the CPU's best. */
    const char *isa;
    ht_executor executor;   /* default: threads of the context's own */
    ht_allocator allocator; /* default: the C library's */
} ht_context_options;
#define HT_AUTO_THREADS (-1)

HT_API ht_context_options ht_context_defaults(void);
HT_API ht_status ht_context_create(ht_context **context, const ht_context_options *options);
/* No call may be running on it. NULL is ignored. */
HT_API void ht_context_destroy(ht_context *context);

/* Frees the scratch memory that the context keeps, which is as much as its largest call needed.
 * Calls that are running keep theirs, and later ones allocate anew. NULL is the shared default. */
HT_API void ht_release_scratch(ht_context *context);

/* For these three a NULL context is the shared default, as it is for operations. Where a bad
 * environment variable stops that from being made, they give an error, 0 and NULL. */
HT_API ht_status ht_set_num_threads(ht_context *context, int threads);
HT_API int ht_get_num_threads(ht_context *context);
HT_API const char *ht_isa(ht_context *context);

/* The instruction sets that this build has and this CPU runs, from "portable" at index 0 up to the
 * best; NULL past the end. */
HT_API const char *ht_isa_name(int index);

#endif
