/* What a format's file supplies:
 *
 *     INLINE u32v load_<file>_codes(strip_block from, int run, int i)
 *
 * for codes 4i to 4i + 3 of one of a block's runs, a byte each. If its blocks hold their scales,
 * also
 *
 *     INLINE scale_and_min load_<file>_scale(strip_block from, int group)
 *
 * Each lane has a row of its own, so these read as if they were written for a single row. */
#pragma once

#include "formats/low_bit/table.h"
#include "simd/simd.h"

enum {
    RUN = HT_RUN,
    RUN_WORDS = RUN / 4
};

/* The bytes of LANES rows, transposed in words. Where a block is shorter than a run, it is all of
 * the run's blocks. */
typedef struct {
    const char *words;
    int start; /* in bytes along a row; a constant once inlined */
} strip_block;

typedef struct {
    f32v scale, min;
} scale_and_min;

/* Without the bytes that would come from the next word. */
INLINE u32v rest_of_word(strip_block from, int byte)
{
    byte += from.start;
    return (u32v)load(from.words + byte / 4 * VECTOR_BYTES) >> byte % 4 * 8;
}

INLINE u32v word_at(strip_block from, int byte)
{
    int skipped = (from.start + byte) % 4;
    u32v low = rest_of_word(from, byte - skipped);
    if (skipped == 0)
        return low;
    return low >> 8 * skipped | rest_of_word(from, byte - skipped + 4) << (32 - 8 * skipped);
}

INLINE i32v byte_at(strip_block from, int byte)
{
    return (i32v)(rest_of_word(from, byte) & 0xFF);
}

/* At an even byte. */
INLINE f32v f16_at(strip_block from, int byte)
{
    int skipped = (from.start + byte) % 4;
    u32v high = rest_of_word(from, byte - skipped) << (skipped ? 0 : 16);
    return widen_f16(narrow_high_halves((u32v[]){high, high}));
}

/* Of each byte: the low ones for half 0, and the high for half 1. */
INLINE u32v nibbles(u32v word, int half)
{
    return word >> 4 * half & 0x0F0F0F0F;
}

/* Shifts a word so that one of its bits lands on another. */
INLINE u32v move_bit(u32v word, int from, int to)
{
    return from > to ? word >> (from - to) : word << (to - from);
}

/* GGUF's order in 16 bytes: the low nibbles are the first 16 codes, and the high the rest. */
INLINE u32v split_nibbles(strip_block from, int byte, int i)
{
    return nibbles(word_at(from, byte + i % 4 * 4), i / 4);
}
