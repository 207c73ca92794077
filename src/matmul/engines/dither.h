/* Subtractive dither. An element is rounded as round(value / scale + d), and stands for that
 * integer less d, where d follows only its place along K. Its error is then uniform within half a
 * step, and unrelated to its value: the errors of equal elements do not add up.
 *
 * The d of one operand, times the other's integers, is a term of that other's alone. So it is found
 * once, when that is packed, and a tile's sums start from it. */
#pragma once

#include "matmul/engines/int16_runs.h"
#include "vector/noise.h"

enum {
    RUN_LENGTH = 256, /* elements along K that share a scale */
    DITHER_BITS = 12  /* so few that a term fits an int32 */
};

typedef enum {
    OF_X,
    OF_W
} operand;

/* What packing a run of one operand needs. */
typedef struct {
    float own[RUN_LENGTH];
    uint32_t others[RUN_LENGTH / 2]; /* as words, in units of 2^-DITHER_BITS */
} dither;

INLINE f32v dither_at(uint64_t place, uint64_t keys)
{
    return to_float((i32v)hash_positions(place, 0, keys) >> (32 - DITHER_BITS) | 1);
}

/* For `count` places from `first` on, and a few after. */
static void draw_dither(dither *d, operand packed, int64_t first, int64_t count)
{
    uint64_t own = make_noise_source(packed, (uint64_t)first).keys,
             other = make_noise_source(!packed, (uint64_t)first).keys;
    for (int64_t at = 0; at < count; at += 2 * LANES) {
        uint64_t place = (uint64_t)(first + at);
        store(d->own + at, dither_at(place, own) * (1.0F / (1 << DITHER_BITS)));
        store(d->own + at + LANES, dither_at(place + LANES, own) * (1.0F / (1 << DITHER_BITS)));
        store(d->others + at / 2,
              (f32v)round_neighbours(dither_at(place, other), dither_at(place + LANES, other)));
    }
}
