/* Fetches what a loop will need next, a few lines at a time while it works. */
#ifndef HT_VECTOR_PREFETCHER_H
#define HT_VECTOR_PREFETCHER_H

#include "core/common.h"
#include "simd/simd.h"

typedef struct {
    uintptr_t run, at;
    int64_t run_bytes, stride, runs_left;
    int pace; /* lines at a time */
} prefetcher;

/* The runs are spread over so many `chances`. */
INLINE prefetcher prefetch_runs(const char *data, int64_t runs, int64_t bytes, int64_t stride,
                                int64_t chances)
{
    if (bytes == stride && runs > 0) {
        bytes *= runs;
        runs = 1;
    }
    uintptr_t run = (uintptr_t)data;
    int64_t lines = runs * ht_ceil_div(bytes + (int64_t)(run % HT_CACHE_LINE), HT_CACHE_LINE);
    return (prefetcher){
        run, run & -HT_CACHE_LINE, bytes, stride, runs, (int)ht_ceil_div(lines, chances)};
}

INLINE void prefetch_some(prefetcher *ahead)
{
    if (ahead->pace == 0)
        return;
    uintptr_t at = ahead->at, end = ahead->run + (uintptr_t)ahead->run_bytes;
    for (int left = ahead->pace; left > 0; left--) {
        __builtin_prefetch((const void *)at, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
        at += HT_CACHE_LINE;
        if (__builtin_expect(at >= end, false)) {
            ahead->run += (uintptr_t)ahead->stride;
            at = ahead->run & -HT_CACHE_LINE;
            end += (uintptr_t)ahead->stride;
            if (--ahead->runs_left == 0)
                left = ahead->pace = 0;
        }
    }
    ahead->at = at;
}

#endif
