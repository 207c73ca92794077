/* Any little-endian processor, in the vectors that all of its kind have. simd.h describes each
 * primitive. */
#include "simd/four_lanes.h"

#define TILE_ROWS 6
#define TILE_VECTORS 2

// clang-format off
INLINE f32v blend(lanemask mask, f32v yes, f32v no) { return (f32v)((mask & (i32v)yes) | (~mask & (i32v)no)); }
INLINE i32v min_int(i32v a, i32v b) { return (i32v)blend(a > b, (f32v)b, (f32v)a); }
INLINE i32v max_int(i32v a, i32v b) { return (i32v)blend(a > b, (f32v)a, (f32v)b); }
// clang-format on

#ifdef __SSE2__
#include "simd/portable_sse2.h"
#else
#include "simd/portable_plain.h"
#endif

// clang-format off
INLINE f32v fmadd(f32v a, f32v b, f32v c) { return a * b + c; }
INLINE f32v permute(f32v x, i32v order) { return (f32v){x[order[0]], x[order[1]], x[order[2]], x[order[3]]}; }
INLINE i16v widen_half_i8(u32v x) { return zip_bytes((u8v)x, (u8v)x) >> 8; }
INLINE u32v narrow_to_u16(const u32v v[2]) { return narrow_high_halves((u32v[]){v[0] << 16, v[1] << 16}); }
// clang-format on

INLINE u8v look_up_nibbles(const uint8_t table[16], u8v indices)
{
    for (int i = 0; i < VECTOR_BYTES; i++)
        indices[i] = table[indices[i]];
    return indices;
}

INLINE f32v round_down(f32v x)
{
    f32v nearest = (x + 0x1.8p23F) - 0x1.8p23F;
    return nearest - (f32v)((x < nearest) & (i32v)splat(1));
}

#include "simd/portable_f16.h"
