/* Writes low-bit weights, a strip at a time. low_bit/matrix.h has the words. */
#pragma once

#include "formats/kernels/matrix.h"
#include "formats/low_bit/matrix.h"

typedef struct ht_low_bit_writer {
    int64_t lanes;
    /* Both take the values for one strip, and a vector of scratch for each of their columns. */

    /* The bits of the largest magnitude, where NaN is above infinity. */
    uint32_t (*find_peak)(const ht_matrix *values, void *scratch);
    /* The codes of up to HT_PART_GROUPS whole groups of finite values. Any tensor scale is given,
     * and is a power of two unless the scales and zeros are given too. */
    void (*write)(const ht_low_bit_window *to, const ht_matrix *values, bool given_scales,
                  void *scratch);
} ht_low_bit_writer;
HT_DECLARE_KERNELS(ht_low_bit_writer);
