/* Any little-endian processor, in the vectors that all of its kind have. simd.h describes each
 * primitive. */
#include "simd/four_lanes.h"

#define TILE_ROWS 6
#define TILE_VECTORS 2

INLINE f32v blend(lanemask mask, f32v yes, f32v no)
{
    return (f32v)((mask & (i32v)yes) | (~mask & (i32v)no));
}

#ifdef __SSE2__
#include "simd/portable_sse2.h"
#else
#include "simd/portable_plain.h"
#endif

// clang-format off
INLINE f32v fmadd(f32v a, f32v b, f32v c) { return a * b + c; }
INLINE i32v min_int(i32v a, i32v b) { return (i32v)blend(a > b, (f32v)b, (f32v)a); }
INLINE i32v max_int(i32v a, i32v b) { return (i32v)blend(a > b, (f32v)a, (f32v)b); }
INLINE i16v widen_half_i8(u32v x) { return zip_bytes((u8v)x, (u8v)x) >> 8; }
INLINE i16v widen_i8_to_i16(u32v x) { return widen_half_i8(x); }
INLINE u32v narrow_to_u16(const u32v v[2]) { return narrow_high_halves((u32v[]){v[0] << 16, v[1] << 16}); }
// clang-format on

INLINE f32v round_down(f32v x)
{
    f32v nearest = (x + 0x1.8p23F) - 0x1.8p23F;
    return nearest - (f32v)((x < nearest) & (i32v)splat(1));
}

/* The two conversions give the bits that hardware gives, NaN included. They neither make nor need
 * f32 subnormals, which may be slow or flushed. */
INLINE f32v widen_f16(u32v x)
{
    /* The exponent goes to the top of f32's range, so that infinity and NaN stay what they are. */
    u32v code = (u32v)widen_bf16(x);
    f32v if_normal = (f32v)(code >> 3 | 0x70000000) * 0x1p-112F;
    f32v size = min(if_normal + if_normal - 0x1p-14F, if_normal);
    return (f32v)((u32v)size | (code & 0x80000000));
}

INLINE u32v narrow_to_f16(f32v x)
{
    u32v size = (u32v)x & 0x7FFFFFFF;
    f32v limited = min((f32v)size, splat(65536));
    f32v binade = max((f32v)((u32v)limited & 0x7F800000), splat(0x1p-14F));
    /* The sum has the steps of its binade in its last bits. The 2048 turns its exponent to f16's.
     */
    u32v sum = (u32v)(limited + (f32v)((u32v)binade + (13 << 23) + 2048));
    u32v word = (sum << 16) + (sum << 3);
    if (__builtin_expect(any(is_nan(x)), false))
        word = (u32v)blend(is_nan(x), (f32v)((size << 3 & 0x7FFFFFFF) | 0x2000000), (f32v)word);
    word |= (u32v)x ^ size;
    return narrow_high_halves((u32v[]){word, word});
}
