/* Ranks the instruction sets that this CPU runs, and finds one by name. */
#include "core/target.h"

#include "built_targets.h"
#include "core/cpu.h"
#include "core/error.h"

#include <halftile/context.h>

#include <stdio.h>
#include <string.h>

#define TARGET_ROW(name, base, needs, unused) {#name, needs},
static const struct {
    const char *name;
    unsigned needs;
} targets[] = {HT_EACH_TARGET(TARGET_ROW, )};
enum {
    TARGET_COUNT = sizeof targets / sizeof *targets
};

const char *ht_target_name(int target)
{
    return targets[target].name;
}

/* Lists the targets that the CPU runs, with the best last, and returns how many there are. */
static int rank_targets(int ranked[TARGET_COUNT])
{
    ht_cpu cpu = ht_detect_cpu();
    int count = 0;
    for (int target = 0; target < TARGET_COUNT; target++) {
        if (targets[target].needs & ~cpu.features)
            continue;
        int rank = count++;
        /* A slow target moves down one place, but never below the plainest. */
        if (TARGET_COUNT > 2 && rank > 1 && targets[target].needs & cpu.slow) {
            ranked[rank] = ranked[rank - 1];
            rank--;
        }
        ranked[rank] = target;
    }
    return count;
}

const char *ht_isa_name(int index)
{
    int ranked[TARGET_COUNT];
    return index >= 0 && index < rank_targets(ranked) ? targets[ranked[index]].name : NULL;
}

ht_status ht_choose_target(const char *operation, const char *source, const char *name, int *target)
{
    int ranked[TARGET_COUNT];
    char choices[TARGET_COUNT * 32] = "";
    size_t used = 0;
    for (int rank = rank_targets(ranked) - 1; rank >= 0; rank--) {
        *target = ranked[rank];
        if (!name || strcmp(name, targets[*target].name) == 0)
            return HT_OK;
        used += (size_t)snprintf(choices + used, sizeof choices - used, "%s%s", used ? ", " : "",
                                 targets[*target].name);
    }
    if (!name)
        return HT_FAIL(HT_BAD_VALUE, operation, "this CPU runs no instruction set in this build");
    return HT_FAIL(HT_BAD_VALUE, operation, "%s is \"%s\", but the choices on this CPU are: %s",
                   source, name, choices);
}
