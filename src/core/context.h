/* The inside of a context. */
#pragma once

#include "core/pool.h"

/* Scratch memory; its bytes follow this header, on the next cache line. */
typedef struct ht_workspace {
    size_t bytes;
} ht_workspace;

enum {
    HT_KEPT_WORKSPACES = 64
};

struct ht_context {
    int target; /* an index into each table of kernels */
    atomic_int threads;
    ht_executor executor;
    ht_allocator allocator;
    struct ht_route_probe *probe; /* NULL, except in tests and benchmarks */
    /* One for each call that has run at the same time. No lock, so a fork cannot leave one held. */
    _Atomic(ht_workspace *) idle[HT_KEPT_WORKSPACES];
    ht_pool pool;
};

/* NULL until ht_make_default_context has succeeded. */
extern __attribute__((visibility("hidden"))) _Atomic(ht_context *) ht_default_context;
__attribute__((cold)) ht_status ht_make_default_context(const char *operation);

/* Turns NULL into the shared default. */
static inline ht_status ht_resolve_context(const char *operation, ht_context **context)
{
    if (*context || (*context = ht_default_context))
        return HT_OK;
    ht_status status = ht_make_default_context(operation);
    *context = ht_default_context;
    return status;
}

/* NULL when memory has run out. */
ht_workspace *ht_borrow_workspace(ht_context *context, size_t bytes);
void ht_return_workspace(ht_context *context, ht_workspace *workspace);
