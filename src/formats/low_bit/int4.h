/* int4: two codes to a byte, the first in the low half. */
#pragma once

#include "formats/low_bit/block.h"

INLINE u32v load_int4_codes(strip_block from, int run, int i)
{
    return nibbles(word_at(from, RUN / 2 * run + i / 2 * 4), i % 2);
}
