#include "step.h"
#include "exact.h"
#include "support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define RUNS 8

void print_heading(void)
{
    printf("%-30s %-17s %8s %17s %8s %8s\n", "step", "call", "ms", "rate", "error", "bound");
}

bool run_again(step *current)
{
    double elapsed = seconds() - current->started;
    current->best_seconds = current->runs ? fmin(current->best_seconds, elapsed) : INFINITY;
    restart_clock(current);
    return current->runs++ < RUNS;
}

void restart_clock(step *current)
{
    current->started = seconds();
}

void compare(step *current, ht_tensor result, double *exact)
{
    int64_t count = element_count(result);
    double *values = exact_values(result), squares = 0;
    for (int64_t i = 0; i < count; i++)
        squares += exact[i] * exact[i];
    double rms = sqrt(squares / (double)count);
    for (int64_t i = 0; i < count; i++) {
        double error = fabs(values[i] - exact[i]) / fmax(fabs(exact[i]), rms);
        current->error = fmax(current->error, isnan(error) ? INFINITY : error);
    }
    current->elements += (double)count;
    free(values);
    free(exact);
}

void finish(const step *current, int64_t multiply_adds, double bound)
{
    double work = multiply_adds ? 2 * (double)multiply_adds : current->elements;
    printf("%-30s %-17s %8.3f %8.1f %-8s %8.1e %8.1e\n", current->name, current->call,
           current->best_seconds * 1e3, work / current->best_seconds / 1e9,
           multiply_adds ? "GFLOP/s" : "Gelem/s", current->error, bound);
    fflush(stdout);
    if (current->error > bound)
        fail("%s is out of bounds", current->name);
}
