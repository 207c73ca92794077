/* The slow way, for sums that a kernel has marked by leaving them not finite.
 *
 * Fast kernels sum codes and scale them afterwards, so a sum can leave f32's range where that of
 * the true values does not. Only marked sums are replaced, so none depends on its neighbours. */
#pragma once

#include "matmul/engines/engine.h"
#include "matmul/kernels/row_energy.h"

enum {
    HT_REDO_SCRATCH_BYTES = HT_STAGING_BYTES + 80 * 1024
};

/* A guarded engine's sums for one panel, and what the epilogue will do to them. */
typedef struct ht_noisy_sums {
    float *sums; /* [row][panel_width] */
    const double *noise;
    int64_t rows, columns;
    ht_addends addends;
} ht_noisy_sums;

typedef struct ht_redo_kernels {
    /* Marks each row whose errors may pass 2^-9 of its results, or that has a mark already. Where
     * every panel of a row is within that, the whole row is. Returns whether it marked any. */
    bool (*mark_noisy_rows)(const ht_noisy_sums *panel);
    bool (*has_marks)(const float *sums, int64_t pitch, int64_t rows, int64_t columns);
    /* sums[x->rows][w->rows], in f32 from the scaled values. */
    void (*redo)(float *sums, int64_t pitch, const ht_matrix *x, const ht_weight_matrix *w,
                 void *scratch);
} ht_redo_kernels;
HT_DECLARE_KERNELS(ht_redo_kernels);
