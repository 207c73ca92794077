/* An operation has several routes to the same result. Each accepts some problems, and pays on some
 * of those. A plan tries them in the order of its table, and ends on one that accepts all. */
#pragma once

#include "core/call.h"

#include <string.h>

/* Tests and the benchmark attach one to a context, to force a route and to learn which ran. */
typedef struct ht_route_probe {
    const char *forced; /* or NULL */
    const char *taken;
} ht_route_probe;

/* For a route that accepts the problem. */
static inline bool ht_takes_route(const ht_call *call, const char *route, bool pays)
{
    return call->probe && call->probe->forced ? strcmp(call->probe->forced, route) == 0 : pays;
}

static inline void ht_report_route(const ht_call *call, const char *route)
{
    if (call->probe)
        call->probe->taken = route;
}
