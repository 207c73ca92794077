/* What ht_parallel needs of a call's scratch. */
#pragma once

#include "core/common.h"

#include <stdalign.h>

/* In bytes. What one worker writes stays this far from what another reads, whose prefetcher would
 * run on and take the lines. */
enum {
    HT_PREFETCHER_REACH = 768
};

/* One worker's run of tasks. */
typedef struct ht_task_range {
    alignas(HT_CACHE_LINE) _Atomic int64_t next;
    int64_t end;
    char gap[HT_PREFETCHER_REACH];
} ht_task_range;
