/* Copies low-bit weights into strips. */
#pragma once

#include "core/call.h"
#include "formats/low_bit/matrix.h"

typedef struct ht_strip_packing {
    int target;
    const ht_low_bit *from, *to;
    int64_t strips; /* of a matrix */
    size_t bytes;
} ht_strip_packing;

ht_status ht_reserve_strip_packing(ht_call *call, ht_strip_packing *packing, const ht_low_bit *w);
/* Into the packing's `bytes` of memory. */
void ht_pack_strips(const ht_call *call, ht_strip_packing *packing, ht_low_bit *packed,
                    char *memory);

/* `codes` are [..., rows, bytes], with a row's bytes side by side. */
void ht_unpack_strips(const ht_tensor *codes, const ht_low_bit *packed);
