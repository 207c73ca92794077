/* GGUF's Q4_0: an f16 scale, and 16 bytes of nibbles. */
#pragma once

#include "formats/low_bit/q8_0.h"

INLINE void load_q4_0_codes(u32v codes[RUN_WORDS], strip_block from, int run)
{
    (void)run;
    load_split_nibbles(codes, from, 2);
}

INLINE scale_and_min load_q4_0_scale(strip_block from, int group)
{
    return load_q8_0_scale(from, group);
}
