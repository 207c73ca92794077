/* GGUF's Q6_K: 128 bytes of nibbles, 64 with each code's top two bits, 16 signed scales, and an f16
 * factor. Each half of the first two serves four runs. */
#pragma once

#include "formats/low_bit/block.h"

INLINE void load_q6_k_codes(u32v codes[RUN_WORDS], strip_block from, int run)
{
    int half = run / 4;
    UNROLLED_FOR (i, RUN_WORDS) {
        u32v low = word_at(from, 64 * half + run % 2 * RUN + 4 * i);
        u32v high = word_at(from, 128 + RUN * half + 4 * i);
        codes[i] = nibbles(low, run / 2 % 2) | (move_bit(high, run % 4 * 2, 4) & 0x30303030);
    }
}

INLINE scale_and_min load_q6_k_scale(strip_block from, int group)
{
    i32v scale = (i32v)(word_at(from, 192 + group / 4 * 4) << (24 - group % 4 * 8)) >> 24;
    return (scale_and_min){.scale = f16_at(from, 208) * to_float(scale)};
}
