/* Any little-endian processor, in whatever vectors it has. simd.h describes each primitive. */
#include <math.h>

#define LANES 4
#include "simd/types.h"

#define TILE_ROWS 4
#define TILE_VECTORS 3
#define FAST_I16_DOT false

typedef i32v lanemask;
typedef uint64_t u64v __attribute__((vector_size(VECTOR_BYTES)));

// clang-format off
INLINE lanemask less(f32v a, f32v b) { return a < b; }
INLINE lanemask equal(f32v a, f32v b) { return a == b; }
INLINE lanemask is_nan(f32v x) { return ((i32v)x & 0x7FFFFFFF) > 0x7F800000; }
INLINE lanemask less_int(i32v a, i32v b) { return a < b; }
INLINE f32v blend(lanemask mask, f32v yes, f32v no) { return (f32v)((mask & (i32v)yes) | (~mask & (i32v)no)); }
INLINE bool any(lanemask mask) { return (((u64v)mask)[0] | ((u64v)mask)[1]) != 0; }
INLINE bool any_byte_equal(u32v a, u32v b) { return any((lanemask)((u8v)a == (u8v)b)); }

INLINE f32v fmadd(f32v a, f32v b, f32v c) { return a * b + c; }
INLINE f32v min(f32v a, f32v b) { return blend(a < b, a, b); }
INLINE f32v max(f32v a, f32v b) { return blend(a > b, a, b); }
INLINE i32v min_int(i32v a, i32v b) { return (i32v)blend(a < b, (f32v)a, (f32v)b); }
INLINE i32v max_int(i32v a, i32v b) { return (i32v)blend(a > b, (f32v)a, (f32v)b); }
INLINE f32v square_root(f32v x) { return (f32v){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
INLINE float sum_lanes(f32v x) { return (x[0] + x[2]) + (x[1] + x[3]); }
// clang-format on

INLINE float max_lanes(f32v x)
{
    x = max(x, __builtin_shufflevector(x, x, 2, 3, 0, 1));
    return x[0] > x[1] ? x[0] : x[1];
}

INLINE i32v round_to_int(f32v x)
{
    f32v size = (f32v)((i32v)x & 0x7FFFFFFF);
    f32v rounded = blend(size < 0x1p23F, (size + 0x1p23F) - 0x1p23F, size);
    rounded = (f32v)((size < 0x1p31F) & ((i32v)rounded | ((i32v)x ^ (i32v)size)));
    return __builtin_convertvector(rounded, i32v);
}

INLINE f32v round_down(f32v x)
{
    f32v nearest = (x + 0x1.8p23F) - 0x1.8p23F;
    return nearest + __builtin_convertvector(x < nearest, f32v);
}

INLINE void transpose(f32v v[LANES])
{
    UNROLLED_FOR (round, 2) {
        f32v t[LANES] = {v[0], v[1], v[2], v[3]};
        UNROLLED_FOR (i, 2) {
            v[2 * i] = __builtin_shufflevector(t[i], t[i + 2], 0, 4, 1, 5);
            v[2 * i + 1] = __builtin_shufflevector(t[i], t[i + 2], 2, 6, 3, 7);
        }
    }
}

INLINE u32v load_bytes(const void *from, size_t count)
{
    u32v bytes = {0};
    memcpy(&bytes, from, count);
    return bytes;
}

INLINE void store_bytes(void *to, u32v bytes, size_t count)
{
    memcpy(to, &bytes, count);
}

INLINE i16v zip_bytes(u8v low, u8v high)
{
    return (i16v)__builtin_shufflevector(low, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22,
                                         7, 23);
}

INLINE u32v widen_u16(u32v x)
{
    return (u32v)__builtin_shufflevector((i16v)x, (i16v){0}, 0, 8, 1, 9, 2, 10, 3, 11);
}

INLINE u32v widen_u8(u32v x)
{
    return widen_u16((u32v)zip_bytes((u8v)x, (u8v){0}));
}

INLINE i16v widen_i8_to_i16(u32v x)
{
    return zip_bytes((u8v)x, (u8v)x) >> 8;
}

INLINE i16v widen_half_i8(u32v x)
{
    return widen_i8_to_i16(x);
}

INLINE u32v second_half(u32v x)
{
    return __builtin_shufflevector(x, x, 2, 3, 2, 3);
}

INLINE f32v add_neighbours(f32v a, f32v b)
{
    return __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
}

INLINE u32v narrow_to_u16(const u32v v[2])
{
    return (u32v)__builtin_shufflevector((i16v)v[0], (i16v)v[1], 0, 2, 4, 6, 8, 10, 12, 14);
}

INLINE u32v narrow_to_u8(const u32v v[4])
{
    return (u32v)__builtin_shufflevector((u8v)narrow_to_u16(v), (u8v)narrow_to_u16(v + 2), 0, 2, 4,
                                         6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
}

INLINE f32v widen_bf16(u32v x)
{
    return (f32v)__builtin_shufflevector((i16v){0}, (i16v)x, 0, 8, 1, 9, 2, 10, 3, 11);
}

INLINE u32v narrow_high_halves(const u32v v[2])
{
    return (u32v)__builtin_shufflevector((i16v)v[0], (i16v)v[1], 1, 3, 5, 7, 9, 11, 13, 15);
}

INLINE u32v narrow_signs(const f32v v[4])
{
    return narrow_to_u8(
        (u32v[]){(u32v)v[0] >> 24, (u32v)v[1] >> 24, (u32v)v[2] >> 24, (u32v)v[3] >> 24});
}

/* These two give the bits that F16C gives, NaN included. */
INLINE f32v widen_f16(u32v x)
{
    u32v code = widen_u16(x);
    i32v size = (i32v)(code & 0x7FFF);
    i32v special = ((size > 0x7BFF) & 0x7F800000) | ((size > 0x7C00) & 0x400000);
    f32v value = blend(size < 0x400, __builtin_convertvector(size, f32v) * 0x1p-24F,
                       (f32v)(((size << 13) + (112 << 23)) | special));
    return (f32v)((u32v)value | (code & 0x8000) << 16);
}

INLINE u32v narrow_to_f16(f32v x)
{
    u32v size = (u32v)x & 0x7FFFFFFF;
    i32v normal = (i32v)((size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13);
    u32v subnormal = (u32v)((f32v)size + 0.5F) - 0x3F000000;
    f32v finite =
        blend((i32v)size < (113 << 23), (f32v)subnormal, (f32v)min_int(normal, splat_int(0x7C00)));
    u32v code = (u32v)blend(is_nan(x), (f32v)(0x7E00 | (size >> 13 & 0x3FF)), finite);
    code |= (u32v)x >> 16 & 0x8000;
    return narrow_to_u16((u32v[]){code, code});
}

INLINE i32v dot_i16(i32v sum, u32v a, u32v b)
{
    i32v low = ((i32v)(a << 16) >> 16) * ((i32v)(b << 16) >> 16);
    i32v high = ((i32v)a >> 16) * ((i32v)b >> 16);
    return (i32v)((u32v)sum + (u32v)low + (u32v)high);
}
