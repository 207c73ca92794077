/* The fuzzer's cases from seeds, so that they also run as gcc builds them, and on every target. */
#include "cases.h"

#include "support/support.h"

static void drawn_calls(void)
{
    skip_where_qemu_flushes_f16();
    any_call();
}

int main(int argc, char **argv)
{
    const test tests[] = {RANDOM(drawn_calls, 600), RANDOM(any_view, 200), RANDOM(any_query, 100)};
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
