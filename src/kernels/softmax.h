/* The softmax of rows of scores, and the weights by which softmax states are joined. */
#ifndef HT_KERNELS_SOFTMAX_H
#define HT_KERNELS_SOFTMAX_H

#include "kernels/rows.h"
#include "kernels/table.h"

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

    /* tops = max(tops, maxima), and NaN where either is. */
    void (*raise)(float *tops, const float *maxima, int64_t count);
    /* weights = exp(maxima - tops), or HT_ABSENT where a maximum is -inf. Unless it is NULL,
     * totals += weights * sums, with NULL `sums` standing for ones. */
    void (*weigh)(float *weights, float *totals, const float *maxima, const float *sums,
                  const float *tops, int64_t count);
    /* weights /= totals. They become HT_ABSENT in a row that has seen no key. */
    void (*divide)(float *weights, const float *totals, int64_t count);
    /* tops += log(totals), for totals of weights. The top of a row that has seen no key stays -inf.
     */
    void (*add_logarithms)(float *tops, const float *totals, int64_t count);
} ht_softmax_kernels;
HT_DECLARE_KERNELS(ht_softmax_kernels);

#endif
