/* Writes low-bit weights, a strip at a time. low_bit/matrix.h has the words. */
#pragma once

#include "formats/kernels/matrix.h"
#include "formats/low_bit/matrix.h"

typedef struct ht_low_bit_writer {
    int64_t lanes;
    /* Both take the values for one strip, and a vector of scratch for each of their columns. */

    /* The bits of the largest magnitude, where NaN is above infinity. */
    uint32_t (*find_peak)(const ht_matrix *values, void *scratch);
    /* Codes, scales and any zeros, for whole groups of finite values. The window has at most
     * HT_PART_GROUPS of them. `tensor_scale` is a power of two. */
    void (*write)(const ht_low_bit_window *to, const ht_matrix *values, float tensor_scale,
                  void *scratch);
} ht_low_bit_writer;
HT_DECLARE_KERNELS(ht_low_bit_writer);
