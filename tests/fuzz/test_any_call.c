/* The fuzzer's cases from seeds, so that they also run as gcc builds them, and on every target. */
#include "cases.h"

#include "support/support.h"

int main(int argc, char **argv)
{
    const test tests[] = {RANDOM(any_call, 600), RANDOM(any_view, 200)};
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
