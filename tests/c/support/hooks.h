/* An allocator and an executor for a context, which watch what it asks of them. */
#ifndef TESTS_HOOKS_H
#define TESTS_HOOKS_H

#include <halftile/halftile.h>

typedef struct ledger {
    _Atomic int requests, live;
    _Atomic size_t bytes, peak;
    int failing_request; /* counted from 1; 0 for none */
    bool keeps_failing;  /* so do the requests after it */
    _Atomic bool misaligned;
} ledger;

/* Its memory comes filled with NaN, which shows if scratch is read before it is written. */
ht_allocator booked_allocator(ledger *book);
/* All was given back, and every request was well formed. */
void assert_settled(const ledger *book);

/* Runs its tasks backwards on the calling thread, so tasks that waited for others would hang. It
 * raises `*widest` to the most tasks that it has been given at once. */
ht_executor backwards_executor(size_t *widest);

#endif
