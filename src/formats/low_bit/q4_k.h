/* GGUF's Q4_K: two f16 factors, 12 bytes with a six-bit scale and min for each of eight runs, and
 * 128 bytes of nibbles. */
#pragma once

#include "formats/low_bit/block.h"

/* Each 32 bytes hold two runs: one in their low nibbles, and the next in their high ones. */
INLINE u32v load_k_nibbles(strip_block from, int byte, int run, int i)
{
    return nibbles(word_at(from, byte + run / 2 * RUN + 4 * i), run % 2);
}

INLINE u32v load_q4_k_codes(strip_block from, int run, int i)
{
    return load_k_nibbles(from, 16, run, i);
}

/* The first four runs have the low six bits of a word's bytes. The others have its top two, above
 * a nibble of the third word. */
INLINE f32v six_bits(strip_block from, int run, int is_min)
{
    u32v first = word_at(from, 4 + 4 * is_min);
    u32v four = run < 4 ? first & 0x3F3F3F3F
                        : nibbles(word_at(from, 12), is_min) | (first >> 2 & 0x30303030);
    return to_float((i32v)(four >> run % 4 * 8 & 0xFF));
}

INLINE scale_and_min load_q4_k_scale(strip_block from, int group)
{
    return (scale_and_min){f16_at(from, 0) * six_bits(from, group, false),
                           f16_at(from, 2) * six_bits(from, group, true)};
}
