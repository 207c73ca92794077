/* Part of portable.h: instructions that every x86-64 has, and that C's operators do not reach. */
#include <emmintrin.h>

#define FAST_I16_DOT true

// clang-format off
INLINE f32v min(f32v a, f32v b) { return _mm_min_ps(a, b); }
INLINE f32v max(f32v a, f32v b) { return _mm_max_ps(a, b); }
INLINE f32v square_root(f32v x) { return _mm_sqrt_ps(x); }
INLINE i32v round_to_int(f32v x) { return (i32v)_mm_cvtps_epi32(x); }
INLINE uint32_t lane_bits(lanemask mask) { return (uint32_t)_mm_movemask_ps((f32v)mask); }
INLINE bool any(lanemask mask) { return _mm_movemask_ps((f32v)mask) != 0; }
INLINE bool any_byte_equal(u32v a, u32v b) { return _mm_movemask_epi8((__m128i)((u8v)a == (u8v)b)) != 0; }
INLINE i32v dot_i16(i32v sum, u32v a, u32v b) { return (i32v)((u32v)sum + (u32v)_mm_madd_epi16((__m128i)a, (__m128i)b)); }

/* To int16, saturating. */
INLINE u32v pack(i32v a, i32v b) { return (u32v)_mm_packs_epi32((__m128i)a, (__m128i)b); }
INLINE __m128i pack_lanes(f32v a, f32v b) { return (__m128i)pack((i32v)a, (i32v)b); }
INLINE u32v narrow_high_halves(const u32v v[2]) { return pack((i32v)v[0] >> 16, (i32v)v[1] >> 16); }
INLINE u32v narrow_to_u8(const u32v v[4]) { return (u32v)_mm_packus_epi16(pack_lanes((f32v)v[0], (f32v)v[1]), pack_lanes((f32v)v[2], (f32v)v[3])); }
INLINE u32v narrow_signs(const f32v v[4]) { return (u32v)_mm_packs_epi16(pack_lanes(v[0], v[1]), pack_lanes(v[2], v[3])); }
// clang-format on
