/* Products of a few rows, which run at the speed of memory: w is read once, where it lies, and
 * decoded in registers. */
#ifndef HT_MATMUL_KERNELS_GEMV_H
#define HT_MATMUL_KERNELS_GEMV_H

#include "formats/kernels/matrix.h"

/* For any shape. It must start on a cache line. */
enum {
    HT_FEW_ROWS_SCRATCH_BYTES = 356 * 1024
};

typedef struct ht_few_rows {
    const float *values;
    int64_t pitch, rows;
    bool is_bf16;     /* exactly; then subnormals may flush */
    bool may_be_tiny; /* so that products with the codes of w could underflow */
} ht_few_rows;

/* Of weights that w is some rows of. */
typedef struct ht_band {
    int64_t all_rows;
    int64_t panel_bytes; /* 0 unless they are packed */
} ht_band;

typedef struct ht_few_rows_kernels {
    /* sums[rows][w->rows] = x[rows][w->columns] times the transpose of w, in f32. Pitches are in
     * floats. It is fast where either axis of w is dense. A row's bits do not depend on the values
     * in other rows, nor on a finite element of w that meets a zero. */
    void (*multiply)(float *sums, int64_t sums_pitch, const float *x, int64_t x_pitch, int64_t rows,
                     const ht_matrix *w, void *scratch);
    /* The same for a band of weights. No sum depends on where the band begins or ends. */
    void (*multiply_weights)(float *sums, int64_t sums_pitch, const ht_few_rows *x,
                             const ht_matrix *w, ht_band band, void *scratch);
} ht_few_rows_kernels;
HT_DECLARE_KERNELS(ht_few_rows_kernels);

#endif
