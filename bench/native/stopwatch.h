/* What the stopwatch shares with the other instruments. */
#ifndef BENCH_STOPWATCH_H
#define BENCH_STOPWATCH_H

#include <halftile/context.h>

/* Timed calls use it in place of their own, unless it is NULL. */
extern ht_context *bench_lent;

int64_t bench_now(void); /* in nanoseconds */

#endif
