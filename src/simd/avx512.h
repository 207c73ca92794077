/* AVX-512 F, BW, DQ and VL, and optionally VNNI, BF16 and VBMI. simd.h describes each primitive. */
#include <immintrin.h>

#define LANES 16
#include "simd/types.h"

#define TILE_ROWS 8
#define TILE_VECTORS 3
#define HAS_EXPONENT_SCALING

typedef __mmask16 lanemask;

// clang-format off
INLINE f32v fmadd(f32v a, f32v b, f32v c) { return _mm512_fmadd_ps(a, b, c); }
INLINE f32v min(f32v a, f32v b) { return _mm512_min_ps(a, b); }
INLINE f32v max(f32v a, f32v b) { return _mm512_max_ps(a, b); }
INLINE i32v min_int(i32v a, i32v b) { return (i32v)_mm512_min_epi32((__m512i)a, (__m512i)b); }
INLINE i32v max_int(i32v a, i32v b) { return (i32v)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE f32v square_root(f32v x) { return _mm512_sqrt_ps(x); }
INLINE i32v round_to_int(f32v x) { return (i32v)_mm512_cvtps_epi32(x); }
INLINE f32v round_down(f32v x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
INLINE f32v fraction(f32v x) { return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
INLINE f32v times_exp2_floor(f32v p, f32v x) { return _mm512_scalef_ps(p, x); }
INLINE float sum_lanes(f32v x) { return _mm512_reduce_add_ps(x); }
INLINE float max_lanes(f32v x) { return _mm512_reduce_max_ps(x); }
INLINE f32v permute(f32v x, i32v order) { return (f32v)_mm512_permutexvar_epi32((__m512i)order, (__m512i)x); }

INLINE lanemask less(f32v a, f32v b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
INLINE lanemask equal(f32v a, f32v b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
INLINE lanemask is_nan(f32v x) { return _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q); }
INLINE lanemask less_int(i32v a, i32v b) { return _mm512_cmplt_epi32_mask((__m512i)a, (__m512i)b); }
INLINE f32v blend(lanemask mask, f32v yes, f32v no) { return _mm512_mask_blend_ps(mask, no, yes); }
INLINE uint32_t lane_bits(lanemask mask) { return mask; }
INLINE bool any(lanemask mask) { return mask != 0; }
INLINE bool any_byte_equal(u32v a, u32v b) { return _mm512_cmpeq_epi8_mask((__m512i)a, (__m512i)b) != 0; }

INLINE __m128i first_quarter(u32v x) { return _mm512_castsi512_si128((__m512i)x); }
INLINE __m256i first_half(u32v x) { return _mm512_castsi512_si256((__m512i)x); }
INLINE u32v widen_u8(u32v x) { return (u32v)_mm512_cvtepu8_epi32(first_quarter(x)); }
#define HAS_SIGNED_WIDENING
INLINE i32v widen_i8(u32v x) { return (i32v)_mm512_cvtepi8_epi32(first_quarter(x)); }
INLINE f32v widen_f16(u32v x) { return _mm512_cvtph_ps(first_half(x)); }
INLINE i16v widen_half_i8(u32v x) { return (i16v)_mm512_cvtepi8_epi16(first_half(x)); }
INLINE u32v second_half(u32v x) { return (u32v)_mm512_castsi256_si512(_mm512_extracti64x4_epi64((__m512i)x, 1)); }
INLINE u32v narrow_to_f16(f32v x) { return (u32v)_mm512_castsi256_si512(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
// clang-format on

#ifndef HT_MODELLED
#define HAS_MEMORY_OPERANDS
INLINE f32v in_register(f32v x)
{
    __asm__("" : "+v"(x));
    return x;
}
#endif

INLINE u8v look_up_nibbles(const uint8_t table[16], u8v indices)
{
    return (u8v)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)),
                                    (__m512i)indices);
}

INLINE f32v add_neighbours(f32v a, f32v b)
{
    i32v even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return _mm512_permutex2var_ps(a, (__m512i)even, b) +
           _mm512_permutex2var_ps(a, (__m512i)(even + 1), b);
}

#define HAS_LANE_FOLDING
INLINE f32v fold_lanes(f32v a, f32v b, int round)
{
    if (round < 2)
        return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xDD);
    return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xDD);
}

INLINE f32v widen_bf16(u32v x)
{
    i32v order = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (f32v)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, (__m512i)(order << 16), (__m512i)x);
}

/* The load clears the vector's second half, so zeros come from there and need no mask. */
#define HAS_BF16_LOAD
INLINE f32v load_bf16(const void *from)
{
    i32v order = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (f32v)_mm512_permutexvar_epi16((__m512i)(order << 16 | LANES),
                                          _mm512_zextsi256_si512(_mm256_loadu_si256(from)));
}

INLINE u32v narrow_high_halves(const u32v v[2])
{
    i32v order = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (u32v)_mm512_permutex2var_epi16((__m512i)v[0], (__m512i)(order * 0x40004 + 0x30001),
                                           (__m512i)v[1]);
}

INLINE u32v narrow_signs(const f32v v[4])
{
    __m512i mixed = _mm512_packs_epi16(_mm512_packs_epi32((__m512i)v[0], (__m512i)v[1]),
                                       _mm512_packs_epi32((__m512i)v[2], (__m512i)v[3]));
    i32v order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return (u32v)_mm512_permutexvar_epi32((__m512i)order, mixed);
}

INLINE u32v narrow_to_u16(const u32v v[2])
{
    __m512i mixed = _mm512_packus_epi32((__m512i)v[0], (__m512i)v[1]);
    i32v order = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return (u32v)_mm512_permutexvar_epi32((__m512i)order, mixed);
}

INLINE u32v narrow_to_u8(const u32v v[4])
{
    __m512i mixed = _mm512_packus_epi16(_mm512_packus_epi32((__m512i)v[0], (__m512i)v[1]),
                                        _mm512_packus_epi32((__m512i)v[2], (__m512i)v[3]));
    i32v order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return (u32v)_mm512_permutexvar_epi32((__m512i)order, mixed);
}

INLINE u32v load_bytes(const void *from, size_t count)
{
    if (__builtin_constant_p(count) && count == 64)
        return (u32v)_mm512_loadu_si512(from);
    if (__builtin_constant_p(count) && count == 32)
        return (u32v)_mm512_castsi256_si512(_mm256_loadu_si256(from));
    if (__builtin_constant_p(count) && count == 16)
        return (u32v)_mm512_castsi128_si512(_mm_loadu_si128(from));
    /* A masked load waits for earlier stores to any of its bytes, so the narrower the better. */
    if (__builtin_constant_p(count <= 32) && count <= 32)
        return (u32v)_mm512_zextsi256_si512(
            _mm256_maskz_loadu_epi8(_bzhi_u64(UINT64_MAX, (unsigned)count), from));
    return (u32v)_mm512_maskz_loadu_epi8(_bzhi_u64(UINT64_MAX, (unsigned)count), from);
}

#define HAS_MASKED_MOVES
INLINE void store_bytes(void *to, u32v bytes, size_t count)
{
    if (__builtin_constant_p(count) && count == 64)
        _mm512_storeu_si512(to, (__m512i)bytes);
    else if (__builtin_constant_p(count) && count == 32)
        _mm256_storeu_si256(to, first_half(bytes));
    else if (__builtin_constant_p(count) && count == 16)
        _mm_storeu_si128(to, first_quarter(bytes));
    else if (__builtin_constant_p(count <= 32) && count <= 32)
        _mm256_mask_storeu_epi8(to, _bzhi_u64(UINT64_MAX, (unsigned)count), first_half(bytes));
    else
        _mm512_mask_storeu_epi8(to, _bzhi_u64(UINT64_MAX, (unsigned)count), (__m512i)bytes);
}

INLINE void transpose(f32v v[LANES])
{
    f32v t[LANES];
    UNROLLED_FOR (i, 8) {
        t[2 * i] = _mm512_unpacklo_ps(v[2 * i], v[2 * i + 1]);
        t[2 * i + 1] = _mm512_unpackhi_ps(v[2 * i], v[2 * i + 1]);
    }
    UNROLLED_FOR (i, 8) {
        int from = i / 2 * 4 + i % 2;
        v[2 * i] = _mm512_shuffle_ps(t[from], t[from + 2], 0x44);
        v[2 * i + 1] = _mm512_shuffle_ps(t[from], t[from + 2], 0xEE);
    }
    UNROLLED_FOR (i, 8) {
        int at = i / 4 * 8 + i % 4;
        t[at] = _mm512_shuffle_f32x4(v[at], v[at + 4], 0x88);
        t[at + 4] = _mm512_shuffle_f32x4(v[at], v[at + 4], 0xDD);
    }
    UNROLLED_FOR (i, 8) {
        v[i] = _mm512_shuffle_f32x4(t[i], t[i + 8], 0x88);
        v[i + 8] = _mm512_shuffle_f32x4(t[i], t[i + 8], 0xDD);
    }
}

#ifdef HT_WITH_AVX512_VNNI
#define FAST_I16_DOT true
INLINE i32v dot_i16(i32v sum, u32v a, u32v b)
{
    return (i32v)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

#define HAS_BYTE_DOT
INLINE i32v dot_u8(i32v sum, u32v a, u32v b)
{
#ifdef HT_MODELLED
    return (i32v)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#else /* gcc 12 would copy the sum before and after the intrinsic, and spill in a tile */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#endif
}
#else
#define HAS_PAIR_SUMS
INLINE u16v pair_sums(u32v a, u32v b)
{
    return (u16v)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}

#define FAST_I16_DOT false /* the multiply and the add compete for the same two ports */
INLINE i32v dot_i16(i32v sum, u32v a, u32v b)
{
    return (i32v)((u32v)sum + (u32v)_mm512_madd_epi16((__m512i)a, (__m512i)b));
}
#endif

#ifdef HT_WITH_AVX512_BF16
#define SPARE_ADDERS true /* only AMD's CPUs default to this target */

#define HAS_BF16_DOT
INLINE f32v dot_bf16(f32v sum, u32v a, u32v b)
{
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

#define HAS_BF16_NARROWING
INLINE u32v narrow_to_bf16(f32v a, f32v b)
{
    return (u32v)_mm512_cvtne2ps_pbh(b, a);
}

INLINE bool any_subnormal(f32v a, f32v b)
{
    return !_kortestz_mask16_u8(_mm512_fpclass_ps_mask(a, 0x20), _mm512_fpclass_ps_mask(b, 0x20));
}
#endif

#ifdef HT_WITH_AVX512_VBMI
#define HAS_BYTE_PAIRING
INLINE u32v pair_middles(u32v low, u32v high)
{
    i32v order = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (u32v)_mm512_permutex2var_epi8((__m512i)low, (__m512i)(order * 0x04040404 + 0x42410201),
                                          (__m512i)high);
}

#define HAS_BYTE_LOOKUP
INLINE u8v look_up_bytes(const uint8_t table[128], u8v indices)
{
    return (u8v)_mm512_permutex2var_epi8(_mm512_loadu_si512(table), (__m512i)indices,
                                         _mm512_loadu_si512(table + 64));
}

INLINE u8v absolute_i8(u8v x)
{
    return (u8v)_mm512_abs_epi8((__m512i)x);
}

INLINE u32v load_quarters(const char *from, int64_t stride)
{
    __m512i x = _mm512_castsi128_si512(_mm_loadu_si128((const void *)from));
    x = _mm512_inserti32x4(x, _mm_loadu_si128((const void *)(from + stride)), 1);
    x = _mm512_inserti32x4(x, _mm_loadu_si128((const void *)(from + 2 * stride)), 2);
    return (u32v)_mm512_inserti32x4(x, _mm_loadu_si128((const void *)(from + 3 * stride)), 3);
}

INLINE void zip_quarters(u32v v[2], u32v a, u32v b, int bytes)
{
    __m512i x = (__m512i)a, y = (__m512i)b;
    v[0] = (u32v)(bytes == 1 ? _mm512_unpacklo_epi8(x, y) : _mm512_unpacklo_epi16(x, y));
    v[1] = (u32v)(bytes == 1 ? _mm512_unpackhi_epi8(x, y) : _mm512_unpackhi_epi16(x, y));
}
#endif
