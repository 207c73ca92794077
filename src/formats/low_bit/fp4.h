/* MXFP4 and NVFP4: E2M1 numbers that lie as int4's codes do. They differ only in their scales. */
#pragma once

#include "formats/low_bit/int4.h"

/* Twice each value, plus 12. */
INLINE void e2m1_to_halves(u32v codes[RUN_WORDS])
{
    static const uint8_t halves[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    UNROLLED_FOR (i, RUN_WORDS)
        codes[i] = (u32v)look_up_nibbles(halves, (u8v)codes[i]);
}

INLINE void load_fp4_codes(u32v codes[RUN_WORDS], strip_block from, int run)
{
    load_int4_codes(codes, from, run);
    e2m1_to_halves(codes);
}
