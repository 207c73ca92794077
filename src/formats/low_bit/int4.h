/* int4: two codes to a byte, the first in the low half. */
#pragma once

#include "formats/low_bit/block.h"

INLINE void load_int4_codes(u32v codes[RUN_WORDS], strip_block from, int run)
{
    UNROLLED_FOR (i, RUN_WORDS)
        codes[i] = nibbles(word_at(from, RUN / 2 * run + i / 2 * 4), i % 2);
}
