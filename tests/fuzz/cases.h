/* Bodies that draw one use of the C interface and check it. The fuzzer steers their choices, and
 * test_any_call runs them from seeds. */
#ifndef FUZZ_CASES_H
#define FUZZ_CASES_H

/* Any operation, on a context of its own. */
void any_call(void);
/* A chain of the helpers that make views. */
void any_view(void);
/* Shapes, types and contexts. */
void any_query(void);

#endif
