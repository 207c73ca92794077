/* The vocabulary that kernels are written in. Arithmetic uses C's operators on the types of
 * types.h, and a cast between them keeps the bits. Each instruction set's header supplies the rest:
 *
 *   LANES                      32-bit lanes in a vector
 *   TILE_ROWS, TILE_VECTORS    the register tile that keeps the multipliers busy without spills
 *   FAST_I16_DOT               whether dot_i16 does more multiplications a cycle than fmadd
 *   SPARE_ADDERS               optional: true if integer additions have ports that dot_i16 lacks
 *
 *   fmadd(a, b, c)             a * b + c, rounded once where the hardware can
 *   min(a, b), max(a, b)       b where either is NaN
 *   min_int, max_int, square_root
 *   round_to_int(x)            to nearest, ties to even, for |x| < 2^31
 *   round_down(x)              for |x| < 2^22, or NaN
 *   sum_lanes, max_lanes, transpose(vectors[LANES])
 *   permute(x, order)          lane i is x[order[i]], where each is below LANES
 *   add_neighbours(a, b)       a0 + a1, a2 + a3, ..., b0 + b1, ...
 *
 *   lanemask                   from less(a, b), equal(a, b), is_nan(x), less_int(a, b)
 *   blend(mask, yes, no), any(mask), any_byte_equal(a, b)
 *   lane_bits(mask)            bit i is set where lane i is
 *
 *   load_bytes(p, n)           touches only n bytes, up to a vector. The rest is zero, unless n is
 *                              a constant half or quarter vector, when it is undefined
 *   store_bytes(p, bytes, n)
 *   widen_u8(x), widen_f16(x)  the first LANES elements, to 32 bits
 *   widen_half_i8(x)           the first 2 * LANES bytes, sign-extended
 *   second_half(x)             moved to the first; the rest is undefined
 *   narrow_to_u8(v[4])         of values that fit; narrow_to_u16(v[2]) likewise
 *   widen_bf16(x)              the first LANES elements, to f32
 *   narrow_high_halves(v[2])   the top 16 bits of each lane
 *   narrow_signs(v[4])         a byte for each lane, whose top bit is the lane's
 *   narrow_to_f16(x)           to nearest, into the first half of a vector. Both f16 conversions
 *                              keep f16's subnormals, even in the flushing mode
 *
 *   look_up_nibbles(table[16], indices)    for bytes that are below 16
 *
 *   dot_i16(sum, a, b)         sum + a.low * b.low + a.high * b.high in each lane, wrapping
 *   dot_u8(sum, a, b)          likewise, of four unsigned bytes and four signed ones
 *
 * And where it has them, with the name before the colon defined:
 *
 *   HAS_BF16_DOT: dot_bf16(sum, a, b)    likewise on bf16 pairs; it may flush subnormals
 *   HAS_BYTE_DOT: dot_u8 is one instruction
 *   HAS_PAIR_SUMS: pair_sums(a, b), of each two unsigned bytes times two signed ones. They saturate
 *     to int16, and so do those within dot_u8
 *   HAS_BF16_NARROWING: narrow_to_bf16(a, b), to nearest unless any_subnormal(a, b)
 *   HAS_BF16_LOAD: load_bf16(p), as defined below
 *   HAS_BYTE_LOOKUP: look_up_bytes(table[128], indices), which ignores each index's top bit
 *     Also zip_quarters(v[2], a, b, bytes), which interleaves elements of 1 or 2 bytes within
 *     each 16 bytes: v[0] gets those of the first eight, and v[1] the rest
 *     Also load_quarters(p, stride), of four pieces of 16 bytes, and absolute_i8(x)
 *   HAS_LANE_FOLDING: fold_lanes(a, b, round), as defined below
 *   HAS_SIGNED_WIDENING: widen_i8(x), as defined below
 *   HAS_TRANSPOSING_LOAD: load_transposed(v[LANES], p, stride), as defined below
 *   HAS_BYTE_PAIRING: pair_middles(low, high), as defined below
 *   HAS_BYTE_ARITHMETIC: min_u8(a, b) and even_i8_times_128(x), as defined below
 *   HAS_MASKED_MOVES: part of a vector moves as fast as all of it; MASKED_MOVES is then true
 *   HAS_MEMORY_OPERANDS: in_register(x), as defined below
 *   HAS_F16_PAIRS: widen_f16_pair(v[2], codes) and narrow_f16_pair(v[2]), on a whole vector of f16
 *   HAS_WORD_OPERANDS: fmadd_word(a, b, c) and dot_bf16_word(sum, a, b), as defined below
 *   HAS_EXPONENT_SCALING: fraction(x) and times_exp2_floor(p, x), as defined below
 */
#pragma once

#include HT_SIMD_HEADER

#ifndef SPARE_ADDERS
#define SPARE_ADDERS false
#endif

#ifdef HAS_MASKED_MOVES
#define MASKED_MOVES true
#else
#define MASKED_MOVES false
#endif

#define SIGN_BIT 0x80000000U
#define INFINITY_BITS 0x7F800000

INLINE f32v load(const void *from)
{
    return (f32v)load_bytes(from, VECTOR_BYTES);
}

INLINE void store(void *to, f32v values)
{
    store_bytes(to, (u32v)values, VECTOR_BYTES);
}

INLINE f32v load_first(const float *from, int64_t count)
{
    return (f32v)load_bytes(from, (size_t)count * sizeof *from);
}

INLINE void store_first(float *to, f32v values, int64_t count)
{
    store_bytes(to, (u32v)values, (size_t)count * sizeof *to);
}

INLINE f32v to_float(i32v values)
{
    return __builtin_convertvector(values, f32v);
}

INLINE f32v absolute(f32v x)
{
    return (f32v)((u32v)x & ~SIGN_BIT);
}

INLINE i32v blend_int(lanemask mask, i32v yes, i32v no)
{
    return (i32v)blend(mask, (f32v)yes, (f32v)no);
}

INLINE lanemask is_finite(f32v x)
{
    return less_int((i32v)absolute(x), splat_int(INFINITY_BITS));
}

INLINE i32v lane_numbers(void)
{
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (i32v)load(numbers);
}

INLINE lanemask first_lanes(int64_t count)
{
    return less_int(lane_numbers(), splat_int((int32_t)(count < LANES ? count : LANES)));
}

#ifdef HAS_F16_PAIRS
INLINE void load_f16_pair(f32v v[2], const char *from)
{
    widen_f16_pair(v, (u32v)load(from));
}

INLINE void store_f16_pair(char *to, const f32v v[2])
{
    store(to, (f32v)narrow_f16_pair(v));
}
#else
INLINE void widen_f16_pair(f32v v[2], u32v codes)
{
    v[0] = widen_f16(codes);
    v[1] = widen_f16(second_half(codes));
}

/* Memory splits and joins the halves for free. */
INLINE void load_f16_pair(f32v v[2], const char *from)
{
    UNROLLED_FOR (i, 2)
        v[i] = widen_f16(load_bytes(from + i * VECTOR_BYTES / 2, VECTOR_BYTES / 2));
}

INLINE void store_f16_pair(char *to, const f32v v[2])
{
    UNROLLED_FOR (i, 2)
        store_bytes(to + i * VECTOR_BYTES / 2, narrow_to_f16(v[i]), VECTOR_BYTES / 2);
}
#endif

#ifndef HAS_SIGNED_WIDENING
INLINE i32v widen_i8(u32v x)
{
    return (i32v)(widen_u8(x) << 24) >> 24;
}
#endif

#ifndef HAS_LANE_FOLDING
/* add_neighbours, for a round of adding up each of LANES vectors. Where that is quicker, the sums
 * lie in another order until the last round. */
INLINE f32v fold_lanes(f32v a, f32v b, int round)
{
    (void)round;
    return add_neighbours(a, b);
}
#endif

#ifndef HAS_BYTE_PAIRING
/* The middle two bytes of each lane of both, as the halves of that lane. */
INLINE u32v pair_middles(u32v low, u32v high)
{
    return (low >> 8 & 0xFFFF) | (high << 8 & 0xFFFF0000);
}
#endif

#ifdef HAS_PAIR_SUMS
INLINE i32v dot_u8(i32v sum, u32v a, u32v b)
{
    return dot_i16(sum, (u32v)pair_sums(a, b), splat_bits(0x00010001));
}
#elif !defined(HAS_BYTE_DOT)
INLINE i32v dot_u8(i32v sum, u32v a, u32v b)
{
    sum = dot_i16(sum, a & 0x00FF00FF, (u32v)((i16v)((u16v)b << 8) >> 8));
    return dot_i16(sum, (u32v)((u16v)a >> 8), (u32v)((i16v)b >> 8));
}
#endif

#ifndef HAS_TRANSPOSING_LOAD
INLINE void load_transposed(f32v v[LANES], const char *from, int64_t stride)
{
    UNROLLED_FOR (i, LANES)
        v[i] = load(from + i * stride);
    transpose(v);
}
#endif

#ifndef HAS_BF16_LOAD
INLINE f32v load_bf16(const void *from)
{
    return widen_bf16(load_bytes(from, VECTOR_BYTES / 2));
}
#endif

#ifndef HAS_WORD_OPERANDS
/* These take `a` as the bits of one lane, which serve for all. */
INLINE f32v fmadd_word(uint32_t a, f32v b, f32v c)
{
    return fmadd((f32v)splat_bits(a), b, c);
}

#ifdef HAS_BF16_DOT
INLINE f32v dot_bf16_word(f32v sum, uint32_t a, u32v b)
{
    return dot_bf16(sum, splat_bits(a), b);
}
#endif
#endif

#ifndef HAS_MEMORY_OPERANDS
/* Keeps a compiler from loading x again for each instruction that uses it. */
INLINE f32v in_register(f32v x)
{
    return x;
}
#endif

#ifndef HAS_BYTE_ARITHMETIC
INLINE u8v min_u8(u8v a, u8v b)
{
    return b ^ ((a ^ b) & (u8v)(a < b));
}

INLINE u16v even_i8_times_128(u8v x)
{
    return (u16v)((i16v)((u16v)x << 8) >> 1);
}
#endif

#ifndef HAS_EXPONENT_SCALING
/* x - floor(x), for x below 128; any value from 0 to 1 where x is below -127. */
INLINE f32v fraction(f32v x)
{
    x = max(splat(-127), x);
    return x - round_down(x);
}

/* p * 2^floor(x), for x below 128; it may be 0 where x is below -126. */
INLINE f32v times_exp2_floor(f32v p, f32v x)
{
    f32v biased = round_down(max(splat(-127), x)) + (0x1p23F + 127);
    return p * (f32v)((u32v)biased << 23);
}
#endif
