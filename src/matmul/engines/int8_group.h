/* Part of int8.c: the arithmetic of one slice and one strip over one group of columns. */
#include "formats/kernels/strips.h"
#include "matmul/engines/int8.h"

/* A weight is (code - centre - zero) * scale - min. */
typedef struct {
    f32v scale, zero, min;
} group_terms;

/* One part of a strip. A group's terms stand at its first column, and again at each run's. */
typedef struct {
    u32v codes[PART_WORDS];
    group_terms terms[HT_PART_GROUPS];
} strip_part;

INLINE int centre_of(ht_low_bit_format format)
{
    const ht_low_bit_traits *traits = &ht_low_bit_formats[format];
    return traits->zero ? traits->zero : (traits->top + 1) / 2;
}

/* Without a byte dot, pairs of products are added up in int16, which saves widening each. They may
 * wrap on the way, since a group's sums fit once the centre is taken away: a run has 16 products of
 * at most 16 * 127 in each, and a group of 16 has 8 of twice that. */
INLINE bool has_short_sums(ht_low_bit_format format)
{
#ifdef HAS_PAIR_SUMS
    return ht_low_bit_formats[format].top < 64;
#else
    (void)format;
    return false;
#endif
}

INLINE u32v add_products(u32v sums, u32v codes, u32v x, bool is_short)
{
#ifdef HAS_PAIR_SUMS
    if (is_short)
        return (u32v)in_register((f32v)((u16v)sums + pair_sums(codes, x)));
#endif
    (void)is_short;
    return (u32v)in_register((f32v)dot_u8((i32v)sums, codes, x));
}

/* They are below 2^24, and so exact. */
INLINE f32v sums_as_floats(u32v sums, bool is_short)
{
    return to_float(is_short ? dot_i16(splat_int(0), sums, splat_bits(0x00010001)) : (i32v)sums);
}

INLINE f32v take_zero(f32v sums, const group_terms *w, const ht_slice_group *x)
{
    return fmadd(w->zero, splat(x->less_sum), sums);
}

INLINE f32v add_scaled(f32v total, f32v sums, const group_terms *w, const ht_slice_group *x)
{
    return fmadd(sums * x->step, w->scale, total);
}

INLINE f32v take_min(f32v total, const group_terms *w, const ht_slice_group *x)
{
    return fmadd(w->min, splat(x->less_total), total);
}
