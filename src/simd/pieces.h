/* Part of a vector, for instruction sets with no good masked move. It goes in pieces of 16, 8, 4, 2
 * and 1 bytes. */
#pragma once

#include "simd/types.h"

typedef uint64_t two_words __attribute__((vector_size(16)));

INLINE uint64_t load_under_8_bytes(const uint8_t *from, size_t count)
{
    if (count >= 4) {
        uint32_t low, high;
        memcpy(&low, from, 4);
        memcpy(&high, from + count - 4, 4);
        return low | (uint64_t)high << (8 * (count - 4));
    }
    if (count == 0)
        return 0;
    return from[0] | (uint64_t)from[count / 2] << (8 * (count / 2)) |
           (uint64_t)from[count - 1] << (8 * (count - 1));
}

/* Gathering the pieces in registers avoids the stall of a wide load after narrow stores. */
static __attribute__((noinline, unused)) two_words load_under_16_bytes(const uint8_t *from,
                                                                       size_t count)
{
    uint64_t rest = load_under_8_bytes(from + (count & 8), count & 7), low = rest;
    if (count & 8)
        memcpy(&low, from, 8);
    return (two_words){low, count & 8 ? rest : 0};
}

/* For less than a whole vector. */
INLINE void store_in_pieces(void *to, u32v bytes, size_t count)
{
    size_t done = 0;
    UNROLLED_FOR (i, __builtin_ctz(VECTOR_BYTES)) {
        size_t piece = VECTOR_BYTES / 2U >> i;
        if (count & piece)
            memcpy((char *)to + done, (const char *)&bytes + done, piece);
        done += count & piece;
    }
}
