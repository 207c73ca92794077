/* Finds the rows whose rounded slices may miss their bound. It judges each row on each block of
 * columns, so that neither other rows nor the cuts between tasks matter.
 *
 * If the errors of x bear no relation to the weights, a block's squared error is about
 *
 *     the sum over groups of  noise, the mean square of the row's errors
 *                           * energy, the sum of the squares of the block's weights
 *
 * A finer slice is held to K times that, and rows that start with two or more to the product of the
 * squared norms of their errors and the weights. The error can pass neither. One slice is held to a
 * margin for chance, which is wider where a few columns have most of the energy, or columns are
 * alike. And its true error is measured on a few probes, which are sums of real columns with mixed
 * signs. That finds errors which add up because they are related to the weights. The probes leave
 * most columns out, so errors that lean one way or repeat are also taken to meet weights that do
 * the same. */
#pragma once

#include "formats/kernels/matrix.h"
#include "formats/low_bit/matrix.h"
#include "matmul/kernels/row_energy.h"

enum {
    HT_GUARDED_COLUMNS = 64,
    HT_MOST_DEPTH_PER_COLUMN = 8, /* for one slice */
    HT_PROBES = 8,
    HT_LONGEST_PERIOD = 32,
    HT_PROBE_SCRATCH_BYTES = 68 * 1024
};

/* One part of each probe. They are made in order. */
typedef struct ht_probes {
    float weights[HT_PROBES][HT_PART];
    float energies[HT_PART_GROUPS]; /* of all of them together, in the finest groups */
    /* Over the parts so far: the dot of each with the next, and the sum of the energies. */
    float dots[HT_PROBES], energy;
} ht_probes;

/* One row's errors, over the parts so far. */
typedef struct ht_row_error {
    float probed[HT_PROBES];
    float expected;                           /* for the sum of their squares */
    float folded[HT_LONGEST_PERIOD], squares; /* sums of those a period apart, and of all squares */
    float margin; /* that the probes and the periods call for, after the last part */
    bool has_any;
} ht_row_error;

/* A block's weights. For one slice the engine leaves a vector for each of x's groups, and then as
 * many vectors of zeros as one has lanes. Adding them up leaves a float for each. */
typedef struct ht_energies {
    float *groups;                     /* NULL for more slices */
    float columns[HT_GUARDED_COLUMNS]; /* then the sums of each group's mean square, at worst */
    float total;                       /* of the columns' */
    float margin_for_chance;
} ht_energies;

typedef struct ht_guarded_rows {
    int64_t groups;
    int group;
    float *noise; /* [row][group] */
    ht_row_error *errors;
    bool is_probed;
    float bound; /* on a row's RMS error, relative to its RMS */
} ht_guarded_rows;

typedef struct ht_guarded_block {
    const float *sums; /* [row][HT_GUARDED_COLUMNS] */
    int64_t columns;
    const ht_energies *w;
    ht_addends addends;
} ht_guarded_block;

typedef struct ht_slice_guard_kernels {
    /* Each from `terms` rows, at most HT_PROBES, of a window that is one part deep and at least a
     * block tall. */
    void (*make_probes)(ht_probes *to, const ht_low_bit_window *w, int64_t terms, void *scratch);
    /* For a row's errors in the part from `column` on, as add_rows leaves them, and its first
     * slice's step. */
    void (*measure)(const ht_guarded_rows *x, int64_t row, int64_t column, const float *errors,
                    int64_t count, float step, const ht_probes *probes);
    void (*add_up_energies)(ht_energies *w, int64_t groups, int64_t columns);
    /* Of a list of rows. Returns how many are left. */
    int64_t (*keep_doubtful)(int64_t *rows, int64_t count, const ht_guarded_rows *x,
                             const ht_guarded_block *block);
} ht_slice_guard_kernels;
HT_DECLARE_KERNELS(ht_slice_guard_kernels);
