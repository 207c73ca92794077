/* Reading a container's CPU quota, from control-group files made up in a temporary folder. */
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

int main(int argc, char **argv)
{
    const test tests[] = {EACH(the_tightest_quota_is_rounded_up, COUNT_OF(groups))};
    return run_on_one_target(tests, COUNT_OF(tests), argc, argv);
}
