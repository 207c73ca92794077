/* Part of int8.c: the arithmetic of one slice and one strip over one group of columns. */
#pragma once

#include "formats/kernels/strips.h"
#include "matmul/engines/int8.h"
#include "vector/span.h"

/* A weight is (code - centre - zero) * scale - min. */
typedef struct {
    f32v scale, zero, min;
} group_terms;

/* One part of a strip. The terms are for each of x's groups. */
typedef struct {
    u32v codes[PART_WORDS];
    group_terms terms[HT_PART_GROUPS];
} strip_part;

/* A panel is wide where slices are many, so that its strips share them. Otherwise memory sets the
 * pace, and that is twice as quick when it is read in order, as a thin panel is. */
enum {
    STRIPS = 4,
    THIN_STRIPS = LANES < 16 ? 2 : 1
};

/* The first slices are multiplied as the codes are decoded. */
#ifdef HAS_BYTE_DOT
#define FIRST_SLICES (2 / THIN_STRIPS)
#else
#define FIRST_SLICES 1
#endif

/* Some strips of a block, which go along K together, and the part that they have come to. */
typedef struct {
    ht_low_bit_format format;
    int group, group_shift; /* of x */
    bool has_zeros, has_mins, is_crossed;
    int strips;
    float *sums;

    int columns;
    const ht_sliced_part *x;
    const ht_outlier *next_outlier;
    strip_part w[STRIPS];
    u32v own_terms[HT_PART_GROUPS][STRIPS]; /* of crossed tiles */
} panel;

/* The same place in a later strip. */
INLINE void *in_strip(const void *of_first, int strip)
{
    return (char *)of_first + (size_t)strip * sizeof(strip_part);
}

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

/* Whether x's groups may be longer than a run. That saves only a byte dot much, and needs more
 * outliers. */
#ifdef HAS_BYTE_DOT
#define HAS_LONG_GROUPS true
#else
#define HAS_LONG_GROUPS false
#endif

INLINE u32v add_products(u32v sums, u32v codes, u32v x, bool is_short)
{
#ifdef HAS_PAIR_SUMS
    if (is_short)
        return (u32v)in_register((f32v)((u16v)sums + pair_sums(codes, x)));
#endif
    (void)is_short;
#ifdef HAS_BYTE_DOT
    return (u32v)dot_u8((i32v)sums, codes, x);
#else
    return (u32v)in_register((f32v)dot_u8((i32v)sums, codes, x));
#endif
}

/* Times x's factor. They are below 2^24 without it, so a power of two leaves them exact. */
INLINE f32v sums_as_floats(u32v sums, uint32_t factor, bool is_short)
{
    return is_short ? to_float(dot_i16(splat_int(0), sums, splat_bits(factor)))
                    : to_float((i32v)sums) * (f32v)splat_bits(factor);
}

INLINE f32v add_group(f32v total, u32v sums, const group_terms *w, const ht_int8_slice *x,
                      int64_t group, bool has_zeros, bool has_mins, bool is_short)
{
    f32v values = sums_as_floats(sums, x->factors[group], is_short);
    if (has_zeros)
        values = fmadd(w->zero, splat(x->less_sums[group]), values);
    total = fmadd(values, w->scale, total);
    return has_mins ? fmadd(w->min, splat(x->less_sums[group]), total) : total;
}

/* `sums` are the first row's. */
INLINE void add_total(float *sums, f32v total, const ht_int8_slice *x)
{
    sums += x->row * HT_GUARDED_COLUMNS;
    store(sums, fmadd(total, splat(x->step), load(sums)));
}
