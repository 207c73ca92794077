/* Forces a route on timed calls, and tells which one they took. */
#include "core/context.h"
#include "core/route.h"
#include "stopwatch.h"

/* Python sets and reads this. */
HT_API ht_route_probe bench_probe;

/* Of one thread, until bench_end_loan. */
HT_API ht_status bench_lend_probed_context(void);

ht_status bench_lend_probed_context(void)
{
    ht_context_options options = ht_context_defaults();
    options.threads = 1;
    ht_status status = ht_context_create(&bench_lent, &options);
    if (status == HT_OK)
        bench_lent->probe = &bench_probe;
    return status;
}
