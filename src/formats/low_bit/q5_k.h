/* GGUF's Q5_K: as Q4_K, with 32 more bytes before the nibbles. Their bit j is run j's fifth. */
#pragma once

#include "formats/low_bit/q4_k.h"

INLINE void load_q5_k_codes(u32v codes[RUN_WORDS], strip_block from, int run)
{
    load_k_nibbles(codes, from, 48, run);
    UNROLLED_FOR (i, RUN_WORDS)
        codes[i] |= move_bit(word_at(from, 16 + 4 * i), run, 4) & 0x10101010;
}

INLINE scale_and_min load_q5_k_scale(strip_block from, int group)
{
    return load_q4_k_scale(from, group);
}
