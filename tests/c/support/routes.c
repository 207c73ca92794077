#include "core/context.h"
#include "core/route.h"
#include "support.h"

static ht_route_probe probe;

void force_route(const char *route)
{
    note("forcing %s", route ? route : "no route");
    probe = (ht_route_probe){route, "none"};
    target->probe = &probe;
}

void force_route_on(ht_context *context)
{
    context->probe = &probe;
}

bool took_route(const char *route)
{
    return strcmp(probe.taken, route) == 0;
}

void assert_route(const char *route)
{
    if (!took_route(route))
        fail_case("the route was %s, not %s", probe.taken, route);
}

void release_route(void)
{
    probe.forced = NULL;
    if (target)
        target->probe = NULL;
}
