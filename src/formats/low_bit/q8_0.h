/* GGUF's Q8_0: an f16 scale, and 32 signed bytes. */
#pragma once

#include "formats/low_bit/int8.h"

INLINE u32v load_q8_0_codes(strip_block from, int run, int i)
{
    return load_int8_codes((strip_block){from.words, from.start + 2}, run, i);
}

INLINE scale_and_min load_q8_0_scale(strip_block from, int group)
{
    (void)group;
    return (scale_and_min){.scale = f16_at(from, 0)};
}
