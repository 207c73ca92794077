/* GGUF's Q5_K: as Q4_K, with 32 more bytes before the nibbles. Their bit j is run j's fifth. */
#pragma once

#include "formats/low_bit/q4_k.h"

INLINE u32v load_q5_k_codes(strip_block from, int run, int i)
{
    return load_k_nibbles(from, 48, run, i) |
           (move_bit(word_at(from, 16 + 4 * i), run, 4) & 0x10101010);
}

INLINE scale_and_min load_q5_k_scale(strip_block from, int group)
{
    return load_q4_k_scale(from, group);
}
