/* Rows for the guards of products. They run from harmless to hostile, so some lie at a guard's
 * edge. None cancels so far that f32 itself would miss. */
#ifndef TESTS_HOSTILE_H
#define TESTS_HOSTILE_H

#include "arrays.h"

enum {
    ROWS = 40
};

/* From 1 in the first row to `last` in the last. */
double severity(int64_t row, double last);

/* RMS, relative to the row's. */
double row_error(array got, array exact, int64_t row);
void assert_row_bound(const ht_tensor *out, array exact, double bound);

/* Some channels of `loud` become huge, and `deaf` gets zeros there. */
void add_ignored_channels(array loud, array deaf, bool grows);
/* Rows that keep less and less of what they share with the weights' rows. */
array nearly_orthogonal_to(array w);
/* Both operands have two values, in the same places, whose products nearly cancel. Rounded to
 * nearest, all the errors would point one way. */
array few_valued_weights(int64_t rows, int64_t most_columns);
array few_valued_rows(array w);

#endif
