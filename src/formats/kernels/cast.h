/* Moves dense rows from any type to any other. */
#pragma once

#include "core/kernels.h"
#include "formats/rows.h"

typedef struct ht_cast_kernels {
    /* It also writes HT_I8. */
    void (*cast)(const ht_destination *to, const ht_rows *from);
    /* A cast to f32 with less to set up, which also reads HT_E8M0, HT_BOOL, HT_I8 and HT_U8. */
    void (*decode)(float *to, int64_t pitch, const ht_rows *from, int64_t rows, int64_t columns);
} ht_cast_kernels;
HT_DECLARE_KERNELS(ht_cast_kernels);
