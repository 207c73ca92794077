/* GGUF's MXFP4: an E8M0 byte, and 16 bytes of E2M1. */
#pragma once

#include "formats/low_bit/fp4.h"

INLINE u32v load_gguf_mxfp4_codes(strip_block from, int run, int i)
{
    (void)run;
    return e2m1_to_halves(split_nibbles(from, 1, i));
}

/* Of halves, so 2^(byte - 128), of which the lowest two are subnormal. GGUF has no NaN here. */
INLINE scale_and_min load_gguf_mxfp4_scale(strip_block from, int group)
{
    (void)group;
    i32v byte = byte_at(from, 0);
    return (scale_and_min){.scale = (f32v)max_int((byte - 1) * (1 << 23), (byte + 1) << 21)};
}
