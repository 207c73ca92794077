/* The softmax of rows of scores. */
#pragma once

#include "core/kernels.h"
#include "formats/rows.h"

/* A scale is its sign times its size. Working from the top score before the size is applied keeps
 * the differences exact, however large the scores. */
typedef struct ht_score_scale {
    float sign; /* -1, 0 or 1 */
    float size; /* positive */
} ht_score_scale;

typedef struct ht_softmax_kernels {
    /* Raises each row's top to its largest visible sign * score, or to NaN if it has one. */
    void (*find_tops)(float *tops, const ht_rows *scores, int64_t rows, int64_t columns,
                      ht_score_scale scale);
    /* Writes exp(size * (sign * score - top)), and adds each row's sum to `sums`. */
    void (*exponentiate)(const ht_destination *to, double *sums, const ht_rows *scores,
                         const float *tops, ht_score_scale scale);
} ht_softmax_kernels;
HT_DECLARE_KERNELS(ht_softmax_kernels);
