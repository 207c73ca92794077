/* GGUF's Q5_0: an f16 scale, a word with each code's fifth bit, and 16 bytes of nibbles. */
#pragma once

#include "formats/low_bit/q8_0.h"

INLINE void load_q5_0_codes(u32v codes[RUN_WORDS], strip_block from, int run)
{
    (void)run;
    load_split_nibbles(codes, from, 6);
    u32v fifths = word_at(from, 2);
    /* The product has bit j of a nibble at bit 4 of byte j, and carries nothing. */
    UNROLLED_FOR (i, RUN_WORDS)
        codes[i] |= (fifths >> 4 * i & 15) * 0x02040810 & 0x10101010;
}

INLINE scale_and_min load_q5_0_scale(strip_block from, int group)
{
    return load_q8_0_scale(from, group);
}
