/* The random bits of stochastic rounding. Users replay seeds, so these bits can never change.
 *
 * The seed and the high half of an element's position make two keys. The low half goes through a
 * Weyl sequence and two rounds of multiply and xorshift under those keys. */
#ifndef HT_KERNELS_VECTOR_NOISE_H
#define HT_KERNELS_VECTOR_NOISE_H

#include "kernels/vector/span.h"

#define WEYL_STEP 0x9E3779B1U

typedef struct {
    uint64_t seed;
    uint64_t epoch; /* the high half of the positions that `keys` serve */
    uint64_t keys;
} noise_source;

/* SplitMix64's output function. */
INLINE uint64_t scramble(uint64_t x)
{
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9U;
    x = (x ^ x >> 27) * 0x94D049BB133111EBU;
    return x ^ x >> 31;
}

INLINE uint64_t noise_keys(uint64_t seed, uint64_t epoch)
{
    const uint64_t golden = 0x9E3779B97F4A7C15U;
    return scramble(scramble(seed + golden) + (epoch + 1) * golden);
}

INLINE noise_source make_noise_source(uint64_t seed)
{
    return (noise_source){.seed = seed, .epoch = UINT64_MAX};
}

/* For LANES positions from `first`. The high bits are the best, and the ones to use. */
INLINE u32v hash_positions(uint32_t first, uint64_t keys)
{
    u32v x = (u32v)lane_numbers() * WEYL_STEP + (first * WEYL_STEP + (uint32_t)keys);
    x = (x ^ x >> 16 ^ (uint32_t)(keys >> 32)) * 0x21F0AAADU;
    return (x ^ x >> 15) * 0x735A2D97U;
}

/* For a vector that may straddle two epochs. */
static __attribute__((noinline, unused)) u32v hash_with_new_keys(noise_source *source,
                                                                 uint64_t position)
{
    source->epoch = position >> 32;
    source->keys = noise_keys(source->seed, source->epoch);
    u32v bits = hash_positions((uint32_t)position, source->keys);
    uint64_t last_epoch = (position + LANES - 1) >> 32;
    if (last_epoch == source->epoch)
        return bits;
    u32v later = hash_positions((uint32_t)position, noise_keys(source->seed, last_epoch));
    return (u32v)blend(first_lanes(-(uint32_t)position), (f32v)bits, (f32v)later);
}

INLINE void draw_noise(u32v *bits, noise_source *source, uint64_t position, span extent)
{
    bool keyed = position >> 32 == source->epoch && (uint32_t)position <= -(uint32_t)SPAN_ELEMENTS;
    if (__builtin_expect(keyed, true)) {
        UNROLLED_FOR (i, extent.vectors)
            bits[i] = hash_positions((uint32_t)position + (uint32_t)i * LANES, source->keys);
        return;
    }
    noise_source copy = *source; /* lets the caller's stay in registers */
    UNROLLED_FOR (i, extent.vectors)
        bits[i] = hash_with_new_keys(&copy, position + (uint64_t)i * LANES);
    *source = copy;
}

#endif
