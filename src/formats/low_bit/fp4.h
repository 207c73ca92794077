/* MXFP4 and NVFP4: E2M1 numbers that lie as int4's codes do. They differ only in their scales. */
#pragma once

#include "formats/low_bit/int4.h"

/* Twice each value, plus 12. */
INLINE u32v e2m1_to_halves(u32v codes)
{
    static const uint8_t halves[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return (u32v)look_up_nibbles(halves, (u8v)codes);
}

INLINE u32v load_fp4_codes(strip_block from, int run, int i)
{
    return e2m1_to_halves(load_int4_codes(from, run, i));
}
