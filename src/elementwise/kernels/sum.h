/* The weighted sum behind scaled add, reduce and the merges. */
#pragma once

#include "core/kernels.h"
#include "formats/rows.h"

#include <halftile/base.h>

enum {
    HT_MOST_TERMS = 9 /* eight partials and a bias */
};

/* A row with this weight, sign and all, is not read. */
#define HT_ABSENT (-0.0F)

typedef struct ht_term {
    ht_rows values;
    bool repeats; /* each row's first value serves for all its columns */
    bool cycles;  /* or its first HT_PANEL_WIDTH values do, in turn; they are f32 */
    float weight;
    const float *row_weights; /* in place of `weight`, unless NULL; only these can be HT_ABSENT */
} ht_term;

typedef struct ht_sum_kernels {
    /* Adds the terms in order. `for_f32` is the activation's. If the weights make it a mean,
     * `largest` may be that of the result's type, which rounding errors then never pass; else 0. */
    void (*sum)(const ht_destination *to, const ht_term *terms, int count, ht_activation activation,
                bool for_f32, float largest);
} ht_sum_kernels;
HT_DECLARE_KERNELS(ht_sum_kernels);
