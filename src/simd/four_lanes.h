/* The moves and shuffles of 128-bit vectors, which compilers turn into one or two instructions on
 * any processor. simd.h describes each primitive. */
#pragma once

#define LANES 4
#include "simd/pieces.h"
#include "simd/types.h"

#define SHUFFLE __builtin_shufflevector

typedef i32v lanemask;

// clang-format off
INLINE lanemask less(f32v a, f32v b) { return a < b; }
INLINE lanemask equal(f32v a, f32v b) { return a == b; }
INLINE lanemask is_nan(f32v x) { return x != x; } /* NOLINT(misc-redundant-expression) */
INLINE lanemask less_int(i32v a, i32v b) { return a < b; }

INLINE i16v zip_bytes(u8v a, u8v b) { return (i16v)SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23); }
INLINE u32v zip_halves(i16v a, i16v b) { return (u32v)SHUFFLE(a, b, 0, 8, 1, 9, 2, 10, 3, 11); }
INLINE u32v widen_u8(u32v x) { return zip_halves(zip_bytes((u8v)x, (u8v){0}), (i16v){0}); }
INLINE f32v widen_bf16(u32v x) { return (f32v)zip_halves((i16v){0}, (i16v)x); }
INLINE u32v second_half(u32v x) { return SHUFFLE(x, x, 2, 3, 2, 3); }
INLINE f32v add_neighbours(f32v a, f32v b) { return SHUFFLE(a, b, 0, 2, 4, 6) + SHUFFLE(a, b, 1, 3, 5, 7); }
// clang-format on

INLINE float sum_lanes(f32v x)
{
    x += (f32v)second_half((u32v)x);
    return x[0] + x[1];
}

INLINE float max_lanes(f32v x)
{
    float even = x[0] > x[2] ? x[0] : x[2], odd = x[1] > x[3] ? x[1] : x[3];
    return even > odd ? even : odd;
}

INLINE void transpose(f32v v[LANES])
{
    UNROLLED_FOR (round, 2) {
        f32v t[LANES] = {v[0], v[1], v[2], v[3]};
        UNROLLED_FOR (i, 2) {
            v[2 * i] = SHUFFLE(t[i], t[i + 2], 0, 4, 1, 5);
            v[2 * i + 1] = SHUFFLE(t[i], t[i + 2], 2, 6, 3, 7);
        }
    }
}

INLINE u32v load_bytes(const void *from, size_t count)
{
    u32v whole;
    uint64_t half;
    uint32_t quarter;
    if (count == 16)
        return *(u32v *)memcpy(&whole, from, 16);
    if (count == 8)
        return (u32v)(two_words){*(uint64_t *)memcpy(&half, from, 8)};
    if (count == 4)
        return (u32v){*(uint32_t *)memcpy(&quarter, from, 4)};
    return (u32v)load_under_16_bytes(from, count);
}

INLINE void store_bytes(void *to, u32v bytes, size_t count)
{
    if (count == 16)
        memcpy(to, &bytes, 16);
    else
        store_in_pieces(to, bytes, count);
}
