/* From FP8 to 16 bits without going through the encoder: by a table of results, where the
 * instruction set can look bytes up. */
#pragma once

#include "core/kernels.h"
#include "formats/rows.h"

/* Elements that repay the making of a table. */
enum {
    HT_WORTH_A_TABLE = 512
};

typedef struct ht_widen_kernels {
    /* Casts FP8 codes times `scale`. False, with nothing written, where it has no quicker way. */
    bool (*widen)(const ht_destination *to, const ht_rows *from, float scale);
} ht_widen_kernels;
HT_DECLARE_KERNELS(ht_widen_kernels);
