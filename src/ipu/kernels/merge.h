/* The weights by which softmax states are joined: raise the tops by every part, then weigh each. */
#pragma once

#include "core/common.h"
#include "core/kernels.h"

#include <stdalign.h>

enum {
    HT_MERGED_ROWS = 256
};

/* One value a row. Kernels may write all of it, whatever the rows. */
typedef float ht_row_values[HT_MERGED_ROWS];

typedef struct ht_merge_state {
    alignas(HT_CACHE_LINE) ht_row_values tops;
    ht_row_values totals;
    int64_t rows;
} ht_merge_state;

typedef struct ht_merge_kernels {
    void (*start)(ht_merge_state *state, int64_t rows);
    /* tops = max(tops, maxima), and NaN where either is. */
    void (*raise)(ht_merge_state *state, const float *maxima);
    /* weights = exp(maxima - tops), or HT_ABSENT where a maximum is -inf. With `adds`,
     * totals += weights * sums, where NULL `sums` stands for ones. */
    void (*weigh)(ht_merge_state *state, float *weights, const float *maxima, const float *sums,
                  bool adds);
    /* weights /= totals. They become HT_ABSENT in a row that has seen no key. */
    void (*divide)(const ht_merge_state *state, float *weights);
    /* tops + log(totals), where the sums were ones. */
    void (*find_lses)(const ht_merge_state *state, float *lses);
} ht_merge_kernels;
HT_DECLARE_KERNELS(ht_merge_kernels);
