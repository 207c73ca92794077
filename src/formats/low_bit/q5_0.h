/* GGUF's Q5_0: an f16 scale, a word with each code's fifth bit, and 16 bytes of nibbles. */
#pragma once

#include "formats/low_bit/q8_0.h"

INLINE u32v load_q5_0_codes(strip_block from, int run, int i)
{
    (void)run;
    /* The product has bit j of a nibble at bit 4 of byte j, and carries nothing. */
    u32v fifths = (rest_of_word(from, 2 + i / 2) >> i % 2 * 4 & 15) * 0x02040810;
    return split_nibbles(from, 6, i) | (fifths & 0x10101010);
}

INLINE scale_and_min load_q5_0_scale(strip_block from, int group)
{
    return load_q8_0_scale(from, group);
}
