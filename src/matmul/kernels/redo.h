/* The slow way, for sums that a kernel has marked by leaving them not finite.
 *
 * Fast kernels sum codes and scale them afterwards, so a sum can leave f32's range where that of
 * the true values does not. Only marked sums are replaced, so none depends on its neighbours. */
#pragma once

#include "matmul/engines/engine.h"

enum {
    HT_REDO_SCRATCH_BYTES = HT_STAGING_BYTES + 80 * 1024
};

typedef struct ht_redo_kernels {
    bool (*has_marks)(const float *sums, int64_t pitch, int64_t rows, int64_t columns);
    /* sums[x->rows][w->rows], in f32 from the scaled values. */
    void (*redo)(float *sums, int64_t pitch, const ht_matrix *x, const ht_weight_matrix *w,
                 void *scratch);
} ht_redo_kernels;
HT_DECLARE_KERNELS(ht_redo_kernels);
