/* Chooses scales. */
#pragma once

#include "formats/kernels/matrix.h"

typedef struct ht_scale_rule {
    float largest; /* of the codes' type */
    bool power_of_two;
} ht_scale_rule;

typedef struct ht_quantize_kernels {
    /* `maxima` has one float for each scale of `scaled`, which gives the shape and the blocks. Each
     * is raised to the largest finite magnitude of its block of `x`. Where `scaled` is of HT_I8,
     * which has no code for them, NaN and infinity raise it to infinity. */
    void (*find_maxima)(float *maxima, int64_t pitch, const ht_rows *x, const ht_matrix *scaled);
    /* `maxima` has nothing between its rows, and is overwritten. Infinity makes a scale of NaN. */
    void (*write_scales)(const ht_matrix *scales, float *maxima, ht_scale_rule rule);
} ht_quantize_kernels;
HT_DECLARE_KERNELS(ht_quantize_kernels);
