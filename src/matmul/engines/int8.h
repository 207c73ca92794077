/* Dots of bytes: the unsigned codes of low-bit weights, which stay exact, times slices of x. Its
 * operands are strips rather than panels, so it has a loop nest of its own, in sliced.h. */
#pragma once

#include "matmul/kernels/slice_guard.h"
#include "matmul/kernels/slices.h"

enum {
    HT_INT8_SCRATCH_BYTES = 160 * 1024
};

typedef struct ht_sliced_rows {
    ht_slicing how;
    ht_sliced_part *parts;
} ht_sliced_rows;

/* Some rows of x times at most HT_GUARDED_COLUMNS whole rows of w. */
typedef struct ht_int8_block {
    float *sums; /* [row][HT_GUARDED_COLUMNS], to add to */
    const ht_sliced_rows *x;
    ht_low_bit_window w;
    ht_energies *energies; /* to measure, or NULL */
} ht_int8_block;

typedef struct ht_int8_engine {
    int64_t lanes;
    int first_slices;                            /* that it multiplies as it decodes */
    int (*slice_cost)(ht_low_bit_format format); /* see tuning.h */
    ht_slicing (*slicing_for)(const ht_low_bit *w, int slices, int64_t rows);
    /* A sum that is in doubt is left not finite. */
    void (*multiply)(const ht_int8_block *block, void *scratch);
} ht_int8_engine;
HT_DECLARE_DOT_KERNELS(ht_int8_engine);
