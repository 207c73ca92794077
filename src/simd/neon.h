/* Armv8.0's NEON, and optionally its bf16 instructions. simd.h describes each primitive. */
#include <arm_neon.h>

#include "simd/four_lanes.h"
#include "simd/unzip.h"

#define TILE_ROWS 8
#define TILE_VECTORS 3
#define FAST_I16_DOT false /* a widening multiply does four products, as fmla does */

/* fmin and fmax always pass a NaN on, and fminnm and fmaxnm never do, so these compare instead. */
// clang-format off
INLINE f32v blend(lanemask mask, f32v yes, f32v no) { return vbslq_f32((u32v)mask, yes, no); }
INLINE f32v min(f32v a, f32v b) { return blend(a < b, a, b); }
INLINE f32v max(f32v a, f32v b) { return blend(a > b, a, b); }

INLINE f32v fmadd(f32v a, f32v b, f32v c) { return vfmaq_f32(c, a, b); }
INLINE i32v min_int(i32v a, i32v b) { return vminq_s32(a, b); }
INLINE i32v max_int(i32v a, i32v b) { return vmaxq_s32(a, b); }
INLINE f32v square_root(f32v x) { return vsqrtq_f32(x); }
INLINE i32v round_to_int(f32v x) { return vcvtnq_s32_f32(x); }
INLINE f32v round_down(f32v x) { return vrndmq_f32(x); }
INLINE f32v permute(f32v x, i32v order) { return (f32v)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)(order * 0x04040404 + 0x03020100)); }
INLINE u8v look_up_nibbles(const uint8_t table[16], u8v indices) { return vqtbl1q_u8(vld1q_u8(table), indices); }

INLINE uint32_t lane_bits(lanemask mask) { return vaddvq_u32((u32v)mask & (u32v){1, 2, 4, 8}); }
INLINE bool any(lanemask mask) { return ((two_words)vpmaxq_u32((u32v)mask, (u32v)mask))[0] != 0; }
INLINE bool any_byte_equal(u32v a, u32v b) { return any((lanemask)((u8v)a == (u8v)b)); }

INLINE i16v widen_half_i8(u32v x) { return vmovl_s8(vget_low_s8((int8x16_t)x)); }
INLINE f32v widen_f16(u32v x) { return vcvt_f32_f16(vget_low_f16((float16x8_t)x)); }
INLINE u32v narrow_to_f16(f32v x) { return vcombine_u32((uint32x2_t)vcvt_f16_f32(x), vdup_n_u32(0)); }
INLINE u32v narrow_to_u16(const u32v v[2]) { return even_halves(v[0], v[1]); }
// clang-format on

#define HAS_F16_PAIRS
INLINE void widen_f16_pair(f32v v[2], u32v codes)
{
    v[0] = widen_f16(codes);
    v[1] = vcvt_high_f32_f16((float16x8_t)codes);
}

INLINE u32v narrow_f16_pair(const f32v v[2])
{
    return (u32v)vcvt_high_f16_f32(vcvt_f16_f32(v[0]), v[1]);
}

INLINE i32v dot_i16(i32v sum, u32v a, u32v b)
{
    i32v low = vmull_s16(vget_low_s16((i16v)a), vget_low_s16((i16v)b));
    return (i32v)((u32v)sum + (u32v)vpaddq_s32(low, vmull_high_s16((i16v)a, (i16v)b)));
}

/* From intrinsics, gcc broadcasts a word that is used twice, which costs as much as a multiply. */
#define HAS_WORD_OPERANDS
INLINE f32v fmadd_word(uint32_t a, f32v b, f32v c)
{
    __asm__("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(c) : "w"(b), "w"(((f32v)splat_bits(a))[0]));
    return c;
}

#ifdef HT_WITH_NEON_BF16
/* Whatever the thread's mode, bfdot rounds both of its sums to odd, which is unbiased. */
#define HAS_BF16_DOT
INLINE f32v dot_bf16(f32v sum, u32v a, u32v b)
{
    return vbfdotq_f32(sum, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
}

INLINE f32v dot_bf16_word(f32v sum, uint32_t a, u32v b)
{
    __asm__("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sum) : "w"(b), "w"(((f32v)splat_bits(a))[0]));
    return sum;
}
#endif
