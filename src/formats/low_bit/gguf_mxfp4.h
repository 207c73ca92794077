/* GGUF's MXFP4: an E8M0 byte, and 16 bytes of E2M1. */
#pragma once

#include "formats/low_bit/fp4.h"

INLINE void load_gguf_mxfp4_codes(u32v codes[RUN_WORDS], strip_block from, int run)
{
    (void)run;
    load_split_nibbles(codes, from, 1);
    e2m1_to_halves(codes);
}

/* Of halves, so 2^(byte - 128), of which the lowest two are subnormal. GGUF has no NaN here. */
INLINE scale_and_min load_gguf_mxfp4_scale(strip_block from, int group)
{
    (void)group;
    i32v byte = byte_at(from, 0);
    return (scale_and_min){.scale = (f32v)max_int((byte - 1) * (1 << 23), (byte + 1) << 21)};
}
