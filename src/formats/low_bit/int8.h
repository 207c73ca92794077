/* int8 and uint8: a byte each. */
#pragma once

#include "formats/low_bit/block.h"

INLINE void load_uint8_codes(u32v codes[RUN_WORDS], strip_block from, int run)
{
    UNROLLED_FOR (i, RUN_WORDS)
        codes[i] = word_at(from, RUN * run + 4 * i);
}

INLINE void load_int8_codes(u32v codes[RUN_WORDS], strip_block from, int run)
{
    load_uint8_codes(codes, from, run);
    UNROLLED_FOR (i, RUN_WORDS)
        codes[i] ^= 0x80808080;
}
