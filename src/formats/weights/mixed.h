/* Where there is no table, FP8 is decoded fastest with each two vectors' even elements before their
 * odd ones, and with NaN only watched for. That suits sums, which can be mixed to match and redone.
 */
#ifndef HT_FORMATS_WEIGHTS_MIXED_H
#define HT_FORMATS_WEIGHTS_MIXED_H

#include "formats/weights/codes.h"

INLINE bool decodes_mixed(ht_dtype dtype)
{
    return !WIDENS_BY_TABLE && ht_is_fp8(dtype);
}

/* A byte becomes zero once it meets a NaN that was decoded as a number. */
typedef u8v nan_watch;

INLINE nan_watch start_watch(void)
{
    return (nan_watch)splat_int(-1);
}

INLINE bool has_seen_nan(nan_watch watch)
{
    return any_byte_equal((u32v)watch, splat_bits(0));
}

INLINE u16v odd_i8_times_128(u8v x)
{
    return (u16v)((i16v)x >> 1) & 0xFF80;
}

/* As decode_weights, with the same shortfall. */
INLINE void decode_mixed(f32v *values, int vectors, const char *from, int64_t count, ht_dtype dtype,
                         nan_watch *watch)
{
    u8v codes = (u8v)load_bytes(from, (size_t)count);
    u16v even = (u16v)codes << 8, odd = (u16v)codes & 0xFF00;
    if (ht_formats[dtype].mantissa_bits == 3) {
        even = even_i8_times_128(codes) & 0xBF80;
        odd = odd_i8_times_128(codes) & 0xBF80;
    } else if (dtype == HT_E5M2FNUZ) {
        u8v twice_excess = min_u8(codes & 0x7F, (u8v){0} + 8); /* halving leaves f16's infinities */
        even -= even_i8_times_128(twice_excess);
        odd -= odd_i8_times_128(twice_excess);
    }
    if (dtype != HT_E5M2)
        *watch = min_u8(*watch, dtype == HT_E4M3FN ? ~codes & 0x7F : codes ^ 0x80);
    f32v evens[2], odds[2];
    widen_f16_pair(evens, (u32v)even);
    widen_f16_pair(odds, (u32v)odd);
    UNROLLED_FOR (i, vectors / 2) {
        values[2 * i] = evens[i];
        values[2 * i + 1] = odds[i];
    }
}

INLINE void mix_pair(f32v v[2])
{
    i32v evens = 2 * lane_numbers() & (LANES - 1);
    lanemask first = first_lanes(LANES / 2);
    f32v a = v[0], b = v[1];
    UNROLLED_FOR (i, 2)
        v[i] = blend(first, permute(a, evens + i), permute(b, evens + i));
}

INLINE void unmix_pair(f32v v[2])
{
    lanemask is_even = less_int(lane_numbers() & 1, splat_int(1));
    f32v evens = v[0], odds = v[1];
    UNROLLED_FOR (i, 2) {
        i32v order = (lane_numbers() >> 1) + i * LANES / 2;
        v[i] = blend(is_even, permute(evens, order), permute(odds, order));
    }
}

#endif
