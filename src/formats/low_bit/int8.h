/* int8 and uint8: a byte each. */
#pragma once

#include "formats/low_bit/block.h"

INLINE u32v load_uint8_codes(strip_block from, int run, int i)
{
    return word_at(from, RUN * run + 4 * i);
}

INLINE u32v load_int8_codes(strip_block from, int run, int i)
{
    return load_uint8_codes(from, run, i) ^ 0x80808080;
}
