#include "core/target.h"

#include "built_targets.h"
#include "core/cpu.h"
#include "core/error.h"

#include <halftile/context.h>

#include <stdio.h>
#include <string.h>

#define TARGET_ROW(name, needs, unused) {#name, needs},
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

static bool runs(int target, unsigned features)
{
    return (targets[target].needs & ~features) == 0;
}

const char *ht_isa_name(int index)
{
    unsigned features = ht_cpu_features();
    for (int target = 0; target < TARGET_COUNT; target++)
        if (runs(target, features) && index >= 0 && index-- == 0)
            return targets[target].name;
    return NULL;
}

ht_status ht_choose_target(const char *operation, const char *source, const char *name, int *target)
{
    unsigned features = ht_cpu_features();
    char choices[TARGET_COUNT * 32] = "";
    size_t used = 0;
    for (*target = TARGET_COUNT - 1; *target >= 0; --*target) {
        if (!runs(*target, features))
            continue;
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
