/* Times a step of the example, compares its result with float64, and prints its line. */
#ifndef STEP_H
#define STEP_H

#include <halftile/tensor.h>

typedef struct step {
    const char *name, *call;
    int runs;
    double started, best_seconds;
    double elements, error;
} step;

void print_heading(void);

/* `while (run_again(&step))` times its body a few times, and keeps the best. */
bool run_again(step *current);
/* Leaves what the body has done so far out of its time. */
void restart_clock(step *current);

/* Notes the result's largest error, relative to the exact value, or to the exact result's RMS where
 * that is larger. Frees `exact`. */
void compare(step *current, ht_tensor result, double *exact);

/* Prints the step, and fails if its error passes `bound`. The rate counts `multiply_adds`, or the
 * result's elements where there are none. */
void finish(const step *current, int64_t multiply_adds, double bound);

#endif
