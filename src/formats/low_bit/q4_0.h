/* GGUF's Q4_0: an f16 scale, and 16 bytes of nibbles. */
#pragma once

#include "formats/low_bit/q8_0.h"

INLINE u32v load_q4_0_codes(strip_block from, int run, int i)
{
    (void)run;
    return split_nibbles(from, 2, i);
}

INLINE scale_and_min load_q4_0_scale(strip_block from, int group)
{
    return load_q8_0_scale(from, group);
}
