/* How many CPUs this process can keep busy. */
#ifndef HT_CORE_CPU_COUNT_H
#define HT_CORE_CPU_COUNT_H

/* The smaller of the affinity mask and the CPU quota; at least 1. Where OpenMP has pinned the
 * calling thread, its places stand for the mask. */
int ht_usable_cpus(void);

/* The tightest quota, in whole CPUs, of the control groups listed in the file `membership` and of
 * their ancestors, whose files are under `root`. INT_MAX where there is none. */
int ht_cpu_quota(const char *membership, const char *root);

#endif
