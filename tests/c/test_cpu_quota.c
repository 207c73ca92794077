/* Reading a container's CPU quota and a machine's cores, from files made up in a temporary
 * folder. */
#include "support/support.h"

#include "core/cpu_count.h"

#include <ftw.h>
#include <limits.h>
#include <sys/stat.h>

static const struct {
    const char *membership;
    int cpus;
    const char *files[2][2];
} groups[] = {
    {"0::/\n", 2, {{"cpu.max", "200000 100000\n"}}},
    {"0::/\n", 2, {{"cpu.max", "150000 100000\n"}}},
    {"0::/\n", 1, {{"cpu.max", "1000 100000\n"}}},
    {"0::/\n", INT_MAX, {{"cpu.max", "max 100000\n"}}},
    {"0::/\n", INT_MAX, {{"cpu.max", "100000 0\n"}}},
    {"0::/\n", INT_MAX, {{NULL}}},
    {"junk", INT_MAX, {{"cpu.max", "100000 100000\n"}}},
    /* A parent's quota binds its children. */
    {"0::/a/b\n", 3, {{"a/cpu.max", "300000 100000\n"}, {"a/b/cpu.max", "800000 100000\n"}}},
    {"0::/a/b\n", 3, {{"a/cpu.max", "max 100000\n"}, {"a/b/cpu.max", "300000 100000\n"}}},
    /* A container that sees the host's name for its group, but has it mounted at the root. */
    {"0::/docker/c0ffee\n", 4, {{"cpu.max", "400000 100000\n"}}},
    {"5:cpuset:/x\n4:cpu,cpuacct:/a\n",
     5,
     {{"cpu/a/cpu.cfs_quota_us", "250000\n"}, {"cpu/a/cpu.cfs_period_us", "50000\n"}}},
    {"4:cpu,cpuacct:/\n",
     INT_MAX,
     {{"cpu/cpu.cfs_quota_us", "-1\n"}, {"cpu/cpu.cfs_period_us", "100000\n"}}},
};

static const struct {
    const char *mask; /* a digit for each CPU, from the first */
    int cores;
    const char *siblings[6]; /* of each CPU; NULL for no file */
} machines[] = {
    {"1111", 4, {"0\n", "1\n", "2\n", "3\n"}},
    /* Siblings are numbered far apart, or side by side. */
    {"1111", 2, {"0,2\n", "1,3\n", "0,2\n", "1,3\n"}},
    {"1111", 2, {"0-1\n", "0-1\n", "2-3\n", "2-3\n"}},
    {"1111", 1, {"0-3\n", "0-3\n", "0-3\n", "0-3\n"}},
    /* One sibling of each core, be it the first or not; both of one; and a mixture. */
    {"1100", 2, {"0,2\n", "1,3\n", "0,2\n", "1,3\n"}},
    {"0011", 2, {"0,2\n", "1,3\n", "0,2\n", "1,3\n"}},
    {"0011", 1, {"0-1\n", "0-1\n", "2-3\n", "2-3\n"}},
    {"0111", 2, {"0-1\n", "0-1\n", "2-3\n", "2-3\n"}},
    {"0101", 1, {"0-3\n", "0-3\n", "0-3\n", "0-3\n"}},
    /* A hybrid CPU, whose small cores have no siblings. */
    {"111111", 4, {"0-1\n", "0-1\n", "2-3\n", "2-3\n", "4\n", "5\n"}},
    /* A sandbox may hide the files, or fill them with anything. */
    {"111", 3, {NULL}},
    {"111111", 6, {"0\n", "", "junk\n", "-1\n", "99999999999999999999\n", "1024\n"}},
};

/* Returns the file's path. */
static char *write_file(const char *root, const char *name, const char *text)
{
    char *path = case_memory(PATH_MAX);
    snprintf(path, PATH_MAX, "%s/%s", root, name);
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
    return path;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void the_tightest_quota_is_rounded_up(void)
{
    char root[] = "/tmp/halftile-quota-XXXXXX";
    assert_non_null(mkdtemp(root));
    for (int i = 0; i < 2 && groups[case_index].files[i][0]; i++)
        write_file(root, groups[case_index].files[i][0], groups[case_index].files[i][1]);
    int cpus = ht_cpu_quota(write_file(root, "membership", groups[case_index].membership), root);
    assert_int_equal(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
    assert_int_equal(cpus, groups[case_index].cpus);
}

static void each_core_counts_once(void)
{
    char root[] = "/tmp/halftile-cores-XXXXXX";
    assert_non_null(mkdtemp(root));
    bool allowed[HT_MOST_CPUS] = {false};
    for (int cpu = 0; machines[case_index].mask[cpu]; cpu++) {
        allowed[cpu] = machines[case_index].mask[cpu] == '1';
        char name[64];
        snprintf(name, sizeof name, "cpu%d/topology/thread_siblings_list", cpu);
        if (machines[case_index].siblings[cpu])
            write_file(root, name, machines[case_index].siblings[cpu]);
    }
    int cores = ht_count_cores(allowed, root);
    assert_int_equal(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
    assert_int_equal(cores, machines[case_index].cores);
}

int main(int argc, char **argv)
{
    const test tests[] = {EACH(the_tightest_quota_is_rounded_up, COUNT_OF(groups)),
                          EACH(each_core_counts_once, COUNT_OF(machines))};
    return run_on_one_target(tests, COUNT_OF(tests), argc, argv);
}
