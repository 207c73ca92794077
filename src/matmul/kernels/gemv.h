/* GEMV: a few rows of x times weights, at the speed of memory. The weights are read once, where
 * they lie, and decoded in registers.
 *
 * In these kernels, rows and columns are those of w [N, K]: its columns run along the depth. */
#pragma once

#include "matmul/kernels/redo.h"

enum {
    HT_GEMV_ROWS = 24,                 /* of x, that share one reading of w */
    HT_GEMV_BAND = 2048,               /* rows of w, likewise */
    HT_GEMV_SCRATCH_BYTES = 560 * 1024 /* for any shape, and enough to redo sums in */
};

/* sums[x->rows][w->rows] = x times the transpose of w. A sum's bits do not depend on what other
 * rows of x or of w hold, nor on a finite weight that meets a zero. */
typedef struct ht_gemv {
    float *sums;
    int64_t pitch;
    const ht_matrix *x;
    const ht_weight_matrix *w;
    int64_t all_rows;   /* of the weights that w is a band of */
    bool x_is_bf16;     /* its values are; then subnormals may flush */
    bool x_may_be_tiny; /* so a product could underflow before its scale reaches it */
    int64_t as_if_rows; /* the sums take the order that so many rows would, if x has fewer */
} ht_gemv;

/* Whether it may leave some sums marked for redoing. */
static inline bool ht_gemv_marks_sums(const ht_weight_matrix *w)
{
    return w->codes.scales.data || ht_is_fp8(w->codes.dtype);
}

typedef struct ht_gemv_kernels {
    /* It looks only at the format, strides and blocks, so it says the same of every band. */
    bool (*accepts)(const ht_weight_matrix *w);
    /* For at most HT_GEMV_ROWS and HT_GEMV_BAND. */
    void (*multiply)(const ht_gemv *product, void *scratch);
    /* For rows of f32 and any matrix that is not empty, with no sums left marked. */
    void (*multiply_floats)(float *sums, int64_t sums_pitch, const float *x, int64_t x_pitch,
                            int64_t rows, const ht_matrix *w, void *scratch);
} ht_gemv_kernels;
HT_DECLARE_KERNELS(ht_gemv_kernels);
