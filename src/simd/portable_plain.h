/* Part of portable.h: what portable_sse2.h supplies, in C's operators alone. */
#include "simd/unzip.h"

#include <math.h>

#define FAST_I16_DOT false

// clang-format off
INLINE f32v min(f32v a, f32v b) { return blend(a < b, a, b); }
INLINE f32v max(f32v a, f32v b) { return blend(a > b, a, b); }
INLINE f32v square_root(f32v x) { return (f32v){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
INLINE uint32_t lane_bits(lanemask mask) { return (uint32_t)((mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8)); }
INLINE bool any(lanemask mask) { return (((two_words)mask)[0] | ((two_words)mask)[1]) != 0; }
INLINE bool any_byte_equal(u32v a, u32v b) { return any((lanemask)((u8v)a == (u8v)b)); }

INLINE u32v clamp_to_i16(i32v x) { return (u32v)min_int(max_int(x, splat_int(INT16_MIN)), splat_int(INT16_MAX)); }
INLINE u32v pack(i32v a, i32v b) { return even_halves(clamp_to_i16(a), clamp_to_i16(b)); }
// clang-format on

INLINE i32v round_to_int(f32v x)
{
    f32v size = (f32v)((i32v)x & 0x7FFFFFFF);
    f32v rounded = blend(size < 0x1p23F, (size + 0x1p23F) - 0x1p23F, size);
    rounded = (f32v)((size < 0x1p31F) & ((i32v)rounded | ((i32v)x ^ (i32v)size)));
    return __builtin_convertvector(rounded, i32v);
}

INLINE i32v dot_i16(i32v sum, u32v a, u32v b)
{
    i32v low = ((i32v)(a << 16) >> 16) * ((i32v)(b << 16) >> 16);
    i32v high = ((i32v)a >> 16) * ((i32v)b >> 16);
    return (i32v)((u32v)sum + (u32v)low + (u32v)high);
}
