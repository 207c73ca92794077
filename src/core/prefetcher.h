/* Prefetches what a loop will need next, a few cache lines at a time while it works. */
#pragma once

#include "core/common.h"

/* Evenly spaced runs of memory, which need not exist. */
typedef struct ht_memory_runs {
    uintptr_t start;
    int64_t count, bytes, stride;
} ht_memory_runs;

typedef struct ht_prefetcher {
    ht_memory_runs left;
    uintptr_t at;
    int pace; /* lines at a time; 0 when it is done */
} ht_prefetcher;

/* The lines are spread over so many `chances`. */
static inline ht_prefetcher ht_start_prefetcher(ht_memory_runs runs, int64_t chances)
{
    if (runs.bytes == runs.stride && runs.count > 0) {
        runs.bytes *= runs.count;
        runs.count = 1;
    }
    int64_t lines = ht_ceil_div(runs.bytes + (int64_t)(runs.start % HT_CACHE_LINE), HT_CACHE_LINE);
    return (ht_prefetcher){runs, runs.start & -HT_CACHE_LINE,
                           (int)ht_ceil_div(runs.count * lines, chances)};
}

static inline __attribute__((always_inline)) void ht_prefetch_some(ht_prefetcher *ahead)
{
    if (ahead->pace == 0)
        return;
    ht_memory_runs *runs = &ahead->left;
    uintptr_t at = ahead->at, end = runs->start + (uintptr_t)runs->bytes;
    for (int left = ahead->pace; left > 0; left--) {
        __builtin_prefetch((const void *)at, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
        at += HT_CACHE_LINE;
        if (__builtin_expect(at >= end, false)) {
            runs->start += (uintptr_t)runs->stride;
            at = runs->start & -HT_CACHE_LINE;
            end += (uintptr_t)runs->stride;
            if (--runs->count == 0)
                left = ahead->pace = 0;
        }
    }
    ahead->at = at;
}
