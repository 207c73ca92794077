/* How many CPUs this process can keep busy. */
#pragma once

#include <stdbool.h>

enum {
    HT_MOST_CPUS = 1024 /* that an affinity mask holds */
};

/* The physical cores in the affinity mask, or the CPU quota if that is smaller; at least 1. One
 * thread fills a core's vector units, so a second one there would only compete for them and for the
 * cache. Where OpenMP has pinned the calling thread, its places stand for the mask. */
int ht_usable_cpus(void);

/* How many cores have an allowed CPU, by the topology files under `root`. A CPU that has no such
 * file counts as a core. */
int ht_count_cores(const bool allowed[HT_MOST_CPUS], const char *root);

/* The tightest quota, in whole CPUs, of the control groups listed in the file `membership` and of
 * their ancestors, whose files are under `root`. INT_MAX where there is none. */
int ht_cpu_quota(const char *membership, const char *root);
