/* With OMP_PROC_BIND, OMP_PLACES, GOMP_CPU_AFFINITY or KMP_AFFINITY, an OpenMP runtime pins the
 * main thread to one place, such as a core. GNU's does so as soon as it is loaded. The thread's
 * affinity mask, which new threads inherit, then no longer says what the process may use. The
 * runtime's list of places does: it was made from the earlier mask, so it keeps within `taskset`.
 *
 * This is for Linux, and needs _GNU_SOURCE. */
#pragma once

#include <sched.h>
#include <stdbool.h>

typedef struct ht_openmp_places {
    cpu_set_t own, all; /* the calling thread's CPUs, and those of every place */
    int cpus;           /* how many of `all` the process may keep busy */
} ht_openmp_places;

/* False unless it is an OpenMP runtime that has pinned the calling thread. */
bool ht_find_openmp_places(ht_openmp_places *places);
