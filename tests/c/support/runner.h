/* Runs a program's tests under cmocka, once for each instruction set. tests/README.md lists the
 * arguments and environment variables. */
#ifndef TESTS_RUNNER_H
#define TESTS_RUNNER_H

#include <halftile/halftile.h>

/* The context under test, and one with a single thread on the plainest target that was built. */
extern ht_context *target, *baseline;
/* Which of its test's cases is running, from 0. */
extern int case_index;

typedef struct test {
    const char *name;
    void (*body)(void);
    int cases;
    bool sampled; /* HALFTILE_TEST_EFFORT scales the cases */
} test;

/* clang-format off */
#define ONCE(body) {#body, body, 1, false}
#define EACH(body, cases) {#body, body, cases, false}
#define RANDOM(body, cases) {#body, body, cases, true}
/* clang-format on */

/* These return main's exit status. The second serves tests that no kernel takes part in. */
int run_on_every_target(const test *tests, int count, int argc, char **argv);
int run_on_one_target(const test *tests, int count, int argc, char **argv);

/* Their parts, for a fuzzer. */
ht_context *open_target(const char *isa, int threads);
void run_case(void (*body)(void));

/* Adds to the description that is printed if the case fails or crashes. */
__attribute__((format(printf, 1, 2))) void note(const char *format, ...);
__attribute__((format(printf, 1, 2))) _Noreturn void fail_case(const char *format, ...);
_Noreturn void skip_test(const char *reason);

/* On the instruction set under test. The caller destroys it. */
ht_context *new_context(ht_context_options options);
ht_context *context_with_threads(int threads);

/* Runs checks in a forked process, which must end within a minute. */
void in_child(void (*checks)(void *), void *argument);

bool is_emulated(void);
/* qemu 7's F16C obeys the flush-to-zero modes, which processors ignore there. */
void skip_where_qemu_flushes_f16(void);

#endif
