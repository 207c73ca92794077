/* libFuzzer on the C interface. An input is a seed, and then bytes that steer the choices. */
#include "cases.h"
#include "fuzzer.h"

#include "support/support.h"

static ht_context *contexts[16];
static int targets;

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    for (; targets < COUNT_OF(contexts) && ht_isa_name(targets); targets++)
        contexts[targets] = open_target(ht_isa_name(targets), 1);
    baseline = contexts[0];
    return 0;
}

static void any_use(void)
{
    target = contexts[random_between(0, targets - 1)];
    note("On %s: ", ht_isa(target));
    if (one_in(12))
        (one_in(2) ? any_view : any_query)();
    else
        any_call();
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count)
{
    uint32_t seed = 0;
    size_t seed_bytes = count < sizeof seed ? count : sizeof seed;
    memcpy(&seed, bytes, seed_bytes);
    seed_random(seed);
    steer_random(bytes + seed_bytes, count - seed_bytes);
    run_case(any_use);
    return 0;
}
