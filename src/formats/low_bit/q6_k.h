/* GGUF's Q6_K: 128 bytes of nibbles, 64 with each code's top two bits, 16 signed scales, and an f16
 * factor. Each half of the first two serves four runs. */
#pragma once

#include "formats/low_bit/block.h"

INLINE u32v load_q6_k_codes(strip_block from, int run, int i)
{
    u32v low = word_at(from, run / 4 * 64 + run % 2 * RUN + 4 * i);
    u32v high = word_at(from, 128 + run / 4 * RUN + 4 * i);
    return nibbles(low, run / 2 % 2) | (move_bit(high, run % 4 * 2, 4) & 0x30303030);
}

INLINE scale_and_min load_q6_k_scale(strip_block from, int group)
{
    i32v scale = (i32v)(word_at(from, 192 + group / 4 * 4) << (24 - group % 4 * 8)) >> 24;
    return (scale_and_min){.scale = f16_at(from, 208) * to_float(scale)};
}
