/* Forcing an operation's route, and learning which one ran. */
#ifndef TESTS_ROUTES_H
#define TESTS_ROUTES_H

#include <halftile/halftile.h>

/* For the calls on `target` in the rest of the case. They take the route where it accepts their
 * problem. With NULL they choose for themselves. */
void force_route(const char *route);
/* The same for the calls on another context. */
void force_route_on(ht_context *context);
/* Whether the last of those calls took it. */
bool took_route(const char *route);
void assert_route(const char *route);

/* The runner calls this after each case. */
void release_route(void);

#endif
