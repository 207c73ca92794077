/* Checked calls, and comparisons with a reference. */
#ifndef TESTS_CHECKS_H
#define TESTS_CHECKS_H

#include "arrays.h"

/* The call must succeed. */
#define MUST(call) assert_succeeded((call), #call)

/* It must also change no guarded byte outside the results, which are given as pointers. */
#define RUN(call, ...)                                                                             \
    (remember_memory(), MUST(call), assert_wrote_only((const ht_tensor *[]){__VA_ARGS__, NULL}))

/* The call must give the status, write nothing, and leave a message that holds each of the words.
 * "a|b" accepts either. */
#define REFUSE(call, status, ...)                                                                  \
    (remember_memory(), assert_refused((call), #call, status, (const char *[]){__VA_ARGS__, NULL}))

void assert_succeeded(ht_status status, const char *call);
void assert_refused(ht_status status, const char *call, ht_status expected,
                    const char *const *words);

#define NEAREST ((ht_rounding){0})

/* Each element must be the rounding of some value within `slack` of `exact`. A stochastic stream
 * must stand where the call left it, and each element must have used its own bits. */
void assert_rounded(const ht_tensor *result, array exact, array slack, ht_rounding rounding);
/* The same, with no slack and the default rounding. */
void assert_values(const ht_tensor *result, array exact);
/* Within `relative` times each value. */
void assert_close(const ht_tensor *result, array exact, double relative);
void assert_same_bits(const ht_tensor *a, const ht_tensor *b);
/* `bytes` come from bytes_of. */
void assert_has_bytes(const ht_tensor *tensor, const char *bytes);

/* Applies an activation to `exact`, and widens `slack` by what is promised for a result's type. */
void activate_reference(ht_activation activation, ht_dtype type, array exact, array slack);

#endif
