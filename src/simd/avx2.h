/* AVX2 with FMA and F16C, and optionally AVX-VNNI. simd.h describes each primitive. */
#include <immintrin.h>

#define LANES 8
#include "simd/pieces.h"
#include "simd/types.h"

#define TILE_ROWS 6
#define TILE_VECTORS 2
#define FAST_I16_DOT true

typedef f32v lanemask;

// clang-format off
INLINE f32v fmadd(f32v a, f32v b, f32v c) { return _mm256_fmadd_ps(a, b, c); }
INLINE f32v min(f32v a, f32v b) { return _mm256_min_ps(a, b); }
INLINE f32v max(f32v a, f32v b) { return _mm256_max_ps(a, b); }
INLINE i32v min_int(i32v a, i32v b) { return (i32v)_mm256_min_epi32((__m256i)a, (__m256i)b); }
INLINE i32v max_int(i32v a, i32v b) { return (i32v)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE f32v square_root(f32v x) { return _mm256_sqrt_ps(x); }
INLINE i32v round_to_int(f32v x) { return (i32v)_mm256_cvtps_epi32(x); }
INLINE f32v round_down(f32v x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
INLINE f32v permute(f32v x, i32v order) { return (f32v)_mm256_permutevar8x32_epi32((__m256i)x, (__m256i)order); }

INLINE lanemask less(f32v a, f32v b) { return (lanemask)(a < b); }
INLINE lanemask equal(f32v a, f32v b) { return (lanemask)(a == b); }
INLINE lanemask is_nan(f32v x) { return _mm256_cmp_ps(x, x, _CMP_UNORD_Q); }
INLINE lanemask less_int(i32v a, i32v b) { return (lanemask)(a < b); }
INLINE f32v blend(lanemask mask, f32v yes, f32v no) { return _mm256_blendv_ps(no, yes, mask); }
INLINE uint32_t lane_bits(lanemask mask) { return (uint32_t)_mm256_movemask_ps(mask); }
INLINE bool any(lanemask mask) { return _mm256_movemask_ps(mask) != 0; }
INLINE bool any_byte_equal(u32v a, u32v b) { return _mm256_movemask_epi8((__m256i)((u8v)a == (u8v)b)) != 0; }

INLINE __m128i first_half(u32v x) { return _mm256_castsi256_si128((__m256i)x); }
INLINE u32v widen_u8(u32v x) { return (u32v)_mm256_cvtepu8_epi32(first_half(x)); }
#define HAS_SIGNED_WIDENING
INLINE i32v widen_i8(u32v x) { return (i32v)_mm256_cvtepi8_epi32(first_half(x)); }
INLINE f32v widen_f16(u32v x) { return _mm256_cvtph_ps(first_half(x)); }
INLINE i16v widen_half_i8(u32v x) { return (i16v)_mm256_cvtepi8_epi16(first_half(x)); }
INLINE u32v second_half(u32v x) { return (u32v)_mm256_castsi128_si256(_mm256_extracti128_si256((__m256i)x, 1)); }
INLINE u32v narrow_to_f16(f32v x) { return (u32v)_mm256_castsi128_si256(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
// clang-format on

#define HAS_BYTE_ARITHMETIC
INLINE u8v min_u8(u8v a, u8v b)
{
    return (u8v)_mm256_min_epu8((__m256i)a, (__m256i)b);
}

INLINE u16v even_i8_times_128(u8v x)
{
    return (u16v)_mm256_maddubs_epi16((__m256i)splat_bits(0x00800080), (__m256i)x);
}

INLINE u8v look_up_nibbles(const uint8_t table[16], u8v indices)
{
    return (u8v)_mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)indices);
}

INLINE float sum_lanes(f32v x)
{
    x += _mm256_permute2f128_ps(x, x, 1);
    x += _mm256_shuffle_ps(x, x, 0x4E);
    return x[0] + x[1];
}

INLINE float max_lanes(f32v x)
{
    x = max(x, _mm256_permute2f128_ps(x, x, 1));
    x = max(x, _mm256_shuffle_ps(x, x, 0x4E));
    return max(x, _mm256_shuffle_ps(x, x, 0xB1))[0];
}

#ifndef HT_MODELLED
#define HAS_MEMORY_OPERANDS
INLINE f32v in_register(f32v x)
{
    __asm__("" : "+x"(x));
    return x;
}
#endif

INLINE f32v add_neighbours(f32v a, f32v b)
{
    f32v mixed = _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
    return (f32v)_mm256_permute4x64_epi64((__m256i)mixed, 0xD8);
}

#define HAS_LANE_FOLDING
INLINE f32v fold_lanes(f32v a, f32v b, int round)
{
    if (round < 2)
        return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
    return _mm256_permute2f128_ps(a, b, 0x20) + _mm256_permute2f128_ps(a, b, 0x31);
}

INLINE f32v widen_bf16(u32v x)
{
    i32v order = (i32v){0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    return (f32v)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(first_half(x)), (__m256i)order);
}

INLINE u32v narrow_high_halves(const u32v v[2])
{
    __m256i mixed = _mm256_packus_epi32((__m256i)(v[0] >> 16), (__m256i)(v[1] >> 16));
    return (u32v)_mm256_permute4x64_epi64(mixed, 0xD8);
}

INLINE u32v narrow_signs(const f32v v[4])
{
    __m256i mixed = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]),
                                       _mm256_packs_epi32((__m256i)v[2], (__m256i)v[3]));
    return (u32v)_mm256_permutevar8x32_epi32(mixed, (__m256i)(i32v){0, 4, 1, 5, 2, 6, 3, 7});
}

INLINE u32v narrow_to_u16(const u32v v[2])
{
    return (u32v)_mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)v[0], (__m256i)v[1]), 0xD8);
}

INLINE u32v narrow_to_u8(const u32v v[4])
{
    __m256i mixed = _mm256_packus_epi16(_mm256_packus_epi32((__m256i)v[0], (__m256i)v[1]),
                                        _mm256_packus_epi32((__m256i)v[2], (__m256i)v[3]));
    return (u32v)_mm256_permutevar8x32_epi32(mixed, (__m256i)(i32v){0, 4, 1, 5, 2, 6, 3, 7});
}

/* Masked moves are slow on AMD, and fault under qemu. */
INLINE u32v load_bytes(const void *from, size_t count)
{
    if (count == 32)
        return (u32v)_mm256_loadu_si256(from);
    if (__builtin_constant_p(count) && count == 16)
        return (u32v)_mm256_castsi128_si256(_mm_loadu_si128(from));
    if (__builtin_constant_p(count) && count == 8)
        return (u32v)_mm256_castsi128_si256(_mm_loadl_epi64(from));
    if (count == 16 || count == 8)
        return (u32v)_mm256_zextsi128_si256(count == 8 ? _mm_loadl_epi64(from)
                                                       : _mm_loadu_si128(from));
    __m128i rest = (__m128i)load_under_16_bytes((const uint8_t *)from + (count & 16), count & 15);
    return (u32v)(count & 16 ? _mm256_set_m128i(rest, _mm_loadu_si128(from))
                             : _mm256_zextsi128_si256(rest));
}

INLINE void store_bytes(void *to, u32v bytes, size_t count)
{
    if (count == 32)
        _mm256_storeu_si256(to, (__m256i)bytes);
    else if (count == 16)
        _mm_storeu_si128(to, first_half(bytes));
    else
        store_in_pieces(to, bytes, count);
}

/* Each half of four vectors, on its own. */
INLINE void transpose_halves(f32v to[4], const f32v v[4])
{
    f32v t[4];
    UNROLLED_FOR (i, 2) {
        t[2 * i] = _mm256_unpacklo_ps(v[2 * i], v[2 * i + 1]);
        t[2 * i + 1] = _mm256_unpackhi_ps(v[2 * i], v[2 * i + 1]);
    }
    UNROLLED_FOR (i, 2) {
        to[2 * i] = _mm256_shuffle_ps(t[i], t[i + 2], 0x44);
        to[2 * i + 1] = _mm256_shuffle_ps(t[i], t[i + 2], 0xEE);
    }
}

INLINE void transpose(f32v v[LANES])
{
    f32v u[LANES];
    transpose_halves(u, v);
    transpose_halves(u + 4, v + 4);
    UNROLLED_FOR (i, 4) {
        v[i] = _mm256_permute2f128_ps(u[i], u[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(u[i], u[i + 4], 0x31);
    }
}

/* Loads move the halves for free. */
#define HAS_TRANSPOSING_LOAD
INLINE void load_transposed(f32v v[LANES], const char *from, int64_t stride)
{
    UNROLLED_FOR (half, 2) {
        f32v rows[4];
        UNROLLED_FOR (i, 4) {
            const char *low = from + i * stride + 16 * half;
            rows[i] = (f32v)_mm256_set_m128i(_mm_loadu_si128((const void *)(low + 4 * stride)),
                                             _mm_loadu_si128((const void *)low));
        }
        transpose_halves(v + 4 * half, rows);
    }
}

INLINE i32v dot_i16(i32v sum, u32v a, u32v b)
{
#ifdef HT_WITH_AVX_VNNI
    return (i32v)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#else
    return (i32v)((u32v)sum + (u32v)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#endif
}

#ifdef HT_WITH_AVX_VNNI
#define HAS_BYTE_DOT
INLINE i32v dot_u8(i32v sum, u32v a, u32v b)
{
    return (i32v)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}
#else
#define HAS_PAIR_SUMS
INLINE u16v pair_sums(u32v a, u32v b)
{
    return (u16v)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
#endif
