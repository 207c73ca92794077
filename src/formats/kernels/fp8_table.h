/* Every FP8 value is exact in bf16 and in f16, so where the instruction set can look bytes up, a
 * table of the 128 magnitudes decodes a whole vector of codes. */
#pragma once

#include "formats/format.h"
#include "simd/simd.h"

#ifdef HAS_BYTE_LOOKUP

#include <stdalign.h>

#define WIDENS_BY_TABLE true

/* The two bytes of each magnitude's result. */
typedef struct {
    alignas(VECTOR_BYTES) uint8_t low[128];
    uint8_t high[128];
    uint16_t sign_alone; /* the result for the code 0x80, where that is not -0 */
} widening_table;

#define LEADING_BIT(code) (((code) > 1) + ((code) > 3))
#define FINITE_BF16(code, mantissa_bits, bias)                                                     \
    ((code) >> (mantissa_bits) ? ((code) << (7 - (mantissa_bits))) + ((127 - (bias)) << 7)         \
     : (code)                  ? ((code) << (7 - LEADING_BIT(code))) +                             \
                    ((127 - (bias) - (mantissa_bits) + LEADING_BIT(code)) << 7)                    \
              : 0)
#define E4M3FN_BF16(code) ((code) < 0x7F ? FINITE_BF16(code, 3, 7) : 0x7FC0)
#define E5M2_BF16(code) ((code) < 0x7C ? FINITE_BF16(code, 2, 15) : (code) > 0x7C ? 0x7FC0 : 0x7F80)
#define E4M3FNUZ_BF16(code) FINITE_BF16(code, 3, 8)
#define E5M2FNUZ_BF16(code) FINITE_BF16(code, 2, 16)

#define BYTES_2(bf16, shift, at) bf16(at) >> (shift)&0xFF, bf16((at) + 1) >> (shift)&0xFF
#define BYTES_8(bf16, shift, at)                                                                   \
    BYTES_2(bf16, shift, at), BYTES_2(bf16, shift, (at) + 2), BYTES_2(bf16, shift, (at) + 4),      \
        BYTES_2(bf16, shift, (at) + 6)
#define BYTES_32(bf16, shift, at)                                                                  \
    BYTES_8(bf16, shift, at), BYTES_8(bf16, shift, (at) + 8), BYTES_8(bf16, shift, (at) + 16),     \
        BYTES_8(bf16, shift, (at) + 24)
#define BYTES_128(bf16, shift)                                                                     \
    BYTES_32(bf16, shift, 0), BYTES_32(bf16, shift, 32), BYTES_32(bf16, shift, 64),                \
        BYTES_32(bf16, shift, 96)

/* For an FP8 type. */
INLINE const widening_table *bf16_table_of(ht_dtype dtype)
{
    static const widening_table tables[] = {
        {{BYTES_128(E4M3FN_BF16, 0)}, {BYTES_128(E4M3FN_BF16, 8)}, 0xFFC0},
        {{BYTES_128(E5M2_BF16, 0)}, {BYTES_128(E5M2_BF16, 8)}, 0xFFC0},
        {{BYTES_128(E4M3FNUZ_BF16, 0)}, {BYTES_128(E4M3FNUZ_BF16, 8)}, 0xFFC0},
        {{BYTES_128(E5M2FNUZ_BF16, 0)}, {BYTES_128(E5M2FNUZ_BF16, 8)}, 0xFFC0},
    };
    return &tables[dtype - HT_E4M3FN];
}

#define INT8_EXPONENT(code)                                                                        \
    (((code) > 1) + ((code) > 3) + ((code) > 7) + ((code) > 15) + ((code) > 31) + ((code) > 63))
#define INT8_BF16(code)                                                                            \
    ((code) ? ((code) << (7 - INT8_EXPONENT(code))) + ((126 + INT8_EXPONENT(code)) << 7) : 0)

/* int8 is exact in bf16 too. */
INLINE const widening_table *int8_table(void)
{
    static const widening_table table = {
        {BYTES_128(INT8_BF16, 0)}, {BYTES_128(INT8_BF16, 8)}, 0xC300};
    return &table;
}

typedef struct {
    u8v low, high;
} widened_codes;

/* `sizes` index the table, and the codes give the signs. */
INLINE widened_codes widen_sizes(u8v sizes, u8v codes, const widening_table *table,
                                 bool has_negative_zero)
{
    widened_codes wide = {look_up_bytes(table->low, sizes),
                          look_up_bytes(table->high, sizes) | (codes & 0x80)};
    if (!has_negative_zero &&
        __builtin_expect(any_byte_equal((u32v)codes, splat_bits(0x80808080)), false)) {
        u8v odd = (u8v)(codes == 0x80);
        wide.low |= odd & (uint8_t)table->sign_alone;
        wide.high |= odd & (uint8_t)(table->sign_alone >> 8);
    }
    return wide;
}

INLINE widened_codes widen_codes(u8v codes, const widening_table *table, bool has_negative_zero)
{
    return widen_sizes(codes, codes, table, has_negative_zero);
}

/* Word i holds the results for the codes at `first[i]` and `second[i]`, in that order. */
INLINE u32v pair_results(widened_codes wide, i32v first, i32v second)
{
    i32v places = (first + (second << 16)) * 0x101 + (VECTOR_BYTES << 8) * 0x10001;
    return (u32v)look_up_bytes((const uint8_t *)&wide, (u8v)places);
}

#else
#define WIDENS_BY_TABLE false
#endif
