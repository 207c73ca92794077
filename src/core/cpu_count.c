/* Counts usable CPUs from the affinity mask, the cores' topology and any quota. */
#define _GNU_SOURCE
#include "core/cpu_count.h"

#include "core/common.h"
#ifdef __linux__
#include "core/openmp_places.h"
#endif

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    PATH_BYTES = 4096
};

/* The number at `index` on a file's first line; -1 where there is none, as for the word "max". */
static long long read_number(const char *folder, const char *name, int index)
{
    char path[2 * PATH_BYTES], line[64];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
        return -1;
    FILE *file = fopen(path, "re");
    if (!file)
        return -1;
    char *next = fgets(line, sizeof line, file);
    (void)fclose(file);
    long long number = -1;
    for (int i = 0; next && i <= index; i++) {
        const char *start = next;
        number = strtoll(start, &next, 10);
        if (next == start)
            return -1;
    }
    return number;
}

static int folder_quota(const char *folder, bool unified)
{
    long long quota = read_number(folder, unified ? "cpu.max" : "cpu.cfs_quota_us", 0);
    long long period = read_number(folder, unified ? "cpu.max" : "cpu.cfs_period_us", unified);
    if (quota <= 0 || period <= 0 || quota / period >= INT_MAX)
        return INT_MAX;
    return (int)((quota - 1) / period + 1);
}

/* A container may see only its own group, mounted at the root, so missing folders are passed. */
static int group_quota(const char *root, char *group, bool unified)
{
    int cpus = INT_MAX;
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        *end = '\0';
        char folder[PATH_BYTES];
        if (snprintf(folder, PATH_BYTES, "%s%s%s", root, unified ? "" : "/cpu", group) < PATH_BYTES)
            cpus = (int)ht_min(cpus, folder_quota(folder, unified));
    }
    return cpus;
}

static bool lists_cpu(char *controllers)
{
    for (char *name; (name = strsep(&controllers, ","));)
        if (strcmp(name, "cpu") == 0)
            return true;
    return false;
}

int ht_cpu_quota(const char *membership, const char *root)
{
    FILE *file = fopen(membership, "re");
    if (!file)
        return INT_MAX;
    int cpus = INT_MAX;
    for (char line[PATH_BYTES]; fgets(line, sizeof line, file);) {
        char *rest = line; /* id:controllers:group, with no controllers in version 2 */
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (!group)
            continue;
        bool unified = *controllers == '\0';
        if (unified || lists_cpu(controllers))
            cpus = (int)ht_min(cpus, group_quota(root, group, unified));
    }
    (void)fclose(file);
    return cpus;
}

int ht_count_cores(const bool allowed[HT_MOST_CPUS], const char *root)
{
    bool counted[HT_MOST_CPUS] = {false};
    int cores = 0;
    for (int cpu = 0; cpu < HT_MOST_CPUS; cpu++) {
        if (!allowed[cpu])
            continue;
        /* A core goes by its first CPU, since core_id repeats from one package to the next. */
        char name[64];
        (void)snprintf(name, sizeof name, "cpu%d/topology/thread_siblings_list", cpu);
        long long first = read_number(root, name, 0);
        int core = first >= 0 && first < cpu ? (int)first : cpu;
        cores += !counted[core];
        counted[core] = true;
    }
    return cores;
}

#ifdef __linux__
static int cores_in(const cpu_set_t *mask)
{
    bool allowed[HT_MOST_CPUS];
    for (size_t cpu = 0; cpu < HT_MOST_CPUS; cpu++)
        allowed[cpu] = CPU_ISSET(cpu, mask);
    return ht_count_cores(allowed, "/sys/devices/system/cpu");
}
#endif

int ht_usable_cpus(void)
{
    int cpus = (int)sysconf(_SC_NPROCESSORS_ONLN);
#if defined(__linux__)
    cpu_set_t allowed;
    ht_openmp_places places;
    if (ht_find_openmp_places(&places))
        cpus = (int)ht_min(places.cpus, cores_in(&places.all));
    else if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        cpus = cores_in(&allowed);
    cpus = (int)ht_min(cpus, ht_cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup"));
#endif
    return (int)ht_max(cpus, 1);
}
