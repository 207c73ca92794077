/* Part of portable.h: f16 conversion in software. It gives the bits that hardware gives, NaN
 * included, and neither makes nor needs f32 subnormals, which may be slow or flushed. */
#define HAS_F16_PAIRS

INLINE f32v widen_f16(u32v x)
{
    /* The exponent goes to the top of f32's range, so that infinity and NaN stay what they are. */
    u32v code = (u32v)widen_bf16(x);
    f32v if_normal = (f32v)(code >> 3 | 0x70000000) * 0x1p-112F;
    f32v size = min(if_normal + if_normal - 0x1p-14F, if_normal);
    return (f32v)((u32v)size | (code & 0x80000000));
}

/* Normal numbers only need their fields moved, which takes half the time on eight at once. */
INLINE void widen_f16_pair(f32v v[2], u32v codes)
{
    if (__builtin_expect(
            any_byte_equal((u32v)((u16v)codes + 0x400) & 0x78007800, splat_bits(0x00FF00FF)),
            false)) {
        v[0] = widen_f16(codes);
        v[1] = widen_f16(second_half(codes));
        return;
    }
    i16v low = (i16v)((u16v)codes << 13);
    i16v high = (i16v)(((u16v)((i16v)codes >> 3) & 0x8FFF) + (112 << 7));
    v[0] = (f32v)zip_halves(low, high);
    v[1] = (f32v)SHUFFLE(low, high, 4, 12, 5, 13, 6, 14, 7, 15);
}

/* For a size of at most 2^16. */
INLINE i32v round_to_f16_code(f32v size)
{
    /* The sum's low half counts the steps of the size's binade, and its high half is an exponent.
     * The two constants together undo that exponent's bias. */
    f32v binade = max((f32v)((u32v)size & 0x7F800000), splat(0x1p-14F));
    u32v sum = (u32v)(size + (f32v)((u32v)binade + (13 << 23) + 2048));
    return dot_i16(splat_int(-(1 << 17)), sum, splat_bits(8 << 16 | 1));
}

INLINE u32v narrow_f16_pair(const f32v v[2])
{
    f32v sizes[2];
    i32v codes[2];
    UNROLLED_FOR (i, 2) {
        sizes[i] = min(splat(0x1p16F), (f32v)((u32v)v[i] & 0x7FFFFFFF));
        codes[i] = round_to_f16_code(sizes[i]);
    }
    if (__builtin_expect(any(is_nan(sizes[0] + sizes[1])), false)) {
        UNROLLED_FOR (i, 2)
            codes[i] = (i32v)blend(is_nan(v[i]), (f32v)(((u32v)v[i] >> 13 & 0x3FF) | 0x7E00),
                                   (f32v)codes[i]);
    }
    return pack(codes[0], codes[1]) | (pack((i32v)v[0], (i32v)v[1]) & 0x80008000);
}

INLINE u32v narrow_to_f16(f32v x)
{
    return narrow_f16_pair((f32v[]){x, x});
}
