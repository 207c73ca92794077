/* Narrowing, for processors that pick the even or the odd elements of two vectors in one step. */
#include "simd/four_lanes.h"

// clang-format off
INLINE u32v even_halves(u32v a, u32v b) { return (u32v)SHUFFLE((i16v)a, (i16v)b, 0, 2, 4, 6, 8, 10, 12, 14); }
INLINE u32v odd_halves(u32v a, u32v b) { return (u32v)SHUFFLE((i16v)a, (i16v)b, 1, 3, 5, 7, 9, 11, 13, 15); }
INLINE u32v even_bytes(u32v a, u32v b) { return (u32v)SHUFFLE((u8v)a, (u8v)b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30); }
INLINE u32v odd_bytes(u32v a, u32v b) { return (u32v)SHUFFLE((u8v)a, (u8v)b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31); }

INLINE u32v narrow_high_halves(const u32v v[2]) { return odd_halves(v[0], v[1]); }
INLINE u32v narrow_to_u8(const u32v v[4]) { return even_bytes(even_halves(v[0], v[1]), even_halves(v[2], v[3])); }
INLINE u32v narrow_signs(const f32v v[4]) { return odd_bytes(odd_halves((u32v)v[0], (u32v)v[1]), odd_halves((u32v)v[2], (u32v)v[3])); }
// clang-format on
