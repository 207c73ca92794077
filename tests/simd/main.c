/* Runs each target's tests of its primitives, where the CPU has that target. */
#include "primitives.h"

#define NAME_OF(target, base, needs, unused) #target,
static const char *const names[] = {HT_EACH_TARGET(NAME_OF, )};

static int run_primitives(const char *isa, int argc, char **argv)
{
    setenv("HALFTILE_ISA", isa, 1);
    for (int i = 0; i < COUNT_OF(names); i++)
        if (strcmp(names[i], isa) == 0)
            return run_on_one_target(primitive_tests_by_target[i]->tests,
                                     primitive_tests_by_target[i]->count, argc, argv);
    fprintf(stderr, "No target called %s was built\n", isa);
    return EXIT_FAILURE;
}

int main(int argc, char **argv)
{
    const char *only = getenv("HALFTILE_ISA");
    if (only)
        return run_primitives(only, argc, argv);
    int status = EXIT_SUCCESS;
    for (int i = 0; ht_isa_name(i); i++)
        status |= run_primitives(ht_isa_name(i), argc, argv);
    return status;
}
