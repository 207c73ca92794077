/* The random bits of stochastic rounding. Users replay seeds, so these bits can never change.
 *
 * Positions fall into epochs of 2^16, and each epoch takes two keys from a SplitMix64 sequence of
 * the seed. Within it, a Weyl sequence is multiplied by a xorshift of itself. That one product
 * mixes well only over short distances, which is why epochs are short. */
#pragma once

#include "vector/span.h"

#define WEYL_STEP 0x9E3779B1U

enum {
    EPOCH = 1 << 16
};

typedef struct {
    uint64_t seed;
    uint64_t start; /* of the epoch that `keys` serve */
    uint64_t keys;
} noise_source;

/* SplitMix64's output function. */
INLINE uint64_t scramble(uint64_t x)
{
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9U;
    x = (x ^ x >> 27) * 0x94D049BB133111EBU;
    return x ^ x >> 31;
}

INLINE noise_source make_noise_source(uint64_t seed, uint64_t position)
{
    const uint64_t golden = 0x9E3779B97F4A7C15U;
    uint64_t epoch = position / EPOCH;
    return (noise_source){seed, epoch * EPOCH,
                          scramble(scramble(seed + golden) + (epoch + 1) * golden)};
}

/* For the positions of one vector of a span. Only the high bits are fit to use. */
INLINE u32v hash_positions(uint64_t span_start, int vector, uint64_t keys)
{
    u32v x = (u32v)(lane_numbers() + vector * LANES) * WEYL_STEP +
             ((uint32_t)span_start * WEYL_STEP + (uint32_t)keys);
    return (x ^ x >> 11 ^ (uint32_t)(keys >> 32)) * x;
}

static __attribute__((noinline, cold, unused)) u32v hash_across_epochs(uint64_t seed,
                                                                       uint64_t position)
{
    u32v first = hash_positions(position, 0, make_noise_source(seed, position).keys);
    u32v next = hash_positions(position, 0, make_noise_source(seed, position + LANES).keys);
    return (u32v)blend(first_lanes((int64_t)(EPOCH - position % EPOCH)), (f32v)first, (f32v)next);
}

INLINE void draw_noise(u32v *bits, noise_source *source, uint64_t position, span extent)
{
    if (__builtin_expect(position - source->start > EPOCH - SPAN_ELEMENTS, false)) {
        *source = make_noise_source(source->seed, position);
        if (position - source->start > EPOCH - SPAN_ELEMENTS) {
            UNROLLED_FOR (i, extent.vectors)
                bits[i] = hash_across_epochs(source->seed, position + (uint64_t)i * LANES);
            return;
        }
    }
    UNROLLED_FOR (i, extent.vectors)
        bits[i] = hash_positions(position, i, source->keys);
}
